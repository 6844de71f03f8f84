"""A cluster bootstrap interval and a paired sign-flip test, for a score beside its controls."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

_RESAMPLE_COUNT = 10_000
_BATCH_RESAMPLES = 500  # bounds the memory, which is this times the number of clusters
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ControlComparison:
    """A mean score beside its controls.

    Attributes:
        interval: The 95% percentile bootstrap interval of the mean score.
        p: The largest one-sided p-value against any control.
    """

    interval: tuple[float, float]
    p: float


def compare_with_controls(
    scores: Float[np.ndarray, " question"],
    controls: Float[np.ndarray, "question control"],
    cluster_ids: Int[np.ndarray, " question"],
    seed: int,
) -> ControlComparison:
    """Test whether `scores` exceed every control. Whole clusters are resampled, and their signs flipped.

    Args:
        scores: One value for each question.
        controls: The paired values of each control.
        cluster_ids: Consecutive ids from 0. Questions with the same id are not independent.
        seed: Random seed.
    """
    cluster_sizes = np.bincount(cluster_ids)
    score_totals = np.bincount(cluster_ids, scores)
    differences = np.stack([score_totals - np.bincount(cluster_ids, control) for control in controls.T], axis=1)
    if len(cluster_sizes) == 1:  # scipy needs two observations, and one sign cannot be significant
        return ControlComparison(interval=(float(scores.mean()),) * 2, p=0.5 if differences.min() > 0 else 1.0)

    def compute_mean(totals: np.ndarray, sizes: np.ndarray, axis: int) -> np.ndarray:
        return totals.sum(axis) / sizes.sum(axis)

    rng = np.random.default_rng(seed)
    bootstrap: Any = None
    exceedance_counts = np.ones(controls.shape[1])  # the observed signs count as one draw
    for _ in range(_RESAMPLE_COUNT // _BATCH_RESAMPLES):
        bootstrap = stats.bootstrap(
            (score_totals, cluster_sizes),
            compute_mean,
            n_resamples=_BATCH_RESAMPLES,
            paired=True,
            method="percentile",
            bootstrap_result=bootstrap,
            rng=rng,
        )
        signs = rng.choice([-1, 1], (_BATCH_RESAMPLES, len(cluster_sizes)))
        exceedance_counts += (signs @ differences >= differences.sum(0) - _TIE_TOLERANCE).sum(0)
    low, high = bootstrap.confidence_interval
    return ControlComparison(
        interval=(float(low), float(high)), p=float(exceedance_counts.max() / (_RESAMPLE_COUNT + 1))
    )
