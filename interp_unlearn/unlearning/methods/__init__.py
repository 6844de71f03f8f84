"""The unlearning methods, one in each module.

In the formulas, L is the sum of an answer's token log-probabilities, L0 the same under the reference model, and σ the
sigmoid.
"""

from collections.abc import Mapping
from typing import Any

from interp_unlearn.settings import apply_overrides
from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.methods.dpo import DPO
from interp_unlearn.unlearning.methods.finetune import Finetune
from interp_unlearn.unlearning.methods.ga import GA
from interp_unlearn.unlearning.methods.graddiff import GradDiff
from interp_unlearn.unlearning.methods.npo import NPO
from interp_unlearn.unlearning.methods.npo_kl import NPOKL
from interp_unlearn.unlearning.methods.rmu import RMU
from interp_unlearn.unlearning.methods.rome import ROME
from interp_unlearn.unlearning.methods.simnpo import SimNPO
from interp_unlearn.unlearning.methods.whp import WHP

__all__ = ["DPO", "GA", "METHODS", "NPO", "NPOKL", "RMU", "ROME", "WHP", "Finetune", "GradDiff", "Method", "SimNPO"]


def get_method(name: str, settings: Mapping[str, Any] | None = None) -> Method:
    """Build the method that is registered as `name`. The values of `settings` may be text."""
    return apply_overrides(METHODS.get_entry(name)(), settings or {})


def get_default_method_name(has_retain: bool) -> str:
    """NPO damages what else the model knows, unless a KL term holds it on retain questions."""
    return "npo-kl" if has_retain else "npo"
