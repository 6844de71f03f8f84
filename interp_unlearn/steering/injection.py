"""What steering does to an activation, and at which positions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.errors import InputError
from interp_unlearn.inference.interventions import ActivationTransform

Positions = Sequence[int] | str


@dataclass(frozen=True)
class SteeringConfig:
    """How a vector is applied.

    Attributes:
        coefficient: The vector's multiplier.
        positions: "all", or a list. 0 is the prompt's last token, which predicts the first new one; 1 is the next, and
            -1 the one before.
        project: Subtract `coefficient` times the activation's projection on the vector, in place of adding the vector.
        match_norm: Scale the vector to the activation's L2 norm first.
    """

    coefficient: float
    positions: Positions = (0,)
    project: bool = False
    match_norm: bool = False

    def __post_init__(self) -> None:
        if not math.isfinite(self.coefficient):
            raise InputError(f"`coefficient` must be a finite number, not {self.coefficient}.")
        if self.positions != "all" and (isinstance(self.positions, str) or not self.positions):
            raise InputError(f"`positions` must be 'all' or a list of integers, not {self.positions!r}.")
        if self.project and self.match_norm:
            raise InputError("`project` ignores the vector's norm, so `match_norm` has no effect. Pass only one.")

    def is_active_at(self, position: int) -> bool:
        """Whether `position` is steered."""
        return self.positions == "all" or position in list(self.positions)

    def __call__(
        self, vector: Float[Tensor, " d_model"], activation: Float[Tensor, "token d_model"]
    ) -> Float[Tensor, "token d_model"]:
        float_activation = activation.float()
        update = vector.to(activation.device).float()
        if self.project:
            unit = normalize(update, dim=0)
            update = -torch.outer(float_activation @ unit, unit)
        elif self.match_norm:
            update = float_activation.norm(dim=-1, keepdim=True) * normalize(update, dim=0)
        return (float_activation + self.coefficient * update).to(activation.dtype)


def get_default_coefficient(project: bool) -> float:
    """Return the paper's coefficient, or for a projection the one that removes the direction exactly."""
    return 1.0 if project else 2.0


@dataclass(frozen=True, eq=False)
class Injection:
    """Steering as an `Intervention`.

    Attributes:
        vectors: The vector for each hook.
        config: How they are applied.
        shortcut: Two hooks. The residual stream skips from the first to the second.
    """

    vectors: Mapping[str, Tensor]
    config: SteeringConfig
    shortcut: tuple[str, str] | None = None

    def is_active_at(self, position: int) -> bool:
        """See `Intervention`."""
        return self.config.is_active_at(position)

    def build_transforms(self) -> dict[str, ActivationTransform]:
        """See `Intervention`."""
        transforms: dict[str, ActivationTransform] = {
            name: partial(self.config, vector) for name, vector in self.vectors.items()
        }
        if self.shortcut:
            start, end = self.shortcut
            steer_activation = transforms.get(start, lambda activation: activation)
            stored = []

            def store_activation(activation: Tensor) -> Tensor:
                stored.append(steer_activation(activation))
                return stored[0]

            transforms |= {start: store_activation, end: lambda activation: stored.pop().to(activation.device)}
        return transforms
