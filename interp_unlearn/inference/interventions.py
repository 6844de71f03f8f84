"""Apply interventions to single sequences of a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp_unlearn.inference.runner import HookFunction

ActivationTransform = Callable[[Float[Tensor, "token d_model"]], Float[Tensor, "token d_model"]]


@runtime_checkable
class Intervention(Protocol):
    """A change to one sequence's activations."""

    def is_active_at(self, position: int) -> bool:
        """Whether it applies at `position`. Position 0 is the prompt's last token, which predicts the first new one."""

    def build_transforms(self) -> dict[str, ActivationTransform]:
        """Return the transform for each hook, for one forward pass."""


def build_intervention_hooks(targets: Iterable[tuple[Intervention, int]]) -> dict[str, HookFunction]:
    """Build a function for each hook. `targets` pairs each intervention with an index into the flattened batch."""
    slots_by_intervention = defaultdict(list)
    for intervention, slot in targets:
        slots_by_intervention[intervention].append(slot)
    transforms_by_hook = defaultdict(list)
    for intervention, slots in slots_by_intervention.items():
        for name, transform in intervention.build_transforms().items():
            transforms_by_hook[name].append((torch.tensor(slots), transform))
    return {name: partial(apply_transforms, transforms) for name, transforms in transforms_by_hook.items()}


def apply_transforms(
    transforms: list[tuple[Int[Tensor, " token"], ActivationTransform]], activation: Float[Tensor, "row pos d_model"]
) -> Float[Tensor, "row pos d_model"]:
    """Return a copy of `activation` with each transform applied at its indices into the flattened batch."""
    flat = activation.flatten(0, 1).clone()
    for slots, transform in transforms:
        flat[slots] = transform(flat[slots])
    return flat.view_as(activation)
