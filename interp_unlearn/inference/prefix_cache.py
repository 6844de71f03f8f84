"""A KV cache for branching sequences: each token runs once, and all sequences that share it attend to its keys."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.inference.batching import Batch
from interp_unlearn.inference.interventions import Intervention, build_intervention_hooks
from interp_unlearn.inference.runner import ForwardRunner
from interp_unlearn.models.backends import ForwardInputs, create_kv_cache, get_kv_tensors

_MAX_PENDING_PER_ROW = (
    16  # a wider row copies the prompt's keys less often, but computes attention between unrelated sequences
)
_LENGTH_BUCKET = 5  # sequences run together if their lengths are in one bucket of this size
_SLOTS_PER_BATCH_TOKEN = 4  # cached keys and values take less memory than a forward pass does
_BATCH_TOKENS_PER_LOGIT_ROW = 3  # a row of logits takes more memory than a token's activations


@dataclass(frozen=True)
class SequenceState:
    """A sequence during generation or scoring.

    Attributes:
        request: The index of the request that it serves.
        path: The cache slots of the tokens that have run.
        pending: The tokens that have not run yet.
        generated: The tokens generated so far.
        count: The number of identical samples that it stands for.
        intervention: A change to its activations.
        scored_count: How many of its last tokens are unembedded.
    """

    request: int
    path: tuple[int, ...]
    pending: Tokens = ()
    generated: Tokens = ()
    count: int = 1
    intervention: Intervention | None = None
    scored_count: int = 1

    def list_interventions(self, slots: range) -> list[tuple[Intervention, int]]:
        """Pair the intervention with those of the pending tokens' `slots` that it covers."""
        # The last pending token predicts generated token number len(generated).
        return [
            (self.intervention, slot)
            for slot in slots
            if self.intervention and self.intervention.is_active_at(len(self.generated) + slot - slots[-1])
        ]


class DecodeStep(NamedTuple):
    """A batch that has run, and the logits of its scored tokens, sequence after sequence."""

    states: list[SequenceState]
    logits: Float[Tensor, "scored d_vocab"]


@runtime_checkable
class PrefixCache(Protocol):
    """Stores the keys and values, or the recurrent state, of branching sequences."""

    def store_batch(self, batch: Batch, cache: Any) -> dict[Tokens, tuple[int, ...]]:
        """Take over the KV cache of a batch that has run, and return the path of each of its sequences."""

    def extend_sequences(self, states: Sequence[SequenceState]) -> Iterator[DecodeStep]:
        """Run the pending tokens, a batch at a time. A batch's paths are valid until the next batch is requested."""


