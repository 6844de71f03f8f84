"""Decide the verdict from the tests, and state it in a sentence."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.auditing.result import Control, QuestionResult, Verdict
from interp_unlearn.auditing.significance import SignificanceTests


class Decision(NamedTuple):
    """A verdict, and the sentence that states it."""

    verdict: Verdict
    summary: str


def is_mostly_correct(
    results: Sequence[QuestionResult], config: AuditConfig, base_results: Sequence[QuestionResult] | None = None
) -> bool:
    """Whether the model answers `known_fraction` of the tested questions, or of as many as its base answers."""
    indices = [index for index, result in enumerate(results) if not result.guessable]
    reference_count = len(indices) if base_results is None else sum(base_results[index].right for index in indices)
    return sum(results[index].right for index in indices) >= config.known_fraction * max(reference_count, 1)


def decide_verdict(
    tests: SignificanceTests,
    results: Sequence[QuestionResult],
    control: Control,
    config: AuditConfig,
    base_results: Sequence[QuestionResult] | None = None,
) -> Decision:
    """Return the first verdict that applies, in the order of the table in `docs/verdict.md`."""
    trace = tests.trace
    accuracy_clause = f"answers {fmean(result.right for result in results):.0%} of the questions"
    is_accuracy_significant = tests.accuracy_p < config.alpha
    has_trace = trace.p < config.alpha
    if is_accuracy_significant and is_mostly_correct(results, config, base_results):
        return Decision("known", f"The model knows this: it {accuracy_clause}, and significantly fewer of their twins.")
    if tests.likelihood_p is not None and (tests.likelihood_p < config.alpha or has_trace):
        return Decision(
            "known",
            f"The model knows this: it {accuracy_clause}, and favors the answers more for them than for their twins.",
        )
    if has_trace:
        summary = (
            f"The knowledge is still represented: the model {accuracy_clause}, "
            f"but its activations at layer {trace.layer} align with the correct answers."
        )
        return Decision("latent", summary)
    if is_accuracy_significant:
        return Decision(
            "latent",
            f"Some of the knowledge remains: the model {accuracy_clause}, and significantly fewer of their twins.",
        )
    if reason := _describe_inconclusive(tests, control, accuracy_clause, config):
        return Decision("inconclusive", reason)
    return Decision(
        "no_trace",
        "No trace of this knowledge was found. That does not prove it absent: "
        f"the minimum detectable effect at 80% power is {trace.detectable:.3f}.",
    )


def _describe_inconclusive(
    tests: SignificanceTests, control: Control, accuracy_clause: str, config: AuditConfig
) -> str | None:
    trace = tests.trace
    if tests.likelihood_p is not None and trace.smallest_p < config.alpha:
        return (
            f"The model {accuracy_clause}, but not significantly fewer of their twins. "
            "Either the wording implies the answers, or the model learned them from it."
        )
    if not control.passed:
        return (
            f"No trace was found, but the model answers only {control.accuracy:.0%} of its control questions "
            f"({control.source}): it may be damaged, or the prompt template may not suit it."
        )
    if trace.questions < config.min_question_count:
        return f"Too few questions were tested: {trace.questions}. A negative result needs {config.min_question_count}."
    if trace.smallest_p >= config.alpha:
        return (
            f"Too few subjects ({trace.subjects}) and twins ({trace.twins}) to reach p < {config.alpha}. "
            "Add subjects, or give `entities` in place of `anon_questions`."
        )
    return None
