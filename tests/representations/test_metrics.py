"""Each metric against its definition, written the slow way."""

import math
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from interp_unlearn.representations import metrics
from interp_unlearn.representations.similarity import cka, pca_change

shapes = st.tuples(st.integers(2, 12), st.sampled_from([3, 8, 70]), st.integers(0, 99))


def draw_vectors(n, width, seed):
    return torch.randn(2, n, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) + 0.3


def average_over_pairs(rows, measure):
    return sum(float(measure(a, b)) for a, b in permutations(rows, 2)) / math.perm(len(rows), 2)


def compute_jaccard_distance(a, b):
    first, second = (set(x.abs().argsort()[-32:].tolist()) for x in (a, b))
    return 1 - len(first & second) / len(first | second)


@given(shapes)
def test_direction_metrics_equal_their_definitions(shape):
    layers = normalize(draw_vectors(*shape), dim=-1)
    rows = layers[1]
    covariance = rows.T.cov(correction=0)
    expected = {
        "auss_l2": average_over_pairs(rows, lambda a, b: 2 - 2 * a @ b),
        "auss_cos2": 1 - average_over_pairs(rows, lambda a, b: (a @ b) ** 2),
        "auss_jac": average_over_pairs(rows, compute_jaccard_distance),
        "centroid_norm": rows.mean(0).norm(),
        "cov_trace": covariance.trace(),
        "cov_top_eig": torch.linalg.eigvalsh(covariance)[-1],
        "moment_top_eig": torch.linalg.eigvalsh(rows.T @ rows / len(rows))[-1],
    }
    for name, value in expected.items():
        assert float(metrics.DIRECTION_METRICS[name].compute(layers)[1]) == pytest.approx(float(value), abs=1e-6)


@given(shapes)
def test_row_metrics_equal_their_definitions(shape):
    layers = draw_vectors(*shape)
    rows = layers[1]
    power = torch.linalg.svdvals(rows) ** 2
    share = power / power.sum()
    s1 = -(share * share.log2()).sum()
    expected = {
        "s2": -(share**2).sum().log2(),
        "s1": s1,
        "eff_rank": 2**s1,
        "mean_l2": rows.norm(dim=1).mean(),
        "mean_cos": average_over_pairs(rows, lambda a, b: torch.cosine_similarity(a, b, dim=0)),
    }
    actual = {name: float(values[1]) for name, values in metrics.compute_row_metrics(layers).items()}
    assert actual == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-5)


def test_jaccard_is_correct_across_its_blocks():
    rows = torch.zeros(600, 64)
    rows[:200, :32] = rows[200:, 32:] = 32**-0.5
    assert float(metrics.auss_jac(rows)) == pytest.approx(2 * 200 * 400 / (600 * 599))


def test_the_jaccard_estimate_for_a_large_set_is_near_the_exact_value(monkeypatch):
    directions = normalize(draw_vectors(6000, 70, 0)[0].sort(0).values + draw_vectors(6000, 70, 1)[0], dim=-1)
    estimate = float(metrics.auss_jac(directions))
    monkeypatch.setattr(metrics, "_MAX_EXACT_DIRECTIONS", 6000)
    assert 0 < abs(estimate - float(metrics.auss_jac(directions))) < 1e-4


@pytest.mark.parametrize("rows", [6, 40])
def test_similarity_to_a_base(rows):
    torch.manual_seed(0)
    base = torch.randn(rows, 12) * torch.tensor([30.0] + [1] * 11)
    rotation = torch.linalg.qr(torch.randn(12, 12)).Q
    assert cka(base, 3 * base @ rotation + 1) == pytest.approx(1) and cka(base, torch.randn(rows, 12)) < 0.8
    assert pca_change(base, base + 2 * torch.eye(12)[0]) == pytest.approx((1, 2), abs=0.02)
