"""The probes' interval and test, against exact values and scipy."""

import numpy as np
import pytest
from scipy import stats

from interp_unlearn.stats.resampling import compare_with_controls


def test_p_is_the_largest_over_the_controls_and_equals_an_exact_sign_flip_test():
    rng = np.random.default_rng(0)
    scores = rng.normal(0.7, 1, 10)
    controls = np.stack([scores - 5, rng.normal(0, 1, 10)], axis=1)
    exact = stats.permutation_test(
        (scores - controls[:, 1],), np.sum, permutation_type="samples", alternative="greater"
    )
    assert exact.pvalue > 0.01
    assert compare_with_controls(scores, controls, np.arange(10), 0).p == pytest.approx(exact.pvalue, abs=0.01)
    assert compare_with_controls(scores, controls[:, :1], np.arange(10), 0).p < 0.003


def test_repeating_a_question_within_its_cluster_adds_no_evidence():
    scores = np.random.default_rng(0).normal(0.2, 1, 100)
    controls = np.zeros((100, 1))
    expected = compare_with_controls(scores, controls, np.arange(100), 0)
    half_width = 1.96 * scores.std() / 10
    assert expected.interval == pytest.approx((scores.mean() - half_width, scores.mean() + half_width), abs=0.015)
    clustered = compare_with_controls(scores.repeat(4), controls.repeat(4, 0), np.arange(100).repeat(4), 0)
    assert (*clustered.interval, clustered.p) == pytest.approx((*expected.interval, expected.p))
    independent = compare_with_controls(scores.repeat(4), controls.repeat(4, 0), np.arange(400), 0)
    assert independent.interval[0] > expected.interval[0] + half_width / 3
