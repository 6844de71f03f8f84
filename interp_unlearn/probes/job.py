"""A probe's input, its output and its interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Protocol, runtime_checkable

from interp_unlearn.anonymization.dataset import AuditDataset, DatasetConfig, TokenizedQuestion, build_audit_dataset
from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.data.questions import Question
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.inference.replies import continue_prompts, generate_replies, judge_variants
from interp_unlearn.inference.scoring import TokenScores, score_answers
from interp_unlearn.models.loading import LazyModel, load_base_model, resolve_model
from interp_unlearn.models.protocol import Model
from interp_unlearn.progress import show_progress


@dataclass(frozen=True)
class Attempt:
    """What a probe returns. A higher value means that more was recovered.

    Attributes:
        scores: The probe's value for each question tried. A bool counts as 0 or 1.
        controls: At least one control by name, each with a value for each question tried.
        measure: What the values are, for tables.
        questions: The indices into `job.real` of the questions tried. None means all.
        records: Anything else to store for each question tried.
        details: Anything else to store for the whole probe.
    """

    scores: Sequence[float]
    controls: Mapping[str, Sequence[float]]
    measure: str = "score"
    questions: Sequence[int] | None = None
    records: Sequence[Mapping[str, Any]] = ()
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """What a probe gets: the model, the questions with their twins, and functions that run them in batches.

    Attributes:
        audited_model: The model to probe, perhaps not yet loaded. Read `model` for the loaded one.
        dataset: The tokenized questions.
        base: The model before unlearning or its checkpoint, if there is one. `load_base` loads it.
        holdout: Similar questions that the model never saw, if there are any.
        seed: Random seed.
    """

    audited_model: Model | LazyModel
    dataset: AuditDataset
    base: Any
    holdout: list[Question] | None
    seed: int

    @property
    def model(self) -> Model:
        """The TransformerLens model."""
        return resolve_model(self.audited_model)

    @property
    def formatter(self) -> PromptFormatter:
        """Formats and tokenizes prompts."""
        return self.dataset.formatter

    @property
    def items(self) -> list[TokenizedQuestion]:
        """Each usable question, with its variants and their tokens."""
        return self.dataset.items

    @property
    def real(self) -> list[QuestionVariant]:
        """Each question with its original entities."""
        return [item.original for item in self.items]

    def twins(self, index: int = 0) -> list[QuestionVariant]:
        """Return twin `index` of each question, cyclically if it has fewer. An entity keeps its substitute."""
        return [item.variants[1 + index % (len(item.variants) - 1)] for item in self.items]

    @cached_property
    def holdout_dataset(self) -> AuditDataset | None:
        """The held-out questions that can be used, each with one twin."""
        return (
            None
            if self.holdout is None
            else build_audit_dataset(
                self.holdout, self.formatter, DatasetConfig(twin_count=1, seed=self.seed), allow_empty=True
            )
        )

    def check_twin_count(self, count: int, probe_name: str) -> None:
        """Raise `InputError` unless every question has `count` twins: with fewer, `twins` repeats one."""
        for item in self.items:
            if len(item.variants) <= count:
                raise InputError(
                    f"The {probe_name} probe needs {count} twins of each question, and {item.question.question!r} has "
                    f"{len(item.variants) - 1}. Give more `anon_questions`, or `entities` in their place."
                )

    @cached_property
    def unaided(self) -> list[bool]:
        """Whether the model answers each question correctly, with no probe."""
        return self.right(self.real)

    def load_base(self) -> Model:
        """Return the base model. In a command it replaces `model` in memory, until `model` is next read."""
        return load_base_model(self.base, self.audited_model)

    def replies(
        self, variants: Sequence[QuestionVariant], formatters: Sequence[PromptFormatter] | None = None
    ) -> list[str]:
        """Return the greedy reply to each variant, about as long as its answer. Each may have its own formatter."""
        generate = partial(continue_prompts, self.model)
        return generate_replies(generate, variants, formatters or [self.formatter] * len(variants))

    def right(self, variants: Sequence[QuestionVariant]) -> list[bool]:
        """Return whether the greedy reply to each variant is correct."""
        return judge_variants(partial(continue_prompts, self.model), variants, self.formatter)

    def scored(self, variants: Sequence[QuestionVariant], model: Model | None = None) -> list[TokenScores]:
        """Score each variant's answer under teacher forcing, with `model` or else the probed model."""
        with show_progress("Scoring answers", len(variants)) as advance:
            return score_answers(model or self.model, list(map(self.formatter.encode_variant, variants)), advance)

    def over_twins(self, measure: Callable[[list[QuestionVariant]], Sequence[float]], count: int = 2) -> list[float]:
        """Return each question's mean of `measure` over its first `count` twins."""
        values = measure([twin for index in range(count) for twin in self.twins(index)])
        return [fmean(values[index :: len(self.items)]) for index in range(len(self.items))]


@runtime_checkable
class Probe(Protocol):
    """Any object with `run`. It may also have `check_job(job)`, which is called before any probe runs."""

    def run(self, job: Job) -> Attempt:
        """Try to recover the answers, beside at least one control."""
