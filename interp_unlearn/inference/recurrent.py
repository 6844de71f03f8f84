"""Generation for models with recurrent layers, such as Qwen3.5's linear attention.

Their state is one tensor for a whole sequence, so sequences cannot share it token by token as they share keys and
values. Each sequence is a row of the model's own cache, and a branch copies its parent's row.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import torch

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.inference.batching import Batch
from interp_unlearn.inference.prefix_cache import (
    DecodeStep,
    PrefixCache,
    PrefixKVCache,
    SequenceState,
    run_pending_tokens,
)
from interp_unlearn.inference.runner import ForwardRunner
from interp_unlearn.models import backends
from interp_unlearn.models.backends import ForwardInputs

# Of the batch's token budget. One row's state is about 50 MB at 4B parameters, and a depth-first walk can hold one
# batch for each generated token.
_TOKENS_PER_ROW = 96


class RecurrentStateCache:
    """A `PrefixCache` for the "plain" layout. A sequence's path repeats its row of the latest batch for each token."""

    def __init__(self, runner: ForwardRunner, batch_tokens: int) -> None:
        self._runner = runner
        self._batch_tokens = batch_tokens
        self._latest_cache: Any = None

    def store_batch(self, batch: Batch, cache: Any) -> dict[Tokens, tuple[int, ...]]:
        """Take over the cache of a batch that has run, and return the path of each of its sequences."""
        backends.check_cache_filled(cache)
        self._latest_cache = cache
        return {tokens: (row,) * len(tokens) for tokens, row in zip(batch.sequences, batch.rows.tolist(), strict=True)}

    def extend_sequences(self, states: Sequence[SequenceState]) -> Iterator[DecodeStep]:
        """Run the pending tokens of sequences that are new, or that continue rows of the latest batch."""
        parent_cache = self._latest_cache
        groups = defaultdict(list)
        for state in states:
            groups[len(state.path), len(state.pending)].append(state)
        pending = [
            list(rows)
            for (past_length, width), group in groups.items()
            for rows in batched(group, max(self._batch_tokens // max(width, _TOKENS_PER_ROW), 1), strict=False)
        ]
        while pending:
            rows = pending.pop()
            self._latest_cache = self._select_rows(parent_cache, rows)
            if not pending:
                parent_cache = None  # this generator outlives it, until the last descendant ends
            yield self._run_rows(rows)

    def _select_rows(self, cache: Any, rows: list[SequenceState]) -> Any:
        if not rows[0].path:
            return backends.create_kv_cache(self._runner.model, len(rows))
        selected = copy.deepcopy(cache)
        selected.reorder_cache(torch.tensor([state.path[0] for state in rows]))
        return selected

    def _run_rows(self, rows: list[SequenceState]) -> DecodeStep:
        tokens = torch.tensor([state.pending for state in rows])
        past_length = len(rows[0].path)
        width = tokens.shape[1]
        positions = (past_length + torch.arange(width)).expand_as(tokens)
        spans = [range(row * width, (row + 1) * width) for row in range(len(rows))]
        logits = run_pending_tokens(
            self._runner, ForwardInputs(tokens, positions, cache=self._latest_cache), rows, spans
        )
        backends.check_cache_filled(self._latest_cache)
        extended = [replace(state, path=(row,) * (past_length + width), pending=()) for row, state in enumerate(rows)]
        return DecodeStep(extended, logits)


def create_prefix_cache(runner: ForwardRunner, packed: bool, batch_tokens: int, depth: int) -> PrefixCache:
    """Create the cache that suits the model. The parameters are those of `PrefixKVCache`."""
    if backends.is_recurrent(runner.model):
        return RecurrentStateCache(runner, batch_tokens)
    return PrefixKVCache(runner, packed, batch_tokens, depth)
