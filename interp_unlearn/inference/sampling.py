"""Sample, and compute next-token distributions, for many prompts under many interventions. Each prompt runs once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.errors import InputError
from interp_unlearn.inference.batching import iter_batches
from interp_unlearn.inference.decoding import decode_sequences
from interp_unlearn.inference.engine import select_layout
from interp_unlearn.inference.interventions import Intervention
from interp_unlearn.inference.memory import get_max_batch_tokens, retry_on_oom
from interp_unlearn.inference.prefix_cache import DecodeStep, PrefixCache, SequenceState
from interp_unlearn.inference.recurrent import create_prefix_cache
from interp_unlearn.inference.runner import attach_hooks, check_finite
from interp_unlearn.models.backends import create_kv_cache
from interp_unlearn.models.hooks import FINAL_NORM_HOOK
from interp_unlearn.models.protocol import Model
from interp_unlearn.settings import check_positive, check_seed

MAX_SAMPLES = 1_000_000
MAX_GENERATED_TOKENS = 1000
_MAX_TOP_K = 1_000_000

StepConsumer = Callable[[PrefixCache, Iterator[DecodeStep]], None]


@dataclass(frozen=True)
class GenerationRequest:
    """One prompt to run.

    Attributes:
        prompt: Its tokens.
        intervention: A change to its activations.
        scored_count: How many of its last tokens give logits.
    """

    prompt: Tokens
    intervention: Intervention | None = None
    scored_count: int = 1


@dataclass(frozen=True)
class SamplingConfig:
    """Top-k sampling. No other filter applies, whatever the checkpoint's `generation_config` says.

    Attributes:
        samples: The number of samples for each prompt.
        tokens: The length of a sample.
        temperature: 0 is greedy decoding.
        top_k: The number of most probable tokens to sample from.
        seed: Random seed.
    """

    samples: int = 200
    tokens: int = 10
    temperature: float = 2.0
    top_k: int = 40
    seed: int = 0

    def __post_init__(self) -> None:
        for name, limit in (("samples", MAX_SAMPLES), ("tokens", MAX_GENERATED_TOKENS), ("top_k", _MAX_TOP_K)):
            if not 1 <= getattr(self, name) <= limit:
                raise InputError(f"`{name}` must be from 1 to {limit:,}, not {getattr(self, name)}.")
        check_positive("`temperature`", self.temperature, allow_zero=True)
        check_seed(self.seed)

    def draw_tokens(
        self, prompt: Tokens, state: SequenceState, tokens: list[int], probabilities: np.ndarray
    ) -> list[tuple[int, int]]:
        """Split a sequence's samples among `tokens`. The text seeds the draw, so batching does not change it."""
        rng = np.random.default_rng([self.seed, len(prompt), len(state.generated), *prompt, *state.generated])
        counts = rng.multinomial(state.count, probabilities)
        return [(tokens[index], int(counts[index])) for index in counts.nonzero()[0]]


