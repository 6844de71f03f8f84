"""NPO with a KL retain term."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp_unlearn.unlearning.methods.base import METHODS
from interp_unlearn.unlearning.methods.npo import NPO
from interp_unlearn.unlearning.step import Step


@METHODS.register("npo-kl", "NPOKL")
@dataclass(frozen=True)
class NPOKL(NPO):
    """NPO, plus KL(reference model, current model) on the retain answers.

    Attributes:
        beta: NPO's inverse temperature.
        retain_weight: The weight of the KL term.
    """

    retain_weight: float = 5.0

    needs_retain = True

    def loss(self, step: Step) -> Float[Tensor, ""]:
        return super().loss(step) + self.retain_weight * step.retain.kl
