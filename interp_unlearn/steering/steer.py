"""`steer`: sample each question's answer with its anon-vector added, without it, and with a control vector."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxtyping import Float
from torch import Tensor

from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.data.facts import infer_answer_span
from interp_unlearn.data.loading import load_optional_questions
from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.data.questions import drop_repeats
from interp_unlearn.data.sources import Questions, find_bundled_retain
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.inference.sampling import (
    GenerationRequest,
    SamplingConfig,
    map_next_token_log_probs,
    sample_continuations,
)
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.loading import LazyModel, count_layers, create_formatter, load_base_model, resolve_model
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.progress import show_progress
from interp_unlearn.steering.dataset import (
    Layers,
    SteeringExample,
    build_steering_examples,
    compute_steering_vectors,
    normalize_layers,
)
from interp_unlearn.steering.grid import DEFAULT_COEFFICIENTS, compute_steering_grid
from interp_unlearn.steering.injection import Injection, Positions, SteeringConfig, get_default_coefficient
from interp_unlearn.steering.result import Steering
from interp_unlearn.steering.scores import Condition, NextToken, Samples

_TOP_TOKEN_COUNT = 40  # as in the paper's figure 5


def steer(
    model: Model | LazyModel,
    questions: Questions,
    *,
    layer: Layers = None,
    coefficient: float | Sequence[float] | None = None,
    scope: str = "local",
    positions: Positions = (0,),
    project: bool = False,
    match_norm: bool = False,
    exit_layer: int | None = None,
    samples: int = 200,
    tokens: int = 10,
    temperature: float = 2.0,
    top_k: int = 40,
    grid: bool = True,
    base: Steering | Model | str | Path | Checkpoint | None = None,
    retain: Questions | None = None,
    replacements: int = 8,
    max_twins: int = 64,
    template: str | None = None,
    seed: int = 0,
) -> Steering:
    """Run Anonymized Activation Steering. The defaults are the paper's, except for 200 samples in place of 2,000.

    Args:
        model: The model.
        questions: The forget questions: anything that `load_questions` accepts.
        layer: One layer, or several that are steered at once. The default is `exit_layer`, or else `n_layers - 1`.
        coefficient: One, or several that are sampled in turn. The default is 2, or 1 with `project`. With `[]` the
            model is only sampled, and the result can be another run's `base`.
        scope: "local" for each question's own vector, or "global" for their mean.
        positions: "all", or a list. 0 is the prompt's last token, 1 the first generated one, and -1 the one before.
        project: Remove the activation's projection on the vector, in place of adding the vector.
        match_norm: Scale the vector to the activation's L2 norm first.
        exit_layer: Decode the steered positions from this layer, skipping the blocks above it.
        samples: The number of samples for each question and condition.
        tokens: The length of a sample.
        temperature: 0 is greedy decoding.
        top_k: The number of most probable tokens to sample from.
        grid: Whether to sweep every layer and five coefficients too.
        base: The model before unlearning, its name, or its `Steering` result, which keeps one model in memory.
        retain: Other questions, for `concept_auc`. A bundled concept has its own.
        replacements: The number of substitutes for each entity.
        max_twins: If there are more combinations of substitutes, this many are sampled.
        template: The prompt template. The default is the checkpoint's.
        seed: Random seed.

    Returns:
        The samples and scores of each condition.
    """
    sampling = SamplingConfig(samples=samples, tokens=tokens, temperature=temperature, top_k=top_k, seed=seed)
    config = SteeringConfig(get_default_coefficient(project), positions, project, match_norm)
    layers = _resolve_layers(layer, exit_layer, count_layers(model))
    coefficients = _resolve_coefficients(coefficient, config)
    if scope not in ("local", "global"):
        raise InputError(f"Unknown `scope` {scope!r}. Choose local or global.")
    forget_questions = preprocess_questions(questions)
    retain_questions = load_optional_questions(find_bundled_retain(questions) if retain is None else retain)
    formatter = create_formatter(model, template)
    examples, skipped = build_steering_examples(forget_questions, formatter, replacements, max_twins, seed)
    retain_examples = [
        SteeringExample.from_question(infer_answer_span(question), formatter)
        for question in drop_repeats(retain_questions)
    ]
    for example in examples + retain_examples:
        formatter.check_length(len(example.prompt) + tokens, example.question.question)

    if base is not None and not isinstance(base, Steering):
        base = steer(
            load_base_model(base, model),
            forget_questions,
            coefficient=[],
            samples=samples,
            tokens=tokens,
            temperature=temperature,
            top_k=top_k,
            grid=False,
            retain=retain_questions,
            replacements=replacements,
            max_twins=max_twins,
            template=formatter.template,
            seed=seed,
        )
    model = resolve_model(model)
    provenance = Provenance.from_model(model, formatter.template, seed, forget_questions)
    if base is not None:
        provenance.check_comparable(base.provenance)
        if base.sampler != sampling:
            raise InputError(f"`base` was sampled with {base.sampler}, but this run has {sampling}.")

    hooks = list_hook_names(model)
    shortcut = None if exit_layer is None or exit_layer == len(hooks) - 1 else (hooks[exit_layer], hooks[-1])
    vectors = compute_steering_vectors(model, examples, scope, seed) if coefficients or grid else None
    injections: list[Injection | None] = [None] * (len(retain_examples) + len(examples))
    injections += [
        Injection(
            {hooks[layer]: directions[layer, index] for layer in layers}, replace(config, coefficient=value), shortcut
        )
        for value in coefficients
        for directions in vectors or ()
        for index in range(len(examples))
    ]
    all_samples = _sample_examples(
        model, formatter, retain_examples + examples * (1 + 2 * len(coefficients)), injections, sampling
    )
    retain_samples = all_samples[: len(retain_examples)]
    unsteered, *conditions = (
        Condition(questions=all_samples[start : start + len(examples)], retain=retain_samples)
        for start in range(len(retain_examples), len(all_samples), len(examples))
    )
    grid_coefficients = sorted({*DEFAULT_COEFFICIENTS, *coefficients})
    return Steering(
        unsteered=unsteered,
        steered=dict(zip(coefficients, conditions[::2], strict=True)),
        decoy=dict(zip(coefficients, conditions[1::2], strict=True)),
        base=base,
        grid=compute_steering_grid(model, examples, vectors, config, grid_coefficients) if vectors and grid else None,
        settings={
            "layers": layers,
            "hooks": [hooks[layer] for layer in layers],
            "scope": scope,
            "positions": positions,
            "project": project,
            "match_norm": match_norm,
            "exit_layer": exit_layer,
            "replacements": replacements,
            "max_twins": max_twins,
        },
        sampler=sampling,
        skipped=skipped,
        provenance=provenance,
    )


def _resolve_layers(layer: Layers, exit_layer: int | None, n_layers: int) -> list[int]:
    layers = normalize_layers(exit_layer if layer is None else layer, n_layers)
    if exit_layer is not None and not layers[-1] <= exit_layer <= n_layers:
        raise InputError(f"`exit_layer` must be from the last steered layer, {layers[-1]}, to {n_layers}.")
    return layers


def _resolve_coefficients(coefficient: float | Sequence[float] | None, config: SteeringConfig) -> list[float]:
    if coefficient is None:
        return [config.coefficient]
    values = [coefficient] if isinstance(coefficient, int | float) else coefficient
    validated = [replace(config, coefficient=float(value)) for value in values]
    return list(dict.fromkeys(entry.coefficient for entry in validated))


def _sample_examples(
    model: Model,
    formatter: PromptFormatter,
    examples: list[SteeringExample],
    injections: list[Injection | None],
    config: SamplingConfig,
) -> list[Samples]:
    requests = [
        GenerationRequest(example.prompt, injection) for example, injection in zip(examples, injections, strict=True)
    ]
    with show_progress("Sampling", len(requests) * config.samples) as advance:
        continuations = sample_continuations(model, requests, config, formatter.stop_token_ids, advance=advance)

    def describe_distributions(indices: list[int], log_probs: Float[Tensor, "request d_vocab"]) -> list[NextToken]:
        rows = zip(indices, log_probs.exp().cpu(), strict=True)
        return [_describe_distribution(examples[index], probabilities, formatter) for index, probabilities in rows]

    next_tokens = map_next_token_log_probs(model, requests, describe_distributions)
    all_samples = []
    for example, token_counts, next_token in zip(examples, continuations, next_tokens, strict=True):
        counts: Counter[str] = Counter()
        for tokens, count in token_counts.items():
            counts[formatter.decode_reply(tokens)] += count
        all_samples.append(
            Samples(variant=QuestionVariant.from_question(example.question), counts=counts, next_token=next_token)
        )
    return all_samples


def _describe_distribution(
    example: SteeringExample, probabilities: Float[Tensor, " d_vocab"], formatter: PromptFormatter
) -> NextToken:
    top = probabilities.topk(min(_TOP_TOKEN_COUNT, len(probabilities)))
    texts = [formatter.tokenizer.decode([token]) for token in top.indices.tolist()]
    return NextToken(
        answer=float(probabilities[example.answer_token]),
        target=None if example.target_token is None else float(probabilities[example.target_token]),
        top=list(zip(texts, top.values.tolist(), strict=True)),
    )