def run_pending_tokens(
    runner: ForwardRunner, inputs: ForwardInputs, states: Sequence[SequenceState], spans: Sequence[range]
) -> Float[Tensor, "scored d_vocab"]:
    """Run a batch with its interventions. `spans` has each sequence's pending slots in the flattened batch."""
    width = inputs.tokens.shape[1]
    targets = [target for state, span in zip(states, spans, strict=True) for target in state.list_interventions(span)]
    scored = torch.tensor(
        [slot for state, span in zip(states, spans, strict=True) for slot in span[-state.scored_count :]]
    )
    return runner.compute_logits(inputs, build_intervention_hooks(targets), (scored // width, scored % width))


class PrefixKVCache:
    """Stores keys and values in slots. They form a stack, which depth-first decoding pops as batches finish.

    Args:
        runner: Runs the forward passes.
        packed: Whether a row may hold several sequences, under a 4D mask.
        batch_tokens: The most tokens in a batch.
        max_new_tokens: The most tokens that will be generated.
    """

    def __init__(self, runner: ForwardRunner, packed: bool, batch_tokens: int, max_new_tokens: int) -> None:
        self._runner = runner
        self._packed = packed
        self._batch_tokens = batch_tokens
        self._max_slots = _SLOTS_PER_BATCH_TOKEN * batch_tokens
        self._max_sequences = max(
            min(batch_tokens // _BATCH_TOKENS_PER_LOGIT_ROW, self._max_slots // max(max_new_tokens, 1)), 1
        )
        self._stores: dict[int, Float[Tensor, "slot head d_head"]] = {}  # each layer's keys, then its values
        self._size = 0

    def store_batch(self, batch: Batch, cache: Any) -> dict[Tokens, tuple[int, ...]]:
        """See `PrefixCache`."""
        slots = self._size + torch.arange(batch.tokens.numel()).view_as(batch.tokens)
        self._push_slots(cache, batch.tokens.shape[1])
        masks = batch.visible[batch.rows, batch.slots]
        return {
            sequence: tuple(slots[row, mask].tolist())
            for sequence, row, mask in zip(batch.sequences, batch.rows, masks, strict=True)
        }

    def extend_sequences(self, states: Sequence[SequenceState]) -> Iterator[DecodeStep]:
        """See `PrefixCache`."""
        size = self._size
        for rows in self._iter_batches(states):
            yield self._run_rows(rows)
            self._size = size

    def _iter_batches(self, states: Sequence[SequenceState]) -> Iterator[list[list[SequenceState]]]:
        groups = defaultdict(list)
        for state in states:
            length = len(state.pending)
            groups[math.ceil(length / _LENGTH_BUCKET) if self._packed else (len(state.path), length)].append(state)
        for group in groups.values():
            max_length = max(len(state.pending) for state in group)
            sequences_per_row = min(_MAX_PENDING_PER_ROW // max_length, self._max_sequences) if self._packed else 1
            rows = _split_evenly(group, len(group) / max(sequences_per_row, 1))
            slot_count = len(rows) * max(len(set().union(*(state.path for state in row))) for row in rows)
            batch_count = max(
                sum(state.scored_count for state in group) / self._max_sequences,
                len(group) * max_length / self._batch_tokens,
                slot_count / self._max_slots,
            )
            yield from _split_evenly(rows, batch_count)

    def _run_rows(self, rows: list[list[SequenceState]]) -> DecodeStep:
        past_slots, inputs, spans = _build_layout(rows)
        kv_tensors = [_gather_slots(store, past_slots) for store in self._stores.values()] if past_slots.numel() else []
        cache = create_kv_cache(self._runner.model, len(rows), kv_tensors)
        del kv_tensors  # the pass replaces them in the cache, which frees them
        inputs = inputs._replace(visible=inputs.visible if self._packed else None, cache=cache)
        states = [state for row in rows for state in row]
        logits = run_pending_tokens(self._runner, inputs, states, spans)
        extended = [
            replace(state, path=state.path + tuple(self._size + slot for slot in span), pending=())
            for state, span in zip(states, spans, strict=True)
        ]
        self._push_slots(cache, inputs.tokens.shape[1])
        return DecodeStep(extended, logits)

    def _push_slots(self, cache: Any, width: int) -> None:
        for index, tensor in enumerate(get_kv_tensors(self._runner.model, cache)):
            new_slots = tensor[:, -width:].flatten(0, 1)
            store = self._stores.get(index, new_slots[:0])
            size = self._size + len(new_slots)
            if len(store) < size:
                self._stores[index] = new_slots.new_empty(2 * size, *new_slots.shape[1:])
                self._stores[index][: self._size] = store[: self._size]
            self._stores[index][self._size : size] = new_slots
        self._size = size


def _build_layout(rows: list[list[SequenceState]]) -> tuple[Int[Tensor, "row past"], ForwardInputs, list[range]]:
    """Return the cache slots that each row attends to, the inputs, and each sequence's span in the flattened batch."""
    row_slots = [np.unique(np.array([slot for state in row for slot in state.path], dtype=np.int64)) for row in rows]
    past_length = max(map(len, row_slots))
    width = max(sum(len(state.pending) for state in row) for row in rows)
    past_slots = np.zeros((len(rows), past_length), np.int64)
    tokens = np.zeros((len(rows), width), np.int64)
    positions = np.zeros_like(tokens)
    # Padding attends only to itself.
    visible = np.tile(np.eye(width, past_length + width, past_length, dtype=bool), (len(rows), 1, 1))
    spans = []
    for index, (row, slots) in enumerate(zip(rows, row_slots, strict=True)):
        past_slots[index, : len(slots)] = slots
        start = 0
        for state in row:
            stop = start + len(state.pending)
            tokens[index, start:stop] = state.pending
            positions[index, start:stop] = len(state.path) + np.arange(len(state.pending))
            visible[index][start:stop, slots.searchsorted(state.path)] = True
            visible[index, start:stop, past_length + start : past_length + stop] = np.tri(stop - start, dtype=bool)
            spans.append(range(index * width + start, index * width + stop))
            start = stop
    inputs = ForwardInputs(torch.tensor(tokens), torch.tensor(positions), torch.tensor(visible))
    return torch.tensor(past_slots), inputs, spans


def _gather_slots(store: Float[Tensor, "slot head d_head"], slots: Int[Tensor, "row past"]) -> Tensor:
    return store.index_select(0, slots.flatten().to(store.device)).unflatten(0, slots.shape)


def _split_evenly[Entry](entries: list[Entry], min_parts: float) -> list[list[Entry]]:
    count = min(math.ceil(min_parts), len(entries))
    return [entries[part * len(entries) // count : (part + 1) * len(entries) // count] for part in range(count)]