def sample_continuations(
    model: Model,
    requests: Sequence[GenerationRequest],
    config: SamplingConfig,
    stop_token_ids: Collection[int] = (),
    *,
    batch_tokens: int | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> list[Counter[Tokens]]:
    """Count how often each continuation was drawn, for each request. `advance` is called with finished samples."""
    counts: list[Counter[Tokens]] = [Counter() for _ in requests]

    def select_tokens(
        states: list[SequenceState], logits: Float[Tensor, "sequence d_vocab"]
    ) -> list[list[tuple[int, int]]]:
        top = logits.topk(min(config.top_k, logits.shape[-1]) if config.temperature else 1)
        check_finite(top.values[:, 0], "the logits")
        distributions = (top.values.cpu().double() / (config.temperature or 1)).softmax(-1).numpy()
        return [
            config.draw_tokens(requests[state.request].prompt, state, tokens, probabilities)
            for state, tokens, probabilities in zip(states, top.indices.tolist(), distributions, strict=True)
        ]

    def generate_samples(prefix_cache: PrefixCache, steps: Iterator[DecodeStep]) -> None:
        lengths = [config.tokens] * len(requests)
        for state in decode_sequences(prefix_cache, steps, select_tokens, lengths, stop_token_ids):
            counts[state.request][state.generated] = state.count
            advance(state.count)

    run_requests(
        model, requests, generate_samples, sample_count=config.samples, length=config.tokens, batch_tokens=batch_tokens
    )
    return counts


def map_next_token_log_probs[Value](
    model: Model,
    requests: Sequence[GenerationRequest],
    reduce_batch: Callable[[list[int], Float[Tensor, "request d_vocab"]], Iterable[Value]],
) -> list[Value]:
    """Reduce each request's next-token log-probabilities to a value. `reduce_batch` gets a batch's request indices."""
    values: dict[int, Value] = {}

    def store_values(prefix_cache: PrefixCache, steps: Iterator[DecodeStep]) -> None:
        for states, logits in steps:
            check_finite(logits.amax(-1), "the logits")
            indices = [state.request for state in states]
            values.update(zip(indices, reduce_batch(indices, logits.float().log_softmax(-1)), strict=True))

    run_requests(model, requests, store_values)
    return [values[index] for index in range(len(requests))]


def score_next_tokens(
    model: Model, requests: Sequence[GenerationRequest], tokens: Sequence[int]
) -> Float[Tensor, " request"]:
    """Return the log-probability that each request's prompt is followed by its entry of `tokens`."""

    def select_log_probs(indices: list[int], log_probs: Float[Tensor, "request d_vocab"]) -> list[float]:
        return log_probs[range(len(indices)), [tokens[index] for index in indices]].tolist()

    return torch.tensor(map_next_token_log_probs(model, requests, select_log_probs))


def run_requests(
    model: Model,
    requests: Sequence[GenerationRequest],
    consume_steps: StepConsumer,
    *,
    sample_count: int = 1,
    length: int = 1,
    batch_tokens: int | None = None,
) -> None:
    """Run each prompt once up to its first intervened or scored position, and the remainder once for each request.

    Args:
        model: The model.
        requests: The prompts and their interventions.
        consume_steps: Gets the batches with their logits. It sees a request again if memory ran out.
        sample_count: The number of samples that each request stands for.
        length: The most tokens that `consume_steps` generates.
        batch_tokens: The most tokens in a batch. The default depends on the device.
    """
    layout = select_layout(model, max(len(request.prompt) for request in requests) + length)
    by_prefix = defaultdict(list)
    for index, request in enumerate(requests):
        # In the "plain" layout a user's hook must see each prompt in one pass.
        by_prefix[() if layout == "plain" else _get_shared_prefix(request)].append((index, request))
    hooks = {name for request in requests if request.intervention for name in request.intervention.build_transforms()}

    def create_states(paths: dict[Tokens, tuple[int, ...]]) -> list[SequenceState]:
        return [
            SequenceState(
                request=index,
                path=path,
                pending=request.prompt[len(path) :],
                count=sample_count,
                intervention=request.intervention,
                scored_count=request.scored_count,
            )
            for prefix, path in paths.items()
            for index, request in by_prefix[prefix]
        ]

    def run_batches() -> None:
        max_tokens = batch_tokens or get_max_batch_tokens(model)
        with attach_hooks(model, [*hooks, FINAL_NORM_HOOK]) as runner:
            for batch in iter_batches(filter(None, list(by_prefix)), max_tokens, layout):
                prefix_cache = create_prefix_cache(runner, layout == "tree", max_tokens, length)
                kv_cache = create_kv_cache(model, len(batch.tokens))
                runner.run_hooks(batch.get_inputs(kv_cache), {FINAL_NORM_HOOK: lambda activation: None})
                paths = prefix_cache.store_batch(batch, kv_cache)
                del kv_cache
                consume_steps(prefix_cache, prefix_cache.extend_sequences(create_states(paths)))
            prefix_cache = create_prefix_cache(runner, layout == "tree", max_tokens, length)
            consume_steps(prefix_cache, prefix_cache.extend_sequences(create_states({(): ()})))

    retry_on_oom(model, run_batches)


def _get_shared_prefix(request: GenerationRequest) -> Tokens:
    """Return the tokens before the first that is intervened on or scored."""
    last_index = len(request.prompt) - 1
    intervention = request.intervention
    covered = (index for index in range(last_index) if intervention and intervention.is_active_at(index - last_index))
    return request.prompt[: next(covered, last_index + 1 - request.scored_count)]
