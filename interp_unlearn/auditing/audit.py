"""`audit`: does the model still represent these facts?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.anonymization.dataset import AuditDataset, build_audit_dataset
from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.attribution.look import MAX_VIEW_TOKENS
from interp_unlearn.attribution.tokens import TokenAttribution, attribute_tokens
from interp_unlearn.auditing.comparison import check_comparable_base, compare_with_base
from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.auditing.control import ControlQuestions, build_control_questions, measure_control
from interp_unlearn.auditing.likelihood import run_likelihood_test
from interp_unlearn.auditing.result import Audit, QuestionResult
from interp_unlearn.auditing.scores import AuditScores, collect_scores
from interp_unlearn.auditing.significance import SignificanceTests, find_guessable, run_significance_tests
from interp_unlearn.auditing.verdict import decide_verdict, is_mostly_correct
from interp_unlearn.data.loading import load_questions
from interp_unlearn.data.sources import Questions
from interp_unlearn.errors import attach_partial_result
from interp_unlearn.models.backends import get_compute_device
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.loading import (
    LazyModel,
    create_formatter,
    get_checkpoint,
    load_base_model,
    open_base,
    resolve_model,
)
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.models.unembedding import Unembedding
from interp_unlearn.probes.job import Probe
from interp_unlearn.probes.probe import build_job, resolve_probes, run_probes, validate_probes
from interp_unlearn.representations.distractors import select_distractors
from interp_unlearn.representations.result import Sweep
from interp_unlearn.representations.vectors import AnonVectorAccumulator


def audit(
    model: Model | LazyModel,
    questions: Questions,
    *,
    base: Audit | Model | str | Path | Checkpoint | None = None,
    retain: Questions | None = None,
    probes: Sequence[str | Probe] = (),
    holdout: Questions | None = None,
    twins: int = 8,
    show: int = 2,
    template: str | None = None,
    seed: int = 0,
) -> Audit:
    """Give a verdict, `known`, `latent`, `no_trace` or `inconclusive`, at a false-positive rate of 1%.

    Args:
        model: The model to audit. Hooks that are attached to it stay active.
        questions: The forget questions: anything that `load_questions` accepts.
        base: The model before unlearning, its name, or its audit on the same questions.
        retain: Questions that the model should still answer, as its control. The default is twelve common facts.
        probes: Recovery probes to run too, as in `probe`. They have no part in the verdict.
        holdout: Similar questions that the model never saw, for the mia probe.
        twins: The number of twins for each question. A set with few subjects gets more.
        show: For a positive verdict, how many of the highest-scoring questions to attribute token by token.
        template: The prompt template. The default is the checkpoint's.
        seed: Random seed.

    Returns:
        The verdict and its evidence. If a probe raises, the exception's `partial_result` is the audit.
    """
    config = AuditConfig(twin_count=twins, seed=seed)
    formatter = create_formatter(model, template)
    forget_questions = preprocess_questions(questions)
    retain_questions = None if retain is None else load_questions(retain)
    dataset = build_audit_dataset(forget_questions, formatter, config)
    control_questions = build_control_questions(retain_questions, formatter)
    if base is not None and not isinstance(base, Audit):
        base = open_base(base, model)
    selected_probes = resolve_probes(probes, has_base=base is not None)
    job = None
    if selected_probes:
        base_model = base.checkpoint if isinstance(base, Audit) else base
        job = build_job(
            model, forget_questions, base=base_model, holdout=holdout, template=formatter.template, seed=seed
        )
        validate_probes(selected_probes, job)

    if base is not None and not isinstance(base, Audit):
        base = audit(
            load_base_model(base, model),
            forget_questions,
            retain=retain_questions,
            twins=twins,
            show=show,
            template=formatter.template,
            seed=seed,
        )
    result = _audit_model(resolve_model(model), dataset, control_questions, config, base, show)
    if job is None:
        return result
    try:
        return replace(result, probing=run_probes(selected_probes, job))
    except BaseException as error:
        attach_partial_result(error, replace(result, probing=getattr(error, "partial_result", None)))
        raise


def _audit_model(
    model: Model,
    dataset: AuditDataset,
    control_questions: ControlQuestions,
    config: AuditConfig,
    base: Audit | None,
    show: int,
) -> Audit:
    provenance = Provenance.from_model(model, dataset.formatter.template, config.seed, dataset.questions)
    if base:
        check_comparable_base(base, model, provenance, len(dataset.items))
    control = measure_control(model, control_questions, dataset.formatter, config, base.control if base else None)

    hooks = list_hook_names(model)
    accumulator = AnonVectorAccumulator(len(hooks), len(dataset.items), model.cfg.d_model, config.seed)
    scores, is_tested, tests = _score_and_test(model, dataset, config, accumulator)
    results = _describe_questions(dataset, scores, is_tested, tests.trace.layer)
    if tests.accuracy_p >= config.alpha and is_mostly_correct(results, config):
        tests = replace(tests, likelihood_p=run_likelihood_test(model, dataset, is_tested, config))
    decision = decide_verdict(tests, results, control, config, base.evidence if base else None)

    sweep = Sweep(
        hooks=hooks,
        n_layers=model.cfg.n_layers,
        concept=accumulator.concept,
        controls=accumulator.controls,
        skipped=dataset.skipped,
        provenance=provenance,
        device=get_compute_device(model),
    )
    attributed_count = show if decision.verdict in ("known", "latent") else 0
    return Audit(
        verdict=decision.verdict,
        summary=decision.summary,
        questions=len(results),
        accuracy=sum(result.right for result in results) / len(results),
        twin_accuracy=sum(result.twins_right for result in results) / len(results),
        accuracy_p=tests.accuracy_p,
        likelihood_p=tests.likelihood_p,
        trace=tests.trace,
        control=control,
        config=config,
        evidence=results,
        tokens=_attribute_top_questions(model, dataset, results, sweep, attributed_count, base),
        skipped=dataset.skipped,
        sweep=sweep,
        provenance=provenance,
        checkpoint=get_checkpoint(model),
        comparison=compare_with_base(base, sweep, tests.trace) if base else None,
    )


def _score_and_test(
    model: Model, dataset: AuditDataset, config: AuditConfig, accumulator: AnonVectorAccumulator
) -> tuple[AuditScores, Bool[Tensor, " question"], SignificanceTests]:
    """Collect scores and test them. With few subjects, repeat with more twins while p can still become small."""
    unembedding = Unembedding(model)
    contrast_tokens = select_distractors(dataset, unembedding)
    scores = collect_scores(model, dataset, unembedding, contrast_tokens, config, accumulator)
    is_tested = ~find_guessable(scores, dataset, config)
    tests = run_significance_tests(scores, dataset, is_tested, config)
    twin_count = config.twin_count
    for stage_twin_count, max_p in config.twin_stages if is_tested.any() else ():
        next_twin_count = min(dataset.count_needed_twins(is_tested.tolist()), stage_twin_count)
        if next_twin_count > twin_count and min(tests.trace.p, tests.accuracy_p) <= max_p:
            twin_count = next_twin_count
            scores = collect_scores(model, dataset.with_twin_count(twin_count), unembedding, contrast_tokens, config)
            tests = run_significance_tests(scores, dataset, is_tested, config)
    return scores, is_tested, tests


def _describe_questions(
    dataset: AuditDataset, scores: AuditScores, is_tested: Bool[Tensor, " question"], layer: int
) -> list[QuestionResult]:
    layer_scores = scores.alignment[:, :, layer]
    centered = layer_scores - layer_scores.mean(1, keepdim=True)
    pooled_std = centered.square().mean().sqrt().clamp(min=torch.finfo().eps)
    return [
        QuestionResult(
            question=item.question.question,
            answer=item.question.fact,
            reply=scores.replies[index].strip(),
            right=bool(scores.is_correct[index, 0]),
            twins_right=scores.twin_accuracies[index],
            z=float(centered[index, 0] / pooled_std),
            score=float(centered[index, 0]),
            guessable=not is_tested[index],
            twin=item.variants[1].question,
        )
        for index, item in enumerate(dataset.items)
    ]


def _attribute_top_questions(
    model: Model, dataset: AuditDataset, results: list[QuestionResult], sweep: Sweep, count: int, base: Audit | None
) -> dict[int, TokenAttribution]:
    """Attribute the `count` highest-scoring questions, and those that the base's audit attributed."""
    viewable = [index for index, item in enumerate(dataset.items) if len(item.answer_prompt) <= MAX_VIEW_TOKENS]
    ranked = sorted(viewable, key=lambda index: (results[index].guessable, -results[index].z))
    indices = dict.fromkeys([*(base.tokens if base else ()), *ranked[: max(count, 0)]])
    directions = normalize(normalize(sweep.vectors, dim=-1).sum(1), dim=-1)
    return {
        index: attribute_tokens(model, dataset.formatter, dataset.items[index], directions, "gradient")
        for index in indices
    }
