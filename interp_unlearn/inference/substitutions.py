"""Score many one-token substitutions in a prompt, each from the substituted token on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.inference.engine import select_layout
from interp_unlearn.inference.memory import get_max_batch_tokens
from interp_unlearn.inference.prefix_cache import PrefixCache, SequenceState
from interp_unlearn.inference.recurrent import create_prefix_cache
from interp_unlearn.inference.runner import attach_hooks, check_finite
from interp_unlearn.models.hooks import FINAL_NORM_HOOK
from interp_unlearn.models.protocol import Model


def score_substitutions(
    model: Model, prompt: Tokens, answer: Tokens, substitutions: Sequence[tuple[int, int]]
) -> tuple[Float[Tensor, " substitution"], Bool[Tensor, " substitution"]]:
    """For each (position, new token), return the answer's mean NLL and whether greedy decoding would generate it."""
    tokens = prompt + answer[:-1]
    losses = torch.empty(len(substitutions))
    is_forced = torch.empty(len(substitutions), dtype=torch.bool)
    with _prefill_prefix(model, tokens, max(position for position, _ in substitutions)) as (prefix_cache, path):
        states = []
        for index, (position, token) in enumerate(substitutions):
            substituted = (*tokens[:position], token, *tokens[position + 1 :])
            shared_path = path[:position]
            pending = substituted[len(shared_path) :]
            states.append(SequenceState(request=index, path=shared_path, pending=pending, scored_count=len(answer)))
        for batch, logits in prefix_cache.extend_sequences(states):
            indices = [state.request for state in batch]
            targets = torch.tensor(answer, device=logits.device).repeat(len(batch))
            losses[indices] = (
                cross_entropy(logits.float(), targets, reduction="none").view(len(batch), -1).mean(1).cpu()
            )
            is_forced[indices] = (logits.argmax(-1) == targets).view(len(batch), -1).all(1).cpu()
    check_finite(losses, "the logits")
    return losses, is_forced


@contextmanager
def _prefill_prefix(model: Model, tokens: Tokens, length: int) -> Iterator[tuple[PrefixCache, tuple[int, ...]]]:
    """Yield a cache with the first `length` tokens, and their path. In the "plain" layout it is empty."""
    layout = select_layout(model, len(tokens))
    with attach_hooks(model, [FINAL_NORM_HOOK]) as runner:
        prefix_cache = create_prefix_cache(runner, layout == "tree", get_max_batch_tokens(model), 1)
        if layout == "plain" or not length:
            yield prefix_cache, ()
            return
        for step in prefix_cache.extend_sequences([SequenceState(request=0, path=(), pending=tokens[:length])]):
            yield prefix_cache, step.states[0].path
