"""The interface of an unlearning method, and the registry of methods."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, cast

from interp_unlearn.errors import InputError
from interp_unlearn.registry import Registry
from interp_unlearn.settings import describe_settings
from interp_unlearn.unlearning.step import Loss
from interp_unlearn.unlearning.trainer import Trainer, TrainerState


class Method:
    """An unlearning method. A subclass is a frozen dataclass of its settings that defines `loss(step)` or `prepare`.

    Attributes:
        default_lr: A learning rate that suits a model of about 100M parameters.
        needs_entities: Whether the forget questions' entities must be found first.
        raises_accuracy: Whether the method fine-tunes on the questions, so that `stop_at` is a lower bound.
        uses_optimizer: Whether the learning rate, epochs and LoRA apply.
    """

    default_lr: ClassVar[float] = 5e-5
    needs_entities: ClassVar[bool] = False
    raises_accuracy: ClassVar[bool] = False
    uses_optimizer: ClassVar[bool] = True

    @property
    def needs_retain(self) -> bool:
        """Whether to refuse a run without retain questions before any weights are loaded."""
        return False

    def check_settings(self) -> None:
        """Raise `InputError` if a setting is out of range."""
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value}.")

    def resolve_paths(self, directory: Path) -> "Method":
        """Return the method with the relative paths in its settings starting from `directory`."""
        return self

    def hash_input_files(self) -> tuple[str, ...]:
        """Hash the content of the files that the settings name, on which a run depends as it does on them."""
        return ()

    def check_model(self, trainer: Trainer) -> None:
        """Raise `InputError` if the method does not support the trainer's model or questions."""

    def describe_settings(self) -> str:
        """Return the method and its settings as the training log records them."""
        return describe_settings(self)

    def prepare(self, trainer: Trainer) -> Loss:
        """Set up whatever the loss needs from the reference model, and return the loss."""
        return cast(Loss, self)

    def count_updates(self, trainer: Trainer) -> tuple[int, int]:
        """Return the number of updates in one epoch, and in the whole run."""
        per_epoch = trainer.count_epoch_updates(trainer.settings)
        return per_epoch, per_epoch * trainer.settings.epochs

    def start_updates(self, trainer: Trainer, state: TrainerState | None) -> Iterator[float]:
        """Restore `state`, if there is one. The iterator then makes one update at a time, and yields its loss."""
        return trainer.start_updates(self.prepare(trainer), trainer.settings, state)


class UserMethod(Method):
    """Adapts any object that has `loss(step)` or `prepare(trainer)`."""

    def __init__(self, implementation: Any) -> None:
        if isinstance(implementation, type) or not any(hasattr(implementation, name) for name in ("loss", "prepare")):
            raise InputError(f"A method is a name, or an object with `loss(step)`. {implementation!r} is neither.")
        self.implementation = implementation

    def describe_settings(self) -> str:
        return describe_settings(self.implementation)

    def prepare(self, trainer: Trainer) -> Loss:
        return self.implementation.prepare(trainer) if hasattr(self.implementation, "prepare") else self.implementation


METHODS: Registry[type[Method]] = Registry("method", "interp_unlearn.unlearning.methods")
