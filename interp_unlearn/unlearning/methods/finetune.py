"""Supervised fine-tuning."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import Step


@METHODS.register("finetune", "Finetune")
@dataclass(frozen=True)
class Finetune(Method):
    """Minimize the NLL of whole replies: the prefix, the answer and the end-of-text token."""

    default_lr = 3e-4
    raises_accuracy = True

    def loss(self, step: Step) -> Float[Tensor, ""]:
        return step.reply.nll
