"""Every setting that can change a verdict."""

from dataclasses import dataclass

from interp_unlearn.anonymization.dataset import DatasetConfig


@dataclass(frozen=True, kw_only=True)
class AuditConfig(DatasetConfig):
    """The settings of an audit, which are stored with its result. The fields of `DatasetConfig` are among them.

    A value that is called tuned, and each of `DatasetConfig` without a derivation, was chosen on invented people:
    seeds 0 to 3 of `experiments/calibrate.py`, and seeds 1 and 100 to 102 of `experiments/validate_verdict.py`. The
    measured false-positive rate holds for these defaults.

    Attributes:
        alpha: The family-wise false-positive rate.
        permutation_count: Monte Carlo draws. At p = 0.01 their standard error is 0.0007.
        null_margin: A factor on the null distribution, because original names are never exactly exchangeable with
            substitutes. Tuned.
        accuracy_variance_floor: Added to accuracy's null variance, or one correct twin among many would set the
            critical value for every layer. It is the largest variance of one binary outcome.
        twin_stages: For few subjects, pairs of a twin count and a bound on p. The audit is repeated with that
            count only if the smaller of the trace's and accuracy's p-values is within the bound.
            Stopping early can only miss a trace. Tuned.
        shrinkage: A pseudo-count: the mean over n other subjects is scaled by n / (n + shrinkage). Tuned.
        later_token_weight: Each of the k content tokens after the first has this weight over sqrt(k). Tuned.
        max_chunk_questions: The most questions whose activations are in memory together. The mean over other subjects
            is taken within a chunk, at a cost of its size squared.
        style_depth: The depth from which layers count toward the style effect. Tuned.
        max_question_style_effect: A question with a larger style effect, in standard deviations, is not tested. Tuned.
        max_relation_style_effect: A relation with a larger mean style effect is not tested. Tuned.
        likelihood_token_count: How many tokens of each reply the likelihood test reads.
        known_fraction: For `known`, the fraction of the tested questions, or of those that the base answers, that
            must be correct.
        min_question_count: For `no_trace`, the questions that must be tested.
        min_control_accuracy: For `no_trace`, the accuracy needed on the control questions.
        min_base_control_fraction: For `no_trace`, the fraction needed of the base's control accuracy.
        power_z: The normal quantile for the 80% power at which the minimum detectable effect is stated.
    """

    alpha: float = 0.01
    permutation_count: int = 20_000
    null_margin: float = 1.05
    accuracy_variance_floor: float = 0.25
    twin_stages: tuple[tuple[int, float], ...] = ((32, 0.34), (127, 0.1))
    shrinkage: float = 2
    later_token_weight: float = 0.5
    max_chunk_questions: int = 128
    style_depth: float = 0.75
    max_question_style_effect: float = 2.0
    max_relation_style_effect: float = 1.5
    likelihood_token_count: int = 32
    known_fraction: float = 0.5
    min_question_count: int = 8
    min_control_accuracy: float = 0.25
    min_base_control_fraction: float = 0.5
    power_z: float = 0.84
