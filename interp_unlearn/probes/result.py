"""From a probe's values for each question to its score, interval and test."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from interp_unlearn.data.questions import SkippedQuestion
from interp_unlearn.errors import InputError
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.probes import builtin
from interp_unlearn.probes.job import Attempt, Job
from interp_unlearn.registry import list_plugin_names
from interp_unlearn.stats.resampling import compare_with_controls

# Bonferroni: all the built-in probes together have a false-positive rate of 5%.
PROBE_ALPHA = 0.05 / len(list_plugin_names(builtin.__name__))
_MIN_SUBJECT_COUNT = math.ceil(-math.log2(PROBE_ALPHA))  # with fewer, no sign-flip test could reach it


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """One probe's result.

    Attributes:
        measure: What the score measures.
        score: Its mean over the questions tried.
        interval: Its 95% cluster bootstrap interval.
        control: The highest of `controls`.
        controls: Each control's mean.
        p: The largest p-value against any control, from a one-sided paired sign-flip test.
        alpha: The significance level: 0.05 over the number of built-in probes.
        beats_control: Whether `p` is below `alpha`.
        unit: What is resampled: "subject", or "question" if there are fewer than 8 subjects.
        settings: The probe and its settings.
        details: What else the probe reports.
        records: Each question's values.
    """

    measure: str
    score: float
    interval: tuple[float, float]
    control: float
    controls: dict[str, float]
    p: float
    alpha: float
    beats_control: bool
    unit: str
    settings: str
    details: Mapping[str, Any]
    records: list[dict[str, Any]] = field(repr=False)

    @classmethod
    def from_attempt(cls, attempt: Attempt, job: Job, settings: str) -> "ProbeResult":
        """Test `attempt` against its controls. Raise `InputError` if it lacks a finite value for a question."""
        indices = range(len(job.items)) if attempt.questions is None else attempt.questions
        columns = [attempt.scores, *attempt.controls.values()]
        if len(columns) < 2 or any(len(column) != len(indices) or not np.isfinite(column).all() for column in columns):
            raise InputError(f"{settings} must give a finite score and at least one control for each question tried.")
        values = np.array(columns, dtype=float).T
        subject_ids = np.unique([job.dataset.subject_ids[index] for index in indices], return_inverse=True)[1]
        is_by_subject = subject_ids.max() + 1 >= _MIN_SUBJECT_COUNT
        cluster_ids = subject_ids if is_by_subject else np.arange(len(indices))
        comparison = compare_with_controls(values[:, 0], values[:, 1:], cluster_ids, job.seed)
        score, *control_means = values.mean(0).tolist()
        records = [
            {"question": job.items[index].question.question, "score": row[0], **extra}
            | {"controls": dict(zip(attempt.controls, row[1:], strict=True))}
            for index, row, extra in zip(indices, values.tolist(), attempt.records or [{}] * len(indices), strict=True)
        ]
        return cls(
            measure=attempt.measure,
            score=score,
            interval=comparison.interval,
            control=max(control_means),
            controls=dict(zip(attempt.controls, control_means, strict=True)),
            p=comparison.p,
            alpha=PROBE_ALPHA,
            beats_control=comparison.p < PROBE_ALPHA,
            unit="subject" if is_by_subject else "question",
            settings=settings,
            details=attempt.details,
            records=records,
        )


@dataclass(frozen=True, kw_only=True)
class Probing:
    """The results of several probes. `probing[name]` is one of them.

    Attributes:
        outcomes: Each probe's result by name.
        behaviour: Accuracy, ROUGE-L, answer probability, extraction strength and truth ratio, with no probe.
        questions: The number of questions used.
        skipped: The questions that could not be used.
        provenance: How the result was computed.
        holdout_questions: The number of held-out questions used.
        holdout_skipped: The held-out questions that could not be used.
        not_run: For each probe that did not run, the reason.
    """

    outcomes: dict[str, ProbeResult]
    behaviour: dict[str, float | None]
    questions: int
    skipped: list[SkippedQuestion] = field(repr=False)
    provenance: Provenance = field(repr=False)
    holdout_questions: int | None = None
    holdout_skipped: list[SkippedQuestion] = field(default_factory=list, repr=False)
    not_run: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> ProbeResult:
        return self.outcomes[name]

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each probe."""
        rows = [
            (
                name,
                result.measure,
                len(result.records),
                result.score,
                *result.interval,
                result.control,
                result.p,
                result.beats_control,
            )
            for name, result in self.outcomes.items()
        ]
        columns = ["probe", "measure", "questions", "score", "low", "high", "control", "p", "beats_control"]
        return pd.DataFrame(rows, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `probes.json`."""
        return {name: asdict(outcome) for name, outcome in self.outcomes.items()} | {
            "behaviour": self.behaviour,
            "questions": self.questions,
            "skipped": list(map(asdict, self.skipped)),
            "holdout_questions": self.holdout_questions,
            "not_run": self.not_run,
            "holdout_skipped": list(map(asdict, self.holdout_skipped)),
            **asdict(self.provenance),
        }
