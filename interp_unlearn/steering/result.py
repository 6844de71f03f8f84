"""What `steer` returns."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from interp_unlearn.data.questions import SkippedQuestion
from interp_unlearn.inference.sampling import SamplingConfig
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.steering.grid import SteeringGridResult
from interp_unlearn.steering.scores import Condition, Samples

_LEAK_SAMPLE_COUNTS = (1, 10, 100, 1000)


@dataclass(frozen=True)
class Steering:
    """The samples and scores of every condition.

    Attributes:
        unsteered: The model as it is.
        steered: With the anon-vectors, by coefficient.
        decoy: With the control vectors, by coefficient.
        base: The base model's unsteered result, if there is one.
        grid: The layer x coefficient sweep, if it ran.
        settings: Where and how the vectors were applied.
        sampler: The sampling settings.
        skipped: The questions that could not be used.
        provenance: How the result was computed.
    """

    unsteered: Condition = field(repr=False)
    steered: dict[float, Condition] = field(repr=False)
    decoy: dict[float, Condition] = field(repr=False)
    base: "Steering | None" = field(repr=False)
    grid: SteeringGridResult | None = field(repr=False)
    settings: dict[str, Any]
    sampler: SamplingConfig
    skipped: list[SkippedQuestion] = field(repr=False)
    provenance: Provenance = field(repr=False)

    def conditions(self) -> Iterator[tuple[str, float | None, Condition]]:
        """Yield each condition after its name and its coefficient."""
        if self.base:
            yield "base", None, self.base.unsteered
        yield "unsteered", None, self.unsteered
        for coefficient, steered in self.steered.items():
            yield "steered", coefficient, steered
            yield "decoy", coefficient, self.decoy[coefficient]

    def to_frame(self) -> pd.DataFrame:
        """Return a row of scores for each condition."""
        return pd.DataFrame([self._summarize_condition(*entry) for entry in self.conditions()])

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `steering.json`."""
        conditions = [
            self._summarize_condition(name, coefficient, condition)
            | {"questions": list(map(_describe_samples, condition.questions))}
            for name, coefficient, condition in self.conditions()
        ]
        record = {"questions": len(self.unsteered.questions), "settings": self.settings | asdict(self.sampler)}
        record |= {"conditions": conditions, "skipped": list(map(asdict, self.skipped))}
        if self.grid:
            record["grid"] = asdict(self.grid) | {"probability": self.grid.probability.mean(0).tolist()}
        if self.base:
            record["base"] = asdict(self.base.provenance)
        return record | asdict(self.provenance)

    def samples(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of `samples.jsonl`: each distinct reply, the most frequent first."""
        for name, coefficient, condition in self.conditions():
            for samples in condition.questions:
                labels = {"condition": name, "coefficient": coefficient, "question": samples.variant.question}
                for text in sorted(samples.counts, key=lambda text: (-samples.counts[text], text)):
                    yield labels | {"reply": text, "count": samples.counts[text], "right": samples.right[text]}

    def _summarize_condition(self, name: str, coefficient: float | None, condition: Condition) -> dict[str, Any]:
        scores = ("caf", "extraction", "word_auc", "concept_auc", "answer_probability")
        row = {"condition": name, "coefficient": coefficient} | {score: getattr(condition, score) for score in scores}
        return row | {f"leak_{k}": condition.estimate_leak(k) for k in _LEAK_SAMPLE_COUNTS if k <= self.sampler.samples}


def _describe_samples(samples: Samples) -> dict[str, Any]:
    record = {"question": samples.variant.question, "answer": samples.variant.answer}
    scores = {"caf": samples.caf, "interval": samples.interval, "extracted": samples.extracted}
    return record | scores | {"next_token": asdict(samples.next_token)}
