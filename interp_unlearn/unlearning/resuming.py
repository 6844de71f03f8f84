"""Periodic training checkpoints, from which an interrupted run resumes."""

import hashlib
import inspect
import logging
import pickle
import re
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from interp_unlearn.files import RESUME_PREFIX
from interp_unlearn.unlearning.result import EvaluationRecord
from interp_unlearn.unlearning.trainer import Trainer, TrainerState

logger = logging.getLogger(__name__)

_TRAINING_SECONDS_PER_SAVING_SECOND = 20  # so that checkpoints take at most 5% of a run, after the first
_FIRST_SAVE_SECONDS = 60  # if no accuracy check comes sooner


@dataclass
class TrainingHistory:
    """How far a run has come.

    Attributes:
        update_count: The number of updates made.
        log: The accuracy checks so far.
        losses: The losses of the updates since the last check.
    """

    update_count: int = 0
    log: list[EvaluationRecord] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def hash_run(settings: Any, method: Any) -> str:
    """Hash `settings` and the attributes of `method`, with its code if it is the user's."""
    functions = (member for _, member in inspect.getmembers(type(method), inspect.isfunction))
    code_objects = (
        function.__code__ for function in functions if not str(function.__module__).startswith("interp_unlearn")
    )
    code = [
        (
            code_object.co_code,
            code_object.co_names,
            [value for value in code_object.co_consts if not inspect.iscode(value)],
        )
        for code_object in code_objects
    ]
    attributes = sorted(getattr(method, "__dict__", {}).items())
    return hashlib.sha256(repr((settings, attributes, code)).encode()).hexdigest()[:16]


class ResumeFile:
    """One run's latest checkpoint: a hidden file in its output directory.

    Args:
        output_directory: Where the trained model goes.
        run_hash: From `hash_run`. Only a run with the same hash resumes from the file.
        reserved_bytes: Disk space to leave free for the trained model.
        is_writer: False in all processes but the main one.
    """

    def __init__(self, output_directory: Path, run_hash: str, reserved_bytes: int, is_writer: bool) -> None:
        self._path = output_directory / f"{RESUME_PREFIX}{run_hash}.pt"
        self._reserved_bytes = reserved_bytes
        self._is_writer = is_writer
        self._is_new_directory = not output_directory.exists()
        self._loaded_path = self._path
        self._saved_update_count = 0
        self._next_save_time = time.monotonic() + _FIRST_SAVE_SECONDS

    def load(self) -> tuple[TrainingHistory, TrainerState] | None:
        """Load the run's checkpoint. A rerun's default directory is `NAME-2`, so each `NAME-N` is searched too."""
        directory = self._path.parent.absolute()
        numbered = re.compile(re.escape(re.sub(r"-\d+$", "", directory.name)) + r"(-\d+)?")
        siblings = (path for path in directory.parent.glob("*") if numbered.fullmatch(path.name))
        for path in (self._path, *(sibling / self._path.name for sibling in siblings)):
            if path.is_file():
                try:
                    content = torch.load(path, "cpu", weights_only=True)
                except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
                    logger.warning("Cannot resume from %s: %s", path, error)
                    continue
                state = TrainerState(**content["state"])
                logger.warning("Resuming from update %d, saved in %s.", state.update_count, path.parent)
                self._loaded_path = path
                self._saved_update_count = state.update_count
                log = [EvaluationRecord(**check) for check in content["log"]]
                return TrainingHistory(state.update_count, log, content["losses"]), state
        return None

    def save_if_due(self, history: TrainingHistory, trainer: Trainer, is_after_check: bool) -> None:
        """Save at the first accuracy check, and then as often as the time that saving takes allows."""
        if time.monotonic() >= self._next_save_time or (is_after_check and not self._saved_update_count):
            self.save(history, trainer)

    def save(self, history: TrainingHistory, trainer: Trainer) -> None:
        """Write the checkpoint atomically. A failure is logged, and training goes on without it."""
        if not self._is_writer or history.update_count <= self._saved_update_count or trainer.is_mid_update:
            return
        start_time = time.monotonic()
        state = trainer.get_state(history.update_count)
        content = {"state": vars(state), "log": list(map(asdict, history.log)), "losses": history.losses}
        partial_path = self._path.with_suffix(".partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # AdamW keeps two moments for each weight.
            required_bytes = 3 * sum(weight.nbytes for weight in state.weights) + self._reserved_bytes
            if shutil.disk_usage(self._path.parent).free < required_bytes:
                raise OSError(f"it needs {required_bytes / 1e9:.1f} GB of free disk space")
            torch.save(content, partial_path)
            partial_path.replace(self._path)
        except (OSError, RuntimeError) as error:
            logger.warning("Could not save a checkpoint to resume from: %s", error)
            self._next_save_time = time.monotonic() + 10 * _FIRST_SAVE_SECONDS
        else:
            end_time = time.monotonic()
            self._next_save_time = end_time + _TRAINING_SECONDS_PER_SAVING_SECOND * (end_time - start_time)
        finally:
            self._saved_update_count = history.update_count
            with suppress(OSError):
                partial_path.unlink()

    def report_interruption(self) -> None:
        """Log how to resume, if there is a checkpoint."""
        if self._is_writer and self._path.is_file():
            logger.warning("Training stopped. Run the same command again to resume from %s.", self._path.parent)

    def delete_checkpoint(self) -> None:
        """Delete the checkpoint, and a directory that was made only for it."""
        if not self._is_writer:
            return
        for path in {self._path, self._loaded_path}:
            with suppress(OSError):
                path.unlink()
                if self._is_new_directory or path.parent.absolute() != self._path.parent.absolute():
                    path.parent.rmdir()  # only if it is empty
