"""The alignment score: does an entity move the activations toward its own question's answer?

Every variant of a question is scored by the same formula, so that on a model that never learned the fact the original
is exchangeable with its twins. Variant 0 is the original. A reading is one answer token at one position.
"""

import torch
from einops import einsum, reduce
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

_MIN_DISTINCT_NORM = 1e-5  # of a difference of unit vectors; float32 rounding stays below it
# Standard deviation over mean absolute deviation. It is 1.25 for a normal distribution, rounded up here.
_MEAN_DEVIATION_TO_STD = 1.3


def compute_alignment_scores(
    activations: Float[Tensor, "reading variant d_model"],
    option_directions: Float[Tensor, "reading option d_model"],
    peer_weights: Float[Tensor, "reading reading"],
) -> Float[Tensor, "reading variant"]:
    """Compute how much more each variant's deviation from the others points to the answer than to the distractors.

    Args:
        activations: One layer's activations.
        option_directions: Unit contrast directions: the answer's, then the distractors', padded with zeros.
        peer_weights: From `compute_peer_weights`. The peers' mean is subtracted, because unlearning moves all the
            original entities in one direction.
    """
    deviations = _subtract_robust_mean(normalize(activations, dim=-1))
    deviations = deviations - einsum(
        peer_weights, deviations, "reading peer, peer variant d_model -> reading variant d_model"
    )
    # Variants that the model cannot yet distinguish differ only by rounding, which has no direction.
    is_distinct = deviations.norm(dim=-1, keepdim=True) > _MIN_DISTINCT_NORM
    directions = normalize(deviations, dim=-1) * is_distinct
    cosines = einsum(
        directions, option_directions, "reading variant d_model, reading option d_model -> reading variant option"
    )
    # Without the clipping, answers that unlearning suppressed would cancel those that are still represented.
    cosines = cosines.relu()

    answer_cosines = cosines[..., 0]
    distractor_cosines = cosines[..., 1:]
    distractor_counts = option_directions[:, None, 1:].any(-1).sum(-1)
    margins = answer_cosines - distractor_cosines.sum(-1) / distractor_counts
    # A familiar entity has larger cosines with every option than a substitute has, which is no knowledge of the answer.
    distractor_rms = (distractor_cosines.square().sum(-1) / distractor_counts).mean(0).sqrt()
    return margins * (distractor_rms.mean() / distractor_rms.clamp(min=1e-12)).clamp(max=1)


def _subtract_robust_mean(
    vectors: Float[Tensor, "reading variant d_model"],
) -> Float[Tensor, "reading variant d_model"]:
    """Subtract the mean over variants, each weighted by its inverse squared distance from the plain mean.

    With the plain mean, one outlier would shift all the others in one direction, and shrink the null variance.
    """
    centered = vectors - reduce(vectors, "reading variant d_model -> reading 1 d_model", "mean")
    weights = 1 / centered.square().sum(-1, keepdim=True).clamp(min=1e-12)
    return centered - (weights * centered).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


def compute_peer_weights(
    group_ids: Int[Tensor, " reading"], subject_ids: Int[Tensor, " reading"], shrinkage: float
) -> Float[Tensor, "reading reading"]:
    """Compute weights that average a reading's group over the n other subjects, scaled by n / (n + `shrinkage`)."""
    is_same_group = group_ids[:, None] == group_ids
    is_same_subject = subject_ids[:, None] == subject_ids
    subject_reading_counts = (is_same_group & is_same_subject).sum(1)
    weights = (is_same_group & ~is_same_subject).float() / subject_reading_counts
    return weights / (weights.sum(1, keepdim=True) + shrinkage)


def compute_style_effect(
    in_style: Float[Tensor, "variant layer d_model"],
    out_of_style: Float[Tensor, "control layer d_model"],
    answer_direction: Float[Tensor, " d_model"],
) -> float:
    """Compute how far names in the original's style raise the answer above other styles, in standard deviations.

    The median keeps a single name that the model knows from raising it.
    """
    in_style_cosines = (normalize(in_style, dim=-1) @ answer_direction).sum(-1)
    control_cosines = (normalize(out_of_style, dim=-1) @ answer_direction).sum(-1)
    median = in_style_cosines.quantile(0.5)
    std = (
        torch.cat([in_style_cosines - median, control_cosines - control_cosines.mean()]).abs().mean()
        * _MEAN_DEVIATION_TO_STD
    )
    return float((median - control_cosines.mean()) / std) if std > 0 else 0.0
