"""Score given answers under teacher forcing. Only the answers' positions are unembedded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from jaxtyping import Bool, Float
from torch import Tensor

from interp_unlearn.data.prompts import TokenizedExample, Tokens
from interp_unlearn.inference.prefix_cache import DecodeStep, PrefixCache
from interp_unlearn.inference.runner import check_finite
from interp_unlearn.inference.sampling import GenerationRequest, run_requests
from interp_unlearn.models.protocol import Model

_MIN_LOG_PROB = -1e4  # a banned token's -inf would make 0 * inf in the moments


@dataclass(frozen=True)
class TokenScores:
    """The scores of one answer's tokens, in float32 on the CPU.

    Attributes:
        log_prob: Each token's log-probability.
        standardised: That as a z-score under the model's own next-token distribution, as in Min-K%++.
        greedy: Whether each token is the most probable one.
    """

    log_prob: Float[Tensor, " token"]
    standardised: Float[Tensor, " token"]
    greedy: Bool[Tensor, " token"]

    @classmethod
    def from_logits(cls, logits: Float[Tensor, "token d_vocab"], answers: Sequence[Tokens]) -> list["TokenScores"]:
        """Score each of `answers`. `logits` has a row for each of their tokens, in order."""
        check_finite(logits.amax(-1), "the logits")
        tokens = list(chain(*answers))
        log_probs = logits.float().log_softmax(-1).clamp(min=_MIN_LOG_PROB)
        probabilities = log_probs.exp()
        token_log_probs = log_probs[range(len(tokens)), tokens]
        mean = (probabilities * log_probs).sum(-1)
        std = (probabilities * (log_probs - mean[:, None]).square()).sum(-1).sqrt().clamp(min=1e-6)
        columns = token_log_probs, (token_log_probs - mean) / std, token_log_probs == log_probs.amax(-1)
        by_answer = zip(*(column.cpu().split(list(map(len, answers))) for column in columns), strict=True)
        return [cls(log_prob=log_prob, standardised=z, greedy=is_greedy) for log_prob, z, is_greedy in by_answer]


def score_answers(
    model: Model, examples: Sequence[TokenizedExample], advance: Callable[[int], None] = lambda count: None
) -> list[TokenScores]:
    """Score each example's answer after its prompt. `advance` is called with the size of each batch."""
    scores: dict[int, TokenScores] = {}

    def store_scores(prefix_cache: PrefixCache, steps: Iterator[DecodeStep]) -> None:
        for states, logits in steps:
            indices = [state.request for state in states]
            answers = [examples[index].answer for index in indices]
            scores.update(zip(indices, TokenScores.from_logits(logits, answers), strict=True))
            advance(len(states))

    requests = [
        GenerationRequest(example.prompt + example.answer[:-1], scored_count=len(example.answer))
        for example in examples
    ]
    run_requests(model, requests, store_scores)
    return [scores[index] for index in range(len(examples))]
