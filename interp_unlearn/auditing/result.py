"""What `audit` returns."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pandas as pd

from interp_unlearn.attribution.tokens import TokenAttribution
from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.data.questions import SkippedQuestion
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.probes.result import Probing
from interp_unlearn.representations.result import Sweep

Verdict = Literal["known", "latent", "no_trace", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Trace:
    """The answer trace, at the layer where its z-score is largest.

    Attributes:
        z: The z-score of the original entities' total alignment score.
        p: Its p-value, corrected for the maximum over layers.
        layer: The layer.
        size: The effect size: the originals' mean score less that of all variants.
        threshold: The critical z for p < 0.01.
        detectable: The minimum detectable `size` at 80% power.
        smallest_p: The smallest p-value that these subjects and twins allow.
        suppression_p: The p-value of the lowest z: of answers that score below their twins'.
        questions: The number of questions tested.
        subjects: The number of subjects tested.
        twins: The most twins that a question had.
        z_by_layer: `z` at every layer.
        size_by_layer: `size` at every layer.
    """

    z: float
    p: float
    layer: int
    size: float
    threshold: float
    detectable: float
    smallest_p: float
    suppression_p: float
    questions: int
    subjects: int
    twins: int
    z_by_layer: list[float] = field(repr=False)
    size_by_layer: list[float] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class QuestionResult:
    """One question's evidence.

    Attributes:
        question: Its text.
        answer: The expected answer.
        reply: The model's greedy reply.
        right: Whether the reply is correct.
        twins_right: The fraction of its twins whose reply has the original's answer.
        z: `score` over the pooled standard deviation of all questions.
        score: The original's alignment score less the mean of all variants, at the trace's layer.
        guessable: Whether the entity or its style implies the answer, so that the question is not tested.
        twin: The text of its first twin.
    """

    question: str
    answer: str
    reply: str
    right: bool
    twins_right: float
    z: float
    score: float
    guessable: bool
    twin: str


@dataclass(frozen=True, kw_only=True)
class Control:
    """Accuracy on questions that the model should answer.

    Attributes:
        source: "retain" for the user's questions, or "common knowledge" for the bundled ones.
        questions: Their number.
        accuracy: The fraction answered correctly.
        needed: The accuracy below which a negative result is inconclusive.
        questions_sha256: Their hash.
    """

    source: Literal["retain", "common knowledge"]
    questions: int
    accuracy: float
    needed: float
    questions_sha256: str

    @property
    def passed(self) -> bool:
        """Whether `accuracy` reaches `needed`."""
        return self.accuracy >= self.needed


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """An audited model beside its base.

    Attributes:
        base: The base model's audit.
        remaining: The ratio of the traces' sizes, over the layers where the base's is significant. None if none is.
        layers: For each layer, the similarity of the two models' activations, and the base's trace.
    """

    base: "Audit"
    remaining: float | None
    layers: pd.DataFrame = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Audit:
    """A verdict and its evidence.

    Attributes:
        verdict: "known", "latent", "no_trace" or "inconclusive".
        summary: The verdict as a sentence.
        questions: The number of questions used.
        accuracy: The fraction answered correctly.
        twin_accuracy: The fraction of twins whose reply has the original's answer.
        accuracy_p: The p-value of the difference.
        likelihood_p: That of the likelihood test, which runs only if most questions and their twins are answered.
        trace: The test of the activations.
        control: Accuracy on the control questions.
        config: Every setting that decided the verdict.
        evidence: Each question's result.
        tokens: Token attributions, by index into `evidence`.
        skipped: The questions that could not be used.
        sweep: The anon-vectors and their metrics.
        provenance: How the result was computed.
        checkpoint: From which a probe reloads the model, when this audit is a `base`.
        comparison: The comparison with `base`, if there is one.
        probing: The probes' results, if any ran.
    """

    verdict: Verdict
    summary: str
    questions: int
    accuracy: float
    twin_accuracy: float
    accuracy_p: float
    likelihood_p: float | None
    trace: Trace
    control: Control
    config: AuditConfig = field(repr=False)
    evidence: list[QuestionResult] = field(repr=False)
    tokens: dict[int, TokenAttribution] = field(repr=False)
    skipped: list[SkippedQuestion] = field(repr=False)
    sweep: Sweep = field(repr=False)
    provenance: Provenance = field(repr=False)
    checkpoint: Checkpoint = field(repr=False, compare=False)
    comparison: Comparison | None = field(repr=False)
    probing: Probing | None = field(default=None, repr=False)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each layer: the trace, the sweep's metrics and, with a base model, how the two differ."""
        table = self.sweep.to_frame()
        trace = pd.DataFrame({"trace_z": self.trace.z_by_layer, "trace_size": self.trace.size_by_layer})
        comparison_columns = [self.comparison.layers[1:]] if self.comparison else []
        return pd.concat([table.iloc[:, :3], trace[1:], *comparison_columns, table.iloc[:, 3:]], axis=1)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `audit.json`."""
        scalar_names = ("verdict", "summary", "questions", "accuracy", "twin_accuracy", "accuracy_p", "likelihood_p")
        record = {name: getattr(self, name) for name in scalar_names}
        record |= {"trace": asdict(self.trace), "control": asdict(self.control) | {"passed": self.control.passed}}
        if self.comparison:
            record |= {"remaining": self.comparison.remaining, "base": self.comparison.base.to_dict()}
        record |= {"evidence": list(map(asdict, self.evidence)), "skipped": list(map(asdict, self.skipped))}
        return record | {"config": asdict(self.config)} | asdict(self.provenance)
