"""Direct preference optimization, with the forget answer as the rejected reply."""

from dataclasses import dataclass
from typing import Literal

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

from interp_unlearn.settings import check_positive
from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import Step


@METHODS.register("dpo", "DPO")
@dataclass(frozen=True)
class DPO(Method):
    """-log σ(β [(L - L0)(chosen) - (L - L0)(forget)]).

    Attributes:
        beta: The inverse temperature.
        chosen: The preferred reply: a retain pair (Peleg et al.) or a refusal (TOFU).
    """

    beta: float = 0.1
    chosen: Literal["retain", "refusal"] = "retain"

    @property
    def needs_retain(self) -> bool:
        return self.chosen == "retain"

    def check_settings(self) -> None:
        super().check_settings()
        check_positive("beta", self.beta)

    def loss(self, step: Step) -> Float[Tensor, ""]:
        preferred = step.retain if self.chosen == "retain" else step.refusal
        preferred_log_ratio = preferred.log_prob - preferred.reference_log_prob
        forget_log_ratio = step.forget.log_prob - step.forget.reference_log_prob
        return softplus(-self.beta * (preferred_log_ratio - forget_log_ratio)).mean()
