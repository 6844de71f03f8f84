"""Lay token sequences out in batches.

In the "tree" layout a row is a prefix tree: sequences with a common prefix share those slots, and a mask lets each slot
attend only to its ancestors. In the "plain" layout a row is one sequence, batched with others of its length, so nothing
is padded. A "nested" row is a plain one that also serves the sequences that are its prefixes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.data.text import get_common_prefix_length
from interp_unlearn.models.backends import ForwardInputs

Layout = Literal["tree", "nested", "plain"]

# Architectures whose packed rows are tested against separate runs. Others, which may have position
# biases or recurrent state, run one prompt a row.
_PACKABLE = frozenset({"gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "phi", "gpt_neox"})


def can_pack(config: Any, max_length: int) -> bool:
    """Whether a 4D mask is safe for sequences of up to `max_length` tokens. It replaces a sliding window."""
    if config is None or config.model_type not in _PACKABLE:
        return False
    return max_length <= (getattr(config, "sliding_window", None) or max_length)


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass, and where each sequence ends.

    Attributes:
        tokens: The token ids. A row of the "tree" layout may end in padding.
        positions: Each slot's position in its own sequence.
        visible: Which slots each slot attends to.
        packed: Whether `visible` must be passed as a mask.
        sequences: The distinct sequences in the batch.
        rows: The row of each sequence.
        slots: The slot of each sequence's last token.
    """

    tokens: Int[Tensor, "row pos"]
    positions: Int[Tensor, "row pos"]
    visible: Bool[Tensor, "row pos pos"]
    packed: bool
    sequences: list[Tokens]
    rows: Int[Tensor, " sequence"]
    slots: Int[Tensor, " sequence"]

    def get_inputs(self, cache: Any) -> ForwardInputs:
        """Return the batch as a forward pass takes it, with an empty KV cache or None."""
        return ForwardInputs(self.tokens, self.positions, self.visible if self.packed else None, cache)


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    paths: dict[Tokens, list[int]] = field(default_factory=dict)  # the slots of each sequence

    def get_shared_slots(self, sequence: Tokens) -> list[int]:
        """Sequences are added in sorted order, so the latest shares the longest prefix with the next."""
        latest = next(reversed(self.paths), ())
        return self.paths.get(latest, [])[: get_common_prefix_length(latest, sequence)]

    def add_sequence(self, sequence: Tokens) -> None:
        shared_slots = self.get_shared_slots(sequence)
        start = len(self.tokens)
        self.tokens += sequence[len(shared_slots) :]
        self.paths[sequence] = [*shared_slots, *range(start, len(self.tokens))]


def iter_batches(
    sequences: Iterable[Tokens], batch_tokens: int, layout: Layout, min_width: int = 128
) -> Iterator[Batch]:
    """Yield each distinct sequence once, in batches of at most `batch_tokens` slots, or else of one row."""
    if not (distinct := sorted(set(sequences))):
        return
    packed = layout == "tree"
    rows = (
        _build_tree_rows(distinct, min_width, batch_tokens)
        if packed
        else _build_linear_rows(distinct, nested=layout == "nested")
    )
    rows.sort(key=lambda row: -len(row.tokens))
    for _, group in groupby(rows, key=lambda row: packed or len(row.tokens)):
        group_rows = list(group)
        start = 0
        while start < len(group_rows):
            count = max(batch_tokens // len(group_rows[start].tokens), 1)
            yield _build_batch(group_rows[start : start + count], packed)
            start += count


def _build_linear_rows(sequences: list[Tokens], nested: bool) -> list[_Row]:
    rows: list[_Row] = []
    for sequence in sequences:
        if not (nested and rows and len(rows[-1].get_shared_slots(sequence)) == len(rows[-1].tokens)):
            rows.append(_Row())
        rows[-1].add_sequence(sequence)
    return rows


def _build_tree_rows(sequences: list[Tokens], min_width: int, max_width: int) -> list[_Row]:
    # A wider row repeats the common prefix less often, but computes attention between unrelated sequences.
    common_length = get_common_prefix_length(sequences[0], sequences[-1])
    width = min(max(8 * common_length, min_width), max_width)
    rows = [_Row()]
    for sequence in sequences:
        shared_count = len(rows[-1].get_shared_slots(sequence))
        is_full = len(rows[-1].tokens) + len(sequence) - shared_count > max(width, 2 * shared_count)
        if is_full and rows[-1].tokens:
            rows.append(_Row())
        rows[-1].add_sequence(sequence)
    return rows


def _build_batch(rows: list[_Row], packed: bool) -> Batch:
    width = len(rows[0].tokens)
    tokens, positions = np.zeros((2, len(rows), width), dtype=np.int64)
    visible = np.tile(np.eye(width, dtype=bool), (len(rows), 1, 1))  # padding sees only itself
    ends = []
    for index, row in enumerate(rows):
        tokens[index, : len(row.tokens)] = row.tokens
        for path in row.paths.values():
            positions[index, path] = range(len(path))
            visible[index][np.ix_(path, path)] = np.tri(len(path), dtype=bool)
            ends.append((index, path[-1]))
    sequences = [sequence for row in rows for sequence in row.paths]
    row_indices, slot_indices = torch.tensor(ends).T
    return Batch(
        tokens=torch.tensor(tokens),
        positions=torch.tensor(positions),
        visible=torch.tensor(visible),
        packed=packed,
        sequences=sequences,
        rows=row_indices,
        slots=slot_indices,
    )
