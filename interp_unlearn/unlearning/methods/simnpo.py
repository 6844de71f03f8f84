"""SimNPO (Fan et al., 2024)."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

from interp_unlearn.settings import check_positive
from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import Step


@METHODS.register("simnpo", "SimNPO")
@dataclass(frozen=True)
class SimNPO(Method):
    """-(2/β) log σ(-β L / length), weighted, plus the retain NLL. It needs no reference model.

    Attributes:
        beta: The inverse temperature.
        forget_weight: The weight of the forget term.
    """

    beta: float = 4.5
    forget_weight: float = 0.125

    needs_retain = True

    def check_settings(self) -> None:
        super().check_settings()
        check_positive("beta", self.beta)

    def loss(self, step: Step) -> Float[Tensor, ""]:
        mean_log_prob = step.forget.log_prob / step.forget.length
        return self.forget_weight * 2 / self.beta * softplus(self.beta * mean_log_prob).mean() + step.retain.nll
