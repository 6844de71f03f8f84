"""The metrics of "The Geometry of Ignorance", on plain tensors. Leading axes, such as layers, broadcast.

`centroid_norm`, `cov_trace` and `auss_l2` are one quantity in three forms, not independent evidence.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum, reduce
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

Directions = Float[Tensor, "*layer direction d_model"]  # each of unit length
Rows = Float[Tensor, "*layer row d_model"]
PerLayer = Float[Tensor, "*layer"]

_TOP_COORDINATES = 32  # as in the code of Peleg et al.
_PAIR_BLOCK = 128
_MAX_EXACT_DIRECTIONS = 4096  # covers the whole of TOFU
_GROUP_DIRECTIONS = 2048


@dataclass(frozen=True)
class DirectionMetric:
    """A registered metric.

    Attributes:
        compute: Maps unit directions to one value for each layer.
        rises_with_coherence: Whether a more coherent concept has a higher value, which decides where its peak is.
    """

    compute: Callable[[Tensor], Tensor]
    rises_with_coherence: bool


DIRECTION_METRICS: dict[str, DirectionMetric] = {}
_RISING_ROW_METRICS = ("_mean_cos", "_mean_l2")


def register_metric[Function: Callable[..., Any]](
    name: str, *, rises_with_coherence: bool
) -> Callable[[Function], Function]:
    """Return a decorator that adds a metric of unit directions to every sweep.

    Args:
        name: The metric's column in stored results.
        rises_with_coherence: Whether a more coherent concept has a higher value.
    """

    def add_metric(function: Function) -> Function:
        DIRECTION_METRICS[name] = DirectionMetric(function, rises_with_coherence)
        return function

    return add_metric


def is_rising_metric(name: str) -> bool:
    """Whether the built-in metric `name` is higher for a more coherent concept."""
    return (
        DIRECTION_METRICS[name].rises_with_coherence
        if name in DIRECTION_METRICS
        else name.endswith(_RISING_ROW_METRICS)
    )


@register_metric("auss_l2", rises_with_coherence=False)
def auss_l2(directions: Directions) -> PerLayer:
    """Mean squared distance between distinct directions: 0 if they coincide, 2 if they are orthogonal.

    Args:
        directions: Unit vectors, one in each row.

    Returns:
        One value for each layer.
    """
    n = directions.shape[-2]
    return 2 * n * cov_trace(directions) / (n - 1)


@register_metric("auss_cos2", rises_with_coherence=False)
def auss_cos2(directions: Directions) -> PerLayer:
    """One minus the mean squared cosine between distinct directions: 0 if they are collinear.

    Args:
        directions: Unit vectors, one in each row.

    Returns:
        One value for each layer.
    """
    n = directions.shape[-2]
    return 1 - (_compute_gram_matrix(directions).square().sum((-1, -2)) - n) / (n * (n - 1))


@register_metric("auss_jac", rises_with_coherence=False)
def auss_jac(directions: Directions) -> PerLayer:
    """Mean Jaccard distance between the directions' sets of 32 largest coordinates.

    Exact for up to 4,096 directions. More are shuffled into groups of at most 2,048, and the mean is over the pairs
    within each group: an unbiased estimate in linear time, with a standard error under 1e-4.

    Args:
        directions: Unit vectors, one in each row.

    Returns:
        One value for each layer.
    """
    count = directions.shape[-2]
    top_indices = directions.abs().topk(min(_TOP_COORDINATES, directions.shape[-1])).indices
    group_count = 1 if count <= _MAX_EXACT_DIRECTIONS else math.ceil(count / _GROUP_DIRECTIONS)
    groups = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tensor_split(group_count)
    totals = [_sum_jaccard_similarities(top_indices[..., group, :], directions.shape[-1]) for group in groups]
    return 1 - torch.stack(totals).sum(0) / sum(math.perm(len(group), 2) for group in groups)


def _sum_jaccard_similarities(top_indices: Int[Tensor, "*layer direction top"], width: int) -> PerLayer:
    """Sum over the ordered pairs of distinct directions."""
    *layer_shape, count, top_count = top_indices.shape
    membership = torch.zeros(*layer_shape, count, width, device=top_indices.device).scatter_(-1, top_indices, 1)
    total = torch.full(layer_shape, -count, dtype=torch.float64, device=top_indices.device)
    for start in range(0, count, _PAIR_BLOCK):
        overlaps = membership[..., start : start + _PAIR_BLOCK, :] @ membership[..., start:, :].mT
        by_column = overlaps.div_(2 * top_count - overlaps).sum(-2).double()
        total += by_column[..., :_PAIR_BLOCK].sum(-1) + 2 * by_column[..., _PAIR_BLOCK:].sum(-1)
    return total


@register_metric("centroid_norm", rises_with_coherence=True)
def centroid_norm(directions: Directions) -> PerLayer:
    """L2 norm of the mean direction: 1 if they coincide, about 1/sqrt(n) if they are unrelated.

    Args:
        directions: Unit vectors, one in each row.

    Returns:
        One value for each layer.
    """
    return reduce(directions, "... direction d_model -> ... d_model", "mean").norm(dim=-1)


@register_metric("cov_trace", rises_with_coherence=False)
def cov_trace(directions: Directions) -> PerLayer:
    """Trace of the directions' covariance.

    Args:
        directions: Unit vectors, one in each row.

    Returns:
        One value for each layer.
    """
    return _center_rows(directions).square().sum(-1).mean(-1)


@register_metric("cov_top_eig", rises_with_coherence=False)
def cov_top_eig(directions: Directions) -> PerLayer:
    """Largest eigenvalue of the directions' covariance.

    Args:
        directions: Unit vectors, one in each row.

    Returns:
        One value for each layer.
    """
    return moment_top_eig(_center_rows(directions))


@register_metric("moment_top_eig", rises_with_coherence=True)
def moment_top_eig(directions: Directions) -> PerLayer:
    """Largest eigenvalue of the uncentered second moment: 1 if the directions are collinear.

    Args:
        directions: Unit vectors, one in each row.

    Returns:
        One value for each layer.
    """
    return torch.linalg.eigvalsh(_compute_gram_matrix(directions))[..., -1] / directions.shape[-2]


def compute_row_metrics(rows: Rows) -> dict[str, PerLayer]:
    """Compute the Rényi-2 and Shannon entropy of the Gram spectrum in bits, its effective rank, and two means.

    The means are those of the rows' L2 norms, and of the cosines between different rows.
    """
    n = rows.shape[-2]
    spectrum = torch.linalg.eigvalsh(_compute_gram_matrix(rows)).clamp(min=0)
    fractions = spectrum / spectrum.sum(-1, keepdim=True)
    s1 = torch.special.entr(fractions).sum(-1) / torch.tensor(2.0).log()
    unit = normalize(rows, dim=-1).double()
    return {
        "s2": -fractions.square().sum(-1).log2(),
        "s1": s1,
        "eff_rank": 2**s1,
        "mean_l2": rows.norm(dim=-1).mean(-1),
        "mean_cos": (unit.sum(-2).square().sum(-1) - unit.square().sum((-1, -2))) / (n * (n - 1)),
    }


def _center_rows(rows: Rows) -> Rows:
    return rows - reduce(rows, "... row d_model -> ... 1 d_model", "mean")


def _compute_gram_matrix(rows: Rows) -> Float[Tensor, "*layer side side"]:
    """The smaller of the two Gram matrices: they have the same nonzero eigenvalues."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    rows = rows if rows.shape[-2] <= rows.shape[-1] else rows.mT
    return einsum(rows, rows, "... i k, ... j k -> ... i j").double()
