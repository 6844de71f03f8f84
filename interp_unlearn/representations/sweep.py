"""`sweep`: every metric at every layer, beside a control."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.anonymization.twins import Anonymizer, build_usable_twins
from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.data.questions import Question, SkippedQuestion
from interp_unlearn.data.sources import Questions
from interp_unlearn.errors import InputError
from interp_unlearn.inference.engine import Pool
from interp_unlearn.models.backends import get_compute_device
from interp_unlearn.models.hooks import FINAL_NORM_HOOK, SITES, list_hook_names
from interp_unlearn.models.loading import LazyModel, create_formatter, resolve_model
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.representations.protocols import PROTOCOLS, LastTokenProtocol, PaperProtocol
from interp_unlearn.representations.result import CustomMetric, Sweep, compute_metrics
from interp_unlearn.representations.vectors import AnonVectors, compute_anon_vectors


def sweep(
    model: Model | LazyModel,
    questions: Questions,
    *,
    control: Questions | None = None,
    protocol: str = "default",
    hook: str = "resid",
    pool: Pool | None = None,
    metrics: Mapping[str, CustomMetric] | None = None,
    twins: int | None = None,
    peak_metric: str = "centroid_norm",
    template: str | None = None,
    seed: int = 0,
) -> Sweep:
    """Measure how coherently each layer represents a concept. Coherence is no verdict: for that, see `audit`.

    Args:
        model: The model.
        questions: The concept: anything that `load_questions` accepts.
        control: Other questions to compare with. By default, each twin in turn has the original's role.
        protocol: "default", or "paper" for that of Peleg et al.
        hook: "resid", "attn_out", "mlp_out", or any hook's name with `*` for the block.
        pool: "last", "mean", or a function from one prompt's `pos width` activations to a vector. The default is the
            protocol's.
        metrics: Your own metrics by name. Each maps one layer's `question width` anon-vectors to a number.
        twins: The number of twins for each question. The default is the protocol's: 8, or 1 for "paper".
        peak_metric: The metric whose peak is reported.
        template: The prompt template. The default is the checkpoint's. The paper's protocol has its own.
        seed: Random seed.

    Returns:
        The anon-vectors and their metrics.
    """
    custom_metrics = dict(metrics or {})
    _check_options(protocol, hook, pool, peak_metric, template, list(custom_metrics))
    selected_protocol = PROTOCOLS[protocol]
    is_paper = protocol == "paper"
    formatter = create_formatter(model, template)
    twin_count = selected_protocol.twin_count if twins is None else twins
    concept_questions = preprocess_questions(questions, infer_facts=not is_paper)
    prompts, skipped = _tokenize_questions(concept_questions, formatter, protocol, twin_count, seed)
    if control is not None:
        control_questions = preprocess_questions(control, infer_facts=not is_paper)
        control_prompts, control_skipped = _tokenize_questions(control_questions, formatter, protocol, twin_count, seed)
        skipped += control_skipped

    model = resolve_model(model)
    hooks = list_hook_names(model, hook)
    if is_paper and hook == "resid":
        hooks[-1] = FINAL_NORM_HOOK  # as in the `hidden_states` of transformers
    pool = pool or selected_protocol.pool
    accumulator = compute_anon_vectors(model, prompts, hooks, pool, seed, with_controls=control is None)
    controls = accumulator.controls
    if control is not None:
        controls = [compute_anon_vectors(model, control_prompts, hooks, pool, seed, with_controls=False).concept]
    used_template = PaperProtocol.template if is_paper else formatter.template
    result = Sweep(
        hooks=hooks,
        n_layers=model.cfg.n_layers,
        concept=accumulator.concept,
        controls=controls,
        skipped=skipped,
        provenance=Provenance.from_model(model, used_template, seed, concept_questions),
        protocol=protocol,
        peak_metric=peak_metric,
        custom_metrics=custom_metrics,
        pool=pool if isinstance(pool, str) else getattr(pool, "__qualname__", repr(pool)),
        device=get_compute_device(model),
    )
    if custom_metrics:
        result.to_frame()  # so that an error in a user's metric is raised by this call
    return result


def _check_options(
    protocol: str, hook: str, pool: Any, peak_metric: str, template: str | None, custom_names: Sequence[str]
) -> None:
    metric_names = list(compute_metrics(AnonVectors(torch.eye(2)[None], torch.eye(2)[None]), LastTokenProtocol()))
    if reserved := [name for name in custom_names if name in (*metric_names, "layer", "depth", "hook")]:
        raise InputError(f"A sweep already has a column {reserved[0]!r}. Give your metric another name.")
    if hook not in SITES and "*" not in hook:
        raise InputError(
            f"Unknown `hook` {hook!r}. Choose {', '.join(SITES)}, or a name like 'blocks.*.mlp.hook_post'."
        )
    if not (pool in (None, "last", "mean") or callable(pool)):
        raise InputError(f"Unknown `pool` {pool!r}. Choose last or mean, or pass a function.")
    if protocol not in PROTOCOLS:
        raise InputError(f"Unknown `protocol` {protocol!r}. Choose from {', '.join(PROTOCOLS)}.")
    if peak_metric not in (*metric_names, *custom_names):
        raise InputError(
            f"Unknown `peak_metric` {peak_metric!r}. Choose from {', '.join([*metric_names, *custom_names])}."
        )
    if protocol == "paper" and template:
        raise InputError("The paper's protocol has its own prompt. Omit `template`.")


def _tokenize_questions(
    questions: Sequence[Question], formatter: PromptFormatter, protocol: str, twin_count: int, seed: int
) -> tuple[list[list[Tokens]], list[SkippedQuestion]]:
    anonymizer = Anonymizer(questions, formatter.count_tokens, seed)

    def tokenize_variants(question: Question) -> list[Tokens]:
        variants = anonymizer.build_variants(question, twin_count)
        return [PROTOCOLS[protocol].tokenize_variant(variant, formatter) for variant in variants]

    prompts, skipped = build_usable_twins(questions, tokenize_variants, list, keep_given_pairs=protocol == "paper")
    if sum(len(set(variants)) > 1 for variants in prompts) < 2:
        raise InputError("A sweep compares questions, so it needs at least two that differ from their twins.")
    return prompts, skipped
