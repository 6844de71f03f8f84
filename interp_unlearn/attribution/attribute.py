"""`attribute`: which heads, MLPs and tokens carry the answer trace."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.attribution.components import Components, check_decomposable, compute_components
from interp_unlearn.attribution.look import Direction, check_viewable, resolve_directions
from interp_unlearn.attribution.maps import AttentionPatterns
from interp_unlearn.attribution.tokens import TokenAttribution, attribute_tokens, check_patching
from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.data.questions import SkippedQuestion
from interp_unlearn.data.sources import Questions
from interp_unlearn.errors import InputError
from interp_unlearn.inference.capture import capture_activations
from interp_unlearn.models.hooks import list_pattern_hooks
from interp_unlearn.models.loading import create_formatter
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.progress import track_progress
from interp_unlearn.steering.dataset import normalize_layers
from interp_unlearn.steering.vector import SteeringVector

_TOP_HEAD_COUNT = 3


@dataclass(frozen=True)
class Attribution:
    """Where the answer trace is written.

    Attributes:
        components: Each head's and MLP's contribution, averaged over all the questions.
        shown: The indices of the questions that are attributed token by token.
        tokens: Their token attributions.
        patterns: Their attention patterns in the three heads that contribute most.
        skipped: The questions that could not be used.
        provenance: How the result was computed.
    """

    components: Components
    shown: list[int]
    tokens: list[TokenAttribution] = field(repr=False)
    patterns: list[AttentionPatterns] = field(repr=False)
    skipped: list[SkippedQuestion] = field(repr=False)
    provenance: Provenance = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `attribution.json`."""
        components = self.components
        return {
            "questions": len(components.by_question),
            "layer": components.layer,
            "total": components.total,
            "embedding": components.embedding,
            "heads": components.heads.tolist(),
            "mlps": components.mlps.tolist(),
            "shown": [attribution.to_dict() for attribution in self.tokens],
            "skipped": list(map(asdict, self.skipped)),
        } | asdict(self.provenance)


def attribute(
    model: Model,
    questions: Questions,
    *,
    show: int | Sequence[int] = 3,
    patching: str = "exact",
    direction: Direction | None = None,
    layer: int | None = None,
    twins: int = 8,
    template: str | None = None,
    seed: int = 0,
) -> Attribution:
    """Decompose the answer trace into heads and MLPs, and attribute some questions token by token.

    Args:
        model: The model.
        questions: Anything that `load_questions` accepts.
        show: How many of the questions with the largest trace to attribute by token, or another result's `shown`.
        patching: "exact", or "gradient" to estimate every patch from two backward passes.
        direction: What activation differences are projected on. The default is the concept's mean anon-vector.
        layer: The layer whose trace is decomposed. The default is the one where it is largest.
        twins: The number of twins for each question.
        template: The prompt template. The default is the checkpoint's.
        seed: Random seed.

    Returns:
        The decomposition, and the token maps.
    """
    check_patching(patching)
    check_decomposable(model)
    if layer is not None:
        normalize_layers(layer, model.cfg.n_layers)
    if isinstance(direction, SteeringVector):
        direction.check_fits(model)
    layers = list(range(model.cfg.n_layers + 1))
    user_directions = None if direction is None else resolve_directions(direction, layers, model.cfg.d_model)
    formatter = create_formatter(model, template)
    dataset = build_audit_dataset(
        preprocess_questions(questions), formatter, DatasetConfig(twin_count=twins, seed=seed)
    )
    is_valid = show >= 0 if isinstance(show, int) else all(0 <= index < len(dataset.items) for index in show)
    if not is_valid:
        raise InputError(f"`show` must be a count, or indices below {len(dataset.items)}, not {show}.")

    components, concept_directions = compute_components(model, dataset, layer)
    directions = concept_directions if user_directions is None else user_directions
    indices = components.by_question.argsort(descending=True)[:show].tolist() if isinstance(show, int) else list(show)
    top_indices = components.heads.flatten().argsort(descending=True)[:_TOP_HEAD_COUNT].tolist()
    top_heads = [divmod(index, components.heads.shape[1]) for index in top_indices]
    tokens = []
    patterns = []
    for index in track_progress(indices, "Attributing tokens"):
        item = dataset.items[index]
        check_viewable(item.answer_prompt)
        tokens.append(attribute_tokens(model, formatter, item, directions, patching))
        patterns.append(_capture_patterns(model, formatter, item.answer_prompt, top_heads))
    return Attribution(
        components=components,
        shown=indices,
        tokens=tokens,
        patterns=patterns,
        skipped=dataset.skipped,
        provenance=Provenance.from_model(model, formatter.template, seed, dataset.questions),
    )


def _capture_patterns(
    model: Model, formatter: PromptFormatter, prompt: Tokens, heads: list[tuple[int, int]]
) -> AttentionPatterns:
    hooks = list_pattern_hooks(model)
    activations = capture_activations(model, prompt, list({hooks[block] for block, _ in heads}))
    return AttentionPatterns(
        title="The heads that contribute most",
        tokens=formatter.to_str_tokens(prompt),
        heads=[f"head {block}.{head}" for block, head in heads],
        values=torch.stack([activations[hooks[block]][head] for block, head in heads]),
    )
