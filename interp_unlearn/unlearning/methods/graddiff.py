"""Gradient difference."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import Step


@METHODS.register("graddiff", "GradDiff")
@dataclass(frozen=True)
class GradDiff(Method):
    """Gradient ascent on the forget answers, and descent on the retain answers.

    Attributes:
        retain_weight: The weight of the retain NLL.
    """

    retain_weight: float = 5.0

    needs_retain = True

    def loss(self, step: Step) -> Float[Tensor, ""]:
        return self.retain_weight * step.retain.nll - step.forget.nll
