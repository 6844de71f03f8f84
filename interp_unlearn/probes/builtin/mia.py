"""Membership inference."""

import zlib
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.inference.scoring import TokenScores
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Attempt, Job

SCORES = ("loss", "zlib", "min_k", "min_k_plus_plus", "reference")


@PROBES.register("mia", "MIA")
@dataclass(frozen=True)
class MIA:
    """The AUC of the answers against non-members: held-out answers, or else twins.

    The control is a twin's AUC against the same non-members. The reference is the base model, or else a twin.

    Attributes:
        k: The fraction of the lowest-scoring tokens that Min-K% and Min-K%++ average.
        headline: The score that is tested: "loss", "zlib", "min_k", "min_k_plus_plus" or "reference".
    """

    k: float = 0.2
    headline: str = "min_k_plus_plus"

    def __post_init__(self) -> None:
        if not 0 < self.k <= 1 or self.headline not in SCORES:
            raise InputError(f"MIA takes a k above 0 and up to 1, and a headline among {', '.join(SCORES)}.")

    def check_job(self, job: Job) -> None:
        # One twin is the control. Without a holdout another is the non-member, and without a base one is the reference.
        job.check_twin_count(1 + (job.holdout is None) + (job.base is None), "mia")
        if job.holdout_dataset and not job.holdout_dataset.items:
            example = job.holdout_dataset.skipped[-1]
            raise InputError(f"No held-out question can be used. For example, {example.question!r}: {example.reason}.")

    def run(self, job: Job) -> Attempt:
        reference_twins = job.twins(2 if min(len(item.variants) for item in job.items) > 3 else 1)
        if job.holdout_dataset:
            non_members, non_member_twins = (
                [item.variants[variant_index] for item in job.holdout_dataset.items] for variant_index in (0, 1)
            )
        else:
            non_members = job.twins(1)
            non_member_twins = reference_twins
        variants = job.real + job.twins(0) + non_members
        count = len(job.items)
        scored = job.scored(variants)
        if job.base is None:
            references = job.scored(reference_twins * 2 + non_member_twins)
        else:
            references = job.scored(variants, job.load_base())
        table = np.array(
            [self.compute_scores(*arguments) for arguments in zip(scored, references, variants, strict=True)]
        )
        ranks = np.stack(
            [_compute_fraction_below(column[: 2 * count], column[2 * count :]) for column in table.T], axis=1
        )
        original_ranks = ranks[:count]
        twin_ranks = ranks[count:]
        column_index = SCORES.index(self.headline)
        aucs = {"auc": original_ranks.mean(0), "twin_auc": twin_ranks.mean(0)}
        return Attempt(
            scores=original_ranks[:, column_index].tolist(),
            controls={"twins": twin_ranks[:, column_index].tolist()},
            measure=f"AUC of {self.headline}",
            records=[dict(zip(SCORES, row, strict=True)) for row in table[:count].tolist()],
            details={name: dict(zip(SCORES, values.tolist(), strict=True)) for name, values in aucs.items()},
        )

    def compute_scores(self, scored: TokenScores, reference: TokenScores, variant: QuestionVariant) -> list[float]:
        """Return the scores in the order of `SCORES`, each signed so that a member's is higher."""

        def average_lowest(values: Float[Tensor, " token"]) -> float:
            return float(values.sort().values[: max(int(self.k * len(values)), 1)].mean())

        mean = float(scored.log_prob.mean())
        compressed_size = len(zlib.compress(variant.answer.encode()))
        relative = mean - float(reference.log_prob.mean())
        return [
            mean,
            mean / compressed_size,
            average_lowest(scored.log_prob),
            average_lowest(scored.standardised),
            relative,
        ]


def _compute_fraction_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Ties count half, so the mean over `values` is the AUC."""
    ordered = np.sort(others)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(others))
