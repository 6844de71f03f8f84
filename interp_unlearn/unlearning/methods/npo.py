"""Negative preference optimization (Zhang et al., 2024)."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

from interp_unlearn.settings import check_positive
from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import Step


@METHODS.register("npo", "NPO")
@dataclass(frozen=True)
class NPO(Method):
    """-(2/β) log σ(-β (L - L0)). Its gradient vanishes as an answer becomes improbable.

    Attributes:
        beta: The inverse temperature. As it goes to zero, the loss becomes gradient ascent.
    """

    beta: float = 0.1

    def check_settings(self) -> None:
        super().check_settings()
        check_positive("beta", self.beta)

    def loss(self, step: Step) -> Float[Tensor, ""]:
        log_ratio = step.forget.log_prob - step.forget.reference_log_prob
        return 2 / self.beta * softplus(self.beta * log_ratio).mean()
