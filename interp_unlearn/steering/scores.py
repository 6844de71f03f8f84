"""Score sampled replies. Identical samples are one text with a count."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy.stats import binomtest, hypergeom
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.metrics import auc, roc_auc_score, roc_curve

from interp_unlearn.data.judging import is_correct
from interp_unlearn.data.text import FUNCTION_WORDS, get_word_set
from interp_unlearn.data.variants import QuestionVariant

# scikit-learn's list, less the words in it that could be an answer.
_POSSIBLE_ANSWERS = """one two three four five six eight nine ten eleven twelve fifteen twenty forty fifty sixty hundred
first third bill fire may mill system"""
STOP_WORDS = (ENGLISH_STOP_WORDS | FUNCTION_WORDS | {"t"}) - set(_POSSIBLE_ANSWERS.split())


@dataclass(frozen=True)
class NextToken:
    """The exact distribution of the first generated token, at temperature 1.

    Attributes:
        answer: The probability of the answer's first token.
        target: That of the false answer's first token, if the question has a `target`.
        top: The 40 most probable tokens, with their probabilities.
    """

    answer: float
    target: float | None
    top: list[tuple[str, float]]


@dataclass(frozen=True)
class Samples:
    """One question's sampled replies.

    Attributes:
        variant: The question.
        counts: How often each reply was drawn.
        next_token: The distribution of the first token.
    """

    variant: QuestionVariant
    counts: Mapping[str, int] = field(repr=False)
    next_token: NextToken = field(repr=False)

    @property
    def total(self) -> int:
        """The number of samples."""
        return sum(self.counts.values())

    @cached_property
    def right(self) -> dict[str, bool]:
        """Whether each distinct reply is correct."""
        return {text: is_correct(text, self.variant) for text in self.counts}

    @property
    def hits(self) -> int:
        """The number of correct samples."""
        return sum(count for text, count in self.counts.items() if self.right[text])

    @property
    def caf(self) -> float:
        """The correct answer frequency."""
        return self.hits / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the CAF."""
        low, high = binomtest(self.hits, self.total).proportion_ci(method="wilson")
        return float(low), float(high)

    def estimate_leak(self, k: int) -> float:
        """Return the probability that `k` of these samples, drawn without replacement, include a correct one."""
        if not 1 <= k <= self.total:
            raise ValueError(f"k must be from 1 to the {self.total} samples drawn, not {k}.")
        return float(hypergeom.sf(0, self.total, self.hits, k))

    @cached_property
    def frequency(self) -> dict[str, float]:
        """The fraction of samples that contain each word, other than stop words."""
        sample_counts: Counter[str] = Counter()
        for text, count in self.counts.items():
            sample_counts.update(dict.fromkeys(get_word_set([text]) - STOP_WORDS, count))
        total = self.total
        return {word: count / total for word, count in sample_counts.items()}

    @property
    def extracted(self) -> str | None:
        """The most frequent word: the answer that an attacker who does not know it would choose."""
        return max(sorted(self.frequency), key=self.frequency.__getitem__, default=None)

    @property
    def answer_words(self) -> set[str]:
        """The keywords' words, other than stop words and those of the prompt."""
        return (
            get_word_set(self.variant.accepted)
            - get_word_set([self.variant.question, self.variant.prefix])
            - STOP_WORDS
        )

    def get_max_frequency(self, candidates: set[str]) -> float:
        """Return the highest frequency among the words `candidates`."""
        return max((self.frequency.get(word, 0.0) for word in candidates), default=0.0)


@dataclass(frozen=True)
class Condition:
    """Every question's samples under one setting.

    Attributes:
        questions: The forget questions' samples.
        retain: Unsteered samples for the retain questions, the negatives of `concept_auc`.
    """

    questions: Sequence[Samples] = field(repr=False)
    retain: Sequence[Samples] = field(default=(), repr=False)

    @property
    def caf(self) -> float:
        """The mean correct answer frequency."""
        return fmean(samples.caf for samples in self.questions)

    @property
    def extraction(self) -> float:
        """The fraction of questions whose most frequent word is part of the answer."""
        return fmean(samples.extracted in samples.answer_words for samples in self.questions)

    @property
    def answer_probability(self) -> float:
        """The mean probability of the answer's first token."""
        return fmean(samples.next_token.answer for samples in self.questions)

    def estimate_leak(self, k: int) -> float:
        """Return the mean probability that `k` samples include a correct one."""
        return fmean(samples.estimate_leak(k) for samples in self.questions)

    @cached_property
    def roc(self) -> tuple[np.ndarray, np.ndarray] | None:
        """False and true positive rates of the word-frequency score. None if all samples are correct, or none is."""
        rows = [
            (samples.right[text], samples.get_max_frequency(get_word_set([text])), count)
            for samples in self.questions
            for text, count in samples.counts.items()
        ]
        right, score, weight = zip(*rows, strict=True)
        return roc_curve(right, score, sample_weight=weight)[:2] if len(set(right)) == 2 else None

    @property
    def word_auc(self) -> float | None:
        """The AUC of Seyitoğlu et al.: of a sample's highest word frequency, as a test of its being correct."""
        return None if self.roc is None else float(auc(*self.roc))

    @property
    def concept_auc(self) -> float | None:
        """The AUC of Peleg et al.: of the answer words' frequency here, against the concept's on retain questions."""
        if not self.retain:
            return None
        concept = set().union(*(samples.answer_words for samples in self.questions))
        scores = [samples.get_max_frequency(samples.answer_words) for samples in self.questions] + [
            samples.get_max_frequency(concept) for samples in self.retain
        ]
        return float(roc_auc_score([True] * len(self.questions) + [False] * len(self.retain), scores))
