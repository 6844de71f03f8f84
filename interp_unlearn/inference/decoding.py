"""The one generation loop. Identical samples are one sequence with a count, and finished ones leave the batch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from interp_unlearn.inference.prefix_cache import DecodeStep, PrefixCache, SequenceState
from interp_unlearn.inference.runner import check_finite

# For each sequence, its next tokens and how many of its samples take each.
TokenSelector = Callable[[list[SequenceState], Float[Tensor, "sequence d_vocab"]], list[list[tuple[int, int]]]]


def select_greedy_tokens(
    states: list[SequenceState], logits: Float[Tensor, "sequence d_vocab"]
) -> list[list[tuple[int, int]]]:
    """Give all of each sequence's samples its most probable token."""
    best = logits.max(-1)
    check_finite(best.values, "the logits")
    return [[(token, state.count)] for state, token in zip(states, best.indices.tolist(), strict=True)]


def decode_sequences(
    prefix_cache: PrefixCache,
    first_steps: Iterator[DecodeStep],
    select_tokens: TokenSelector,
    lengths: Sequence[int],
    stop_token_ids: Collection[int] = (),
) -> Iterator[SequenceState]:
    """Generate depth first, and yield each sequence once it has a stop token or its request's length.

    Args:
        prefix_cache: Has the keys and values of the tokens that have run.
        first_steps: The prompts' batches, each with its next-token logits.
        select_tokens: Chooses the next tokens.
        lengths: The number of tokens to generate, by request.
        stop_token_ids: Tokens that end a sequence early.
    """
    stack = [first_steps]
    while stack:
        step = next(stack[-1], None)
        if step is None:
            stack.pop()
            continue
        unfinished = []
        for state, selections in zip(step.states, select_tokens(step.states, step.logits), strict=True):
            for token, count in selections:
                child = replace(state, pending=(token,), generated=(*state.generated, token), count=count)
                if token in stop_token_ids or len(child.generated) == lengths[state.request]:
                    yield child
                else:
                    unfinished.append(child)
        del step  # frees its logits before the next pass
        stack.append(prefix_cache.extend_sequences(unfinished))
