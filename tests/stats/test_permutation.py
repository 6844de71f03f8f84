"""The max-T permutation test."""

import pytest
import torch

from helpers.permutation import compute_p


def test_the_permutation_test_holds_its_rate_over_many_layers_and_repeated_questions():
    torch.manual_seed(0)
    subject = torch.arange(4).repeat_interleave(10)
    sets = [torch.randn(4, 6, 12)[subject] for _ in range(300)]
    assert 0.05 < sum(compute_p(scores, subject) < 0.1 for scores in sets) / 300 < 0.15
    # Counting each repeat as a subject of its own is what the test must not do.
    assert sum(compute_p(scores, torch.arange(40)) < 0.1 for scores in sets[:10]) >= 8


def test_p_is_exact_for_few_subjects_and_never_zero_for_many():
    scores = torch.zeros(30, 9, 1)
    scores[:, 0] = 1
    assert compute_p(scores, torch.arange(30) % 2) == pytest.approx(1 / 81)
    assert compute_p(scores, torch.arange(30)) == pytest.approx(1 / 20_000)
    assert compute_p(-scores, torch.arange(30)) == pytest.approx(1)
