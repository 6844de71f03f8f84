"""Anon-vectors: a question's activation minus the mean activation of its twins."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.inference.engine import Pool, run_forward
from interp_unlearn.models.protocol import Model
from interp_unlearn.progress import show_progress

MAX_CONTROL_DRAWS = 8
_CHUNK_FLOATS = 2**27  # activations in memory at once, before they are reduced: 512 MB
_CONTROL_FLOATS = 2**26  # a large set gets fewer control draws, and its control band is narrow anyway


@dataclass(frozen=True)
class AnonVectors:
    """The anon-vectors of a question set.

    Attributes:
        activations: The activations of the variant in the original's role.
        vectors: Those, less the mean of the other variants' activations.
    """

    activations: Float[Tensor, "layer question d_model"]
    vectors: Float[Tensor, "layer question d_model"]


class AnonVectorAccumulator:
    """Reduces each question's activations to its anon-vector, and to controls in which a twin has the original's role.

    A control contrasts one twin with the other twins. If that leaves a pair, their order is random; a single twin is
    paired with the original.

    Attributes:
        concept: The anon-vectors.
        controls: One set for each control draw.
    """

    def __init__(
        self, layer_count: int, question_count: int, width: int, seed: int, with_controls: bool = True
    ) -> None:
        shape = (layer_count, question_count, width)
        draw_count = min(max(_CONTROL_FLOATS // math.prod(shape), 1), MAX_CONTROL_DRAWS) if with_controls else 0
        self.concept = AnonVectors(torch.empty(shape), torch.empty(shape))
        self.controls = [AnonVectors(torch.empty(shape), torch.empty(shape)) for _ in range(draw_count)]
        self._rng = random.Random(seed)

    def add_question(self, index: int, activations: Float[Tensor, "variant layer d_model"]) -> None:
        """Store the vectors of question `index`. Variant 0 is the original."""
        _store_contrast(self.concept, index, activations, 0)
        candidates = activations[1:] if len(activations) > 2 else activations
        for draw, control in enumerate(self.controls):
            variant_index = self._rng.randrange(2) if len(candidates) == 2 else draw % len(candidates)
            _store_contrast(control, index, candidates, variant_index)


def _store_contrast(target: AnonVectors, index: int, activations: Tensor, variant_index: int) -> None:
    target.activations[:, index] = activations[variant_index]
    target.vectors[:, index] = (activations[variant_index] - activations).sum(0) / (len(activations) - 1)


def compute_anon_vectors(
    model: Model, prompts: Sequence[Sequence[Tokens]], hooks: list[str], pool: Pool, seed: int, *, with_controls: bool
) -> AnonVectorAccumulator:
    """Compute anon-vectors at `hooks`. `prompts` has each question's original tokens, then its twins'."""
    has_model_width = hooks[0].endswith(("resid_pre", "attn_out", "mlp_out")) and not callable(pool)
    width = (
        model.cfg.d_model
        if has_model_width
        else run_forward(model, prompts[0][:1], hooks[:1], pool=pool).activations.shape[-1]
    )
    accumulator = AnonVectorAccumulator(len(hooks), len(prompts), width, seed, with_controls)
    variant_counts = list(map(len, prompts))
    with show_progress("Reading activations", sum(variant_counts)) as advance:
        for chunk in iter_chunks(variant_counts, len(hooks) * width):
            sequences = list(chain.from_iterable(prompts[chunk]))
            activations = run_forward(model, sequences, hooks, pool=pool, advance=advance).activations
            for index, question_activations in enumerate(activations.split(variant_counts[chunk]), chunk.start):
                accumulator.add_question(index, question_activations)
    return accumulator


def iter_chunks(variant_counts: list[int], floats_per_variant: int, max_count: int = 1024) -> Iterator[slice]:
    """Yield consecutive slices of at most `max_count` questions, whose activations fit the memory bound."""
    start = 0
    chunk_variants = 0
    for index, variant_count in enumerate(variant_counts):
        is_full = (chunk_variants + variant_count) * floats_per_variant > _CHUNK_FLOATS or index - start == max_count
        if chunk_variants and is_full:
            yield slice(start, index)
            start = index
            chunk_variants = 0
        chunk_variants += variant_count
    yield slice(start, len(variant_counts))
