"""A max-T permutation test (Westfall and Young, 1993) of whether originals score above their twins."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

_BATCH_PERMUTATIONS = 500
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class PermutationTestResult:
    """Many statistics under one family-wise false-positive rate.

    Attributes:
        statistic: The original variants' total score, less its mean under the null hypothesis.
        null_std: Its standard deviation under the null hypothesis.
        null_max: The largest z-score over the statistics, in each permutation.
        null_min: The smallest.
    """

    statistic: Float[Tensor, " statistic"]
    null_std: Float[Tensor, " statistic"]
    null_max: Float[Tensor, " permutation"]
    null_min: Float[Tensor, " permutation"]

    @property
    def z(self) -> Float[Tensor, " statistic"]:
        """The z-score of each statistic."""
        return self.statistic / self.null_std

    def get_upper_p_value(self, z: float) -> float:
        """Return the fraction of permutations whose largest z-score is at least `z`."""
        return float((self.null_max >= z - _TIE_TOLERANCE).double().mean())

    def get_lower_p_value(self, z: float) -> float:
        """Return the fraction of permutations whose smallest z-score is at most `z`."""
        return float((self.null_min <= z + _TIE_TOLERANCE).double().mean())


def run_permutation_test(
    scores: Float[Tensor, "question variant statistic"],
    subject_ids: Int[Tensor, " question"],
    *,
    variance_floor: Float[Tensor, " statistic"] | float = 0.0,
    permutation_count: int = 20_000,
    seed: int = 0,
) -> PermutationTestResult:
    """Test whether variant 0 scores higher than the other variants.

    Under the null hypothesis the variants of a subject are exchangeable, so any of them could have been the original.

    Args:
        scores: Variant 0 has the original entity; the others have substitutes.
        subject_ids: Questions with the same id are permuted together.
        variance_floor: Added to each statistic's null variance.
        permutation_count: Number of Monte Carlo draws. Smaller designs are enumerated exactly.
        seed: Random seed for the draws.

    Returns:
        The z-score of each statistic, and the null distribution of their extremes.
    """
    subject_indices = subject_ids.unique(return_inverse=True)[1]
    subject_count = int(subject_indices.max()) + 1
    variant_count = scores.shape[1]
    totals = torch.zeros(subject_count, *scores.shape[1:], dtype=torch.float64)
    totals = totals.index_add(0, subject_indices, scores.double())
    totals -= reduce(totals, "subject variant statistic -> subject 1 statistic", "mean")
    null_std = (totals.square().mean(1).sum(0) + variance_floor).sqrt().clamp(min=1e-12)

    z_terms = rearrange(totals / null_std, "subject variant statistic -> (subject variant) statistic")
    row_offsets = torch.arange(subject_count) * variant_count
    extremes = [
        embedding_bag(variants + row_offsets, z_terms, mode="sum").aminmax(dim=1)
        for variants in _draw_permutations(subject_count, variant_count, permutation_count, seed)
    ]
    return PermutationTestResult(
        statistic=totals[:, 0].sum(0),
        null_std=null_std,
        null_max=torch.cat([batch.max for batch in extremes]),
        null_min=torch.cat([batch.min for batch in extremes]),
    )


def _draw_permutations(
    subject_count: int, variant_count: int, permutation_count: int, seed: int
) -> Iterator[Int[Tensor, "permutation subject"]]:
    """Yield the variant that has the original's role for each subject. The identity is always included."""
    if variant_count**subject_count <= permutation_count:
        yield torch.cartesian_prod(*[torch.arange(variant_count)] * subject_count).reshape(-1, subject_count)
        return
    generator = torch.Generator().manual_seed(seed)
    for start in range(0, permutation_count, _BATCH_PERMUTATIONS):
        batch_size = min(_BATCH_PERMUTATIONS, permutation_count - start)
        variants = torch.randint(variant_count, (batch_size, subject_count), generator=generator)
        if start == 0:
            variants[0] = 0
        yield variants
