"""Gradient ascent."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import Step


@METHODS.register("ga", "GA")
@dataclass(frozen=True)
class GA(Method):
    """Maximize the NLL of the forget answers. The loss is unbounded, so a long run destroys the model."""

    def loss(self, step: Step) -> Float[Tensor, ""]:
        return -step.forget.nll
