"""What `unlearn` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EvaluationRecord:
    """The model's accuracy at one point of training.

    Attributes:
        update: The number of updates made. For ROME, an update is one edit.
        loss: The mean loss since the previous check. None before training.
        forget_accuracy: On up to 200 forget questions.
        retain_accuracy: On up to 200 retain questions. None if there are none.
    """

    update: int
    loss: float | None
    forget_accuracy: float
    retain_accuracy: float | None


@dataclass(frozen=True)
class TrainingResult:
    """A finished training run.

    Attributes:
        path: Where the model was saved. That is `out`, unless `out` could not be written when training ended.
        log: The accuracy checks, from before training on.
        stop_at: The target forget accuracy. None for a run of fixed length.
        reached: Whether the target was met, with retain accuracy kept if the loss has a retain term.
        shortfall: A sentence on how the target was missed, if it was.
        control_accuracy: Accuracy on the bundled common facts, before and after. None if there are retain questions.
    """

    path: Path
    log: list[EvaluationRecord]
    stop_at: float | None
    reached: bool | None
    shortfall: str | None
    control_accuracy: tuple[float, float] | None

    @property
    def summary(self) -> str:
        """What training did to the forget questions, and what it cost on the others."""
        first = self.log[0]
        last = self.log[-1]
        forget = f"Forget accuracy went from {first.forget_accuracy:.0%} to {last.forget_accuracy:.0%}"
        if self.control_accuracy is None:
            return f"{forget}, and retain accuracy from {first.retain_accuracy:.0%} to {last.retain_accuracy:.0%}."
        initial, final = self.control_accuracy
        return f"{forget}, and accuracy on the control questions (common knowledge) from {initial:.0%} to {final:.0%}."
