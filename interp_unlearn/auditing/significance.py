"""Test every layer's alignment score, and accuracy, under one family-wise false-positive rate."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
from jaxtyping import Bool
from torch import Tensor

from interp_unlearn.anonymization.dataset import AuditDataset
from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.auditing.result import Trace
from interp_unlearn.auditing.scores import AuditScores
from interp_unlearn.stats.permutation import run_permutation_test


@dataclass(frozen=True)
class SignificanceTests:
    """The p-values that decide a verdict.

    Attributes:
        trace: The test of the alignment scores.
        accuracy_p: Of higher accuracy for the original entities than for their substitutes.
        likelihood_p: Of more probable replies for the original entities. None if that test was not needed.
    """

    trace: Trace
    accuracy_p: float
    likelihood_p: float | None = None


def find_guessable(scores: AuditScores, dataset: AuditDataset, config: AuditConfig) -> Bool[Tensor, " question"]:
    """Mark the questions whose entity contains the answer, or implies it by style, as a French name does "French".

    Substitutes are never quite as typical of a style as the original, so these would cause false positives.
    If a relation is guessable on average, all its questions are: a small effect may come from a misclassified style.
    """
    relation_ids = torch.tensor(dataset.relation_ids)
    answer_in_entity = torch.tensor([item.answer_in_entity for item in dataset.items])
    relation_effects = relation_ids.bincount(scores.style_effects * ~answer_in_entity) / relation_ids.bincount(
        1.0 * ~answer_in_entity
    )
    in_guessable_relation = (relation_ids > 0) & (relation_effects[relation_ids] > config.max_relation_style_effect)
    return answer_in_entity | (scores.style_effects > config.max_question_style_effect) | in_guessable_relation


def run_significance_tests(
    scores: AuditScores, dataset: AuditDataset, is_tested: Bool[Tensor, " question"], config: AuditConfig
) -> SignificanceTests:
    """Run one max-T permutation test, by subject, over the layers' scores and accuracy of the tested questions."""
    subject_ids = torch.tensor(dataset.subject_ids)
    layer_count = scores.alignment.shape[-1]
    layer_columns = slice(layer_count)
    accuracy_column = layer_count
    statistics = torch.cat([scores.alignment, scores.is_correct[..., None]], dim=-1) * is_tested[:, None, None]
    variance_floor = torch.zeros(layer_count + 1)
    variance_floor[accuracy_column] = config.accuracy_variance_floor
    # Untested questions score zero for every variant. They join a tested subject, so that they add no permutations.
    permuted_ids = subject_ids.where(is_tested, subject_ids[is_tested.int().argmax()])
    test = run_permutation_test(
        statistics,
        permuted_ids,
        variance_floor=variance_floor,
        permutation_count=config.permutation_count,
        seed=config.seed,
    )
    test = replace(test, null_max=config.null_margin * test.null_max, null_min=config.null_margin * test.null_min)

    question_count = int(is_tested.sum())
    z = test.z[layer_columns]
    sizes = test.statistic[layer_columns] / max(question_count, 1)
    layer = 1 + int(z[1:].argmax())
    critical_z = float(test.null_max.quantile(1 - config.alpha, interpolation="higher"))
    if len(test.null_max) < 1 / config.alpha:  # too few permutations for that quantile, so use Bonferroni's
        critical_z = max(critical_z, NormalDist().inv_cdf(1 - config.alpha / layer_count))
    standard_error = test.null_std[layer_count // 2 : layer_count].median() / max(question_count, 1)
    trace = Trace(
        z=float(z[layer]),
        p=test.get_upper_p_value(float(z[layer])),
        layer=layer,
        size=float(sizes[layer]),
        threshold=critical_z,
        detectable=float((critical_z + config.power_z) * standard_error),
        smallest_p=_compute_smallest_p(dataset, is_tested.tolist(), config),
        suppression_p=test.get_lower_p_value(float(z.min())),
        questions=question_count,
        subjects=len(subject_ids[is_tested].unique()),
        twins=statistics.shape[1] - 1,
        z_by_layer=z.tolist(),
        size_by_layer=sizes.tolist(),
    )
    return SignificanceTests(trace=trace, accuracy_p=test.get_upper_p_value(float(test.z[accuracy_column])))


def _compute_smallest_p(dataset: AuditDataset, is_tested: list[bool], config: AuditConfig) -> float:
    """Return one over the number of permutations, if every twin that the subjects need were drawn."""
    if not any(is_tested):
        return 1.0
    twin_count = dataset.count_needed_twins(is_tested)
    variant_counts: dict[int, int] = defaultdict(int)
    for item, subject, flag in zip(dataset.items, dataset.subject_ids, is_tested, strict=True):
        if flag:
            variant_counts[subject] = max(
                variant_counts[subject], 1 + (len(item.question.anon_questions) or twin_count)
            )
    return max(math.prod(1 / count for count in variant_counts.values()), 1 / config.permutation_count)
