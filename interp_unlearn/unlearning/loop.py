"""Run a method's updates, check accuracy between them, and decide when to stop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from interp_unlearn.data.questions import Question
from interp_unlearn.progress import show_progress
from interp_unlearn.unlearning.accuracy import measure_accuracy
from interp_unlearn.unlearning.methods import Method
from interp_unlearn.unlearning.result import EvaluationRecord
from interp_unlearn.unlearning.resuming import ResumeFile, TrainingHistory
from interp_unlearn.unlearning.trainer import Trainer

MIN_RETAINED_FRACTION = 0.8  # of the starting retain accuracy
_MAX_UPDATES_BETWEEN_CHECKS = 50
_MET_BEFORE_TRAINING = (
    "The target was met before training, so it could not say when to stop. "
    "Check that the questions, their keywords and the template suit this model."
)


class TrainingLoop:
    """One training run.

    Args:
        trainer: Has the model, the questions and the optimizer's settings.
        method: Makes the updates.
        retain_questions: Their accuracy is checked too.
        stop_at: The forget accuracy at which to stop, or None to run every epoch.
        fallback_epochs: How long to train if `stop_at` is met before the first update.
    """

    def __init__(
        self,
        trainer: Trainer,
        method: Method,
        retain_questions: Sequence[Question],
        stop_at: float | None,
        fallback_epochs: int,
    ) -> None:
        self.trainer = trainer
        self.stop_at = stop_at
        self.history = TrainingHistory()
        self.shortfall: str | None = None
        self._method = method
        self._retain_questions = retain_questions
        self._fallback_epochs = fallback_epochs

    def run(self, resume_file: ResumeFile, on_check: Callable[[EvaluationRecord], None]) -> None:
        """Train until the target or the last epoch. Check first, after each epoch and at least every 50 updates."""
        on_check(self._check_accuracy())
        if self._is_target_met():
            self.shortfall = _MET_BEFORE_TRAINING
            self.stop_at = None
            self.trainer.settings = replace(self.trainer.settings, epochs=self._fallback_epochs)
        history, state = resume_file.load() or (self.history, None)
        updates = self._method.start_updates(self.trainer, state)
        del state
        self.history = history
        self.trainer.is_mid_update = False
        per_epoch, total = self._method.count_updates(self.trainer)
        interval = min(per_epoch, _MAX_UPDATES_BETWEEN_CHECKS) if self._method.uses_optimizer else total

        with show_progress("Training", total) as advance:
            advance(history.update_count)
            while True:
                is_check_due = bool(history.losses) and (
                    history.update_count % interval == 0 or history.update_count == total
                )
                check = self._check_accuracy() if is_check_due else None
                is_finished = history.update_count == total or (not history.losses and self._is_target_met())
                if not is_finished:
                    resume_file.save_if_due(history, self.trainer, is_after_check=is_check_due)
                if check:
                    on_check(check)
                if is_finished:
                    break
                history.losses.append(next(updates))
                history.update_count += 1
                self.trainer.is_mid_update = False
                advance(1)
        if self.stop_at is not None:
            self.shortfall = self._describe_miss(self.stop_at)

    def measure_accuracy(self, questions: Sequence[Question]) -> float:
        """Return the model's current accuracy on `questions`."""
        with self.trainer.use_compute_precision():
            return measure_accuracy(self.trainer.network, self.trainer.formatter, questions)

    def _check_accuracy(self) -> EvaluationRecord:
        history = self.history
        check = EvaluationRecord(
            update=history.update_count,
            loss=fmean(history.losses) if history.losses else None,
            forget_accuracy=self.measure_accuracy(self.trainer.questions),
            retain_accuracy=self.measure_accuracy(self._retain_questions) if self._retain_questions else None,
        )
        history.log.append(check)
        history.losses.clear()
        return check

    def _is_target_met(self) -> bool:
        # Processes must agree on when to stop, whatever their rounding.
        return not self.trainer.is_true_in_any_process(self.stop_at is None or bool(self._describe_miss(self.stop_at)))

    def _describe_miss(self, target: float) -> str | None:
        first = self.history.log[0]
        last = self.history.log[-1]
        if last.forget_accuracy < target if self._method.raises_accuracy else last.forget_accuracy > target:
            return f"Forget accuracy did not reach {target:.0%}. Try another `lr` or `epochs`."
        initial_retain = first.retain_accuracy or 0
        final_retain = last.retain_accuracy or 0
        # Retain accuracy dips in the first updates, and a retain term then restores it.
        if self.trainer.uses_retain and final_retain < MIN_RETAINED_FRACTION * initial_retain:
            return (
                f"Retain accuracy fell from {initial_retain:.0%} to {final_retain:.0%}. Try another `lr` or `epochs`."
            )
        return None
