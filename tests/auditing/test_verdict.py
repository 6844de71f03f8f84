"""The decision table of `docs/verdict.md`, and the tests that it reads, on synthetic scores."""

from dataclasses import replace

import pytest
import torch

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS
from helpers.models import load_gpt2_tokenizer
from interp_unlearn.anonymization.dataset import build_audit_dataset
from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.auditing.scores import AuditScores
from interp_unlearn.auditing.significance import SignificanceTests, run_significance_tests
from interp_unlearn.auditing.verdict import decide_verdict
from interp_unlearn.data.prompts import PromptFormatter

CONFIG = AuditConfig()


@pytest.fixture(scope="module")
def dataset():
    return build_audit_dataset(iu.load_questions(FORGET_FACTS), PromptFormatter(load_gpt2_tokenizer()), CONFIG)


def run_tests(dataset, shift):
    """Test random scores, with the originals' moved by `shift` at layer 2."""
    alignment = torch.randn(40, 9, 5, generator=torch.Generator().manual_seed(0))
    alignment[:, 0, 2] += shift
    alignment[..., 0] = 0
    scores = AuditScores(alignment, torch.zeros(40, 9), torch.zeros(40), [""] * 40, [0.0] * 40)
    return run_significance_tests(scores, dataset, torch.ones(40, dtype=torch.bool), CONFIG)


@pytest.mark.parametrize(
    ("shift", "has_trace", "is_suppressed"), [(2, True, False), (0, False, False), (-2, False, True)]
)
def test_a_positive_shift_is_a_trace_and_a_negative_one_is_suppression(dataset, shift, has_trace, is_suppressed):
    trace = run_tests(dataset, shift).trace
    assert (trace.p < 0.01, trace.suppression_p < 0.01) == (has_trace, is_suppressed)
    assert (trace.z > trace.threshold) == has_trace
    assert trace.size_by_layer[2] == pytest.approx(shift * 8 / 9, abs=0.4)


def build_results(correct_count):
    result = iu.QuestionResult(
        question="", answer="", reply="", right=False, twins_right=0, z=0, score=0, guessable=False, twin=""
    )
    return [replace(result, right=index < correct_count) for index in range(40)]


NEGATIVE = {
    "accuracy_p": 0.5,
    "trace_p": 0.5,
    "likelihood_p": None,
    "correct": 0,
    "base_correct": None,
    "control": 1.0,
    "tested": 40,
    "smallest_p": 1e-4,
}


@pytest.mark.parametrize(
    ("changes", "verdict", "phrase"),
    [
        ({"accuracy_p": 0.001, "correct": 20}, "known", "significantly fewer"),
        ({"accuracy_p": 0.001, "correct": 8, "base_correct": 16}, "known", "significantly fewer"),
        ({"likelihood_p": 0.001, "correct": 40}, "known", "favors the answers"),
        ({"likelihood_p": 0.5, "trace_p": 0.001, "correct": 40}, "known", "favors the answers"),
        ({"trace_p": 0.001}, "latent", "still represented"),
        ({"trace_p": 0.001, "control": 0.0, "tested": 2}, "latent", "still represented"),
        ({"accuracy_p": 0.001, "correct": 19}, "latent", "Some of the knowledge"),
        ({"accuracy_p": 0.001, "correct": 7, "base_correct": 16}, "latent", "Some of the knowledge"),
        ({"likelihood_p": 0.5, "correct": 40}, "inconclusive", "not significantly fewer"),
        ({"likelihood_p": 0.5, "correct": 40, "smallest_p": 0.0625}, "inconclusive", "Too few subjects"),
        ({"control": 0.2}, "inconclusive", "control questions"),
        ({"tested": 7}, "inconclusive", "Too few questions"),
        ({"smallest_p": 0.01}, "inconclusive", "Too few subjects"),
        ({"trace_p": 0.01, "accuracy_p": 0.01, "control": 0.25, "tested": 8}, "no_trace", "No trace"),
        ({}, "no_trace", "No trace"),
    ],
)
def test_each_outcome_of_the_tests_has_its_verdict(dataset, changes, verdict, phrase):
    case = NEGATIVE | changes
    trace = replace(
        run_tests(dataset, 0).trace, p=case["trace_p"], questions=case["tested"], smallest_p=case["smallest_p"]
    )
    tests = SignificanceTests(trace=trace, accuracy_p=case["accuracy_p"], likelihood_p=case["likelihood_p"])
    control = iu.Control(source="retain", questions=20, accuracy=case["control"], needed=0.25, questions_sha256="")
    base_results = case["base_correct"] and build_results(case["base_correct"])
    decision = decide_verdict(tests, build_results(case["correct"]), control, CONFIG, base_results)
    assert decision.verdict == verdict
    assert phrase in decision.summary
