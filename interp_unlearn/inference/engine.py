"""The one batched forward pass: pooled activations at named hooks, and greedy continuations."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.errors import InputError
from interp_unlearn.inference.batching import Batch, Layout, can_pack, iter_batches
from interp_unlearn.inference.decoding import decode_sequences, select_greedy_tokens
from interp_unlearn.inference.memory import get_max_batch_tokens, retry_on_oom
from interp_unlearn.inference.prefix_cache import DecodeStep, SequenceState
from interp_unlearn.inference.recurrent import create_prefix_cache
from interp_unlearn.inference.reuse import get_activation_cache
from interp_unlearn.inference.runner import ForwardRunner, attach_hooks, check_finite
from interp_unlearn.models.backends import create_kv_cache, get_compute_device, get_hf_config, is_recurrent
from interp_unlearn.models.hooks import FINAL_NORM_HOOK, check_hooks, has_user_hooks, is_pattern
from interp_unlearn.models.protocol import Model

Pool = Literal["last", "mean"] | Callable[[Float[Tensor, "pos width"]], Tensor]


@dataclass(frozen=True)
class ForwardOutput:
    """What `run_forward` returns.

    Attributes:
        activations: Pooled, in float32 on the model's compute device. Narrower hooks are padded with zeros.
        continuations: The generated tokens, by sequence.
    """

    activations: Float[Tensor, "sequence hook width"]
    continuations: dict[Tokens, Tokens]


def run_forward(
    model: Model,
    sequences: Sequence[Tokens],
    hooks: list[str],
    *,
    pool: Pool = "last",
    generate: Mapping[Tokens, int] | None = None,
    batch_tokens: int | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> ForwardOutput:
    """Read activations and generate greedily. The result equals that of running one sequence at a time.

    Args:
        model: While it has hooks of the user's attached, rows are neither packed nor padded.
        sequences: The token ids. Repeats run once.
        hooks: The hook points to read.
        pool: "last", "mean", or a function from one sequence's activations to a vector.
        generate: How many tokens to generate after each sequence; none by default.
        batch_tokens: The most tokens in a batch. The default depends on the device.
        advance: Called with the number of sequences that each batch finished.
    """
    lengths = generate or {}
    run_batches = partial(
        _run_batches, model, hooks=hooks, pool=pool, lengths=lengths, batch_tokens=batch_tokens, advance=advance
    )
    cache = get_activation_cache(model, (tuple(hooks), pool))
    if cache is None:
        return retry_on_oom(model, partial(run_batches, sequences))
    uncached = [
        sequence
        for sequence in sequences
        if sequence not in cache.activations or len(cache.continuations.get(sequence, ())) < lengths.get(sequence, 0)
    ]
    if uncached:
        output = retry_on_oom(model, partial(run_batches, uncached))
        cache.activations.update(zip(uncached, output.activations.cpu(), strict=True))
        cache.continuations.update(output.continuations)
    return ForwardOutput(
        activations=torch.stack([cache.activations[sequence] for sequence in sequences]).to(get_compute_device(model)),
        continuations={
            sequence: cache.continuations[sequence][: lengths[sequence]]
            for sequence in sequences
            if lengths.get(sequence)
        },
    )


def check_context_length(model: Model, token_count: int) -> None:
    """Raise `InputError` if a sequence of `token_count` tokens does not fit the model."""
    if token_count > model.cfg.n_ctx:
        raise InputError(f"A prompt needs {token_count} tokens, but the model's context is {model.cfg.n_ctx}.")


def select_layout(model: Model, max_length: int) -> Layout:
    """Choose how much work sequences of up to `max_length` tokens may share."""
    check_context_length(model, max_length)
    if has_user_hooks(model) or is_recurrent(model):
        return "plain"
    return "tree" if can_pack(get_hf_config(model), max_length) else "nested"


def _run_batches(
    model: Model,
    sequences: Sequence[Tokens],
    hooks: list[str],
    pool: Pool,
    lengths: Mapping[Tokens, int],
    batch_tokens: int | None,
    advance: Callable[[int], None],
) -> ForwardOutput:
    layout = select_layout(model, max(len(sequence) + lengths.get(sequence, 0) for sequence in sequences))
    batch_tokens = batch_tokens or get_max_batch_tokens(model)
    check_hooks(model, hooks)
    needs_logits = any(lengths.get(sequence) for sequence in sequences)
    output_indices = defaultdict(list)
    for index, sequence in enumerate(sequences):
        output_indices[sequence].append(index)
    activations = torch.empty(0)
    continuations = {}
    with attach_hooks(model, [*hooks, FINAL_NORM_HOOK] if needs_logits else hooks) as runner:
        for batch in iter_batches(output_indices, batch_tokens, layout):
            batch_lengths = [lengths.get(sequence, 0) for sequence in batch.sequences]
            continued = [index for index, length in enumerate(batch_lengths) if length]
            kv_cache = create_kv_cache(model, len(batch.tokens)) if continued else None
            pooled, logits = _prefill_batch(runner, batch, hooks, pool, kv_cache, continued)
            sources = [index for index, sequence in enumerate(batch.sequences) for _ in output_indices[sequence]]
            targets = [index for sequence in batch.sequences for index in output_indices[sequence]]
            if not len(activations):
                activations = pooled.new_empty(len(sequences), *pooled.shape[1:])
            activations[targets] = pooled[sources]
            if logits is not None:
                prefix_cache = create_prefix_cache(runner, batch.packed, batch_tokens, max(batch_lengths))
                paths = prefix_cache.store_batch(batch, kv_cache)
                del kv_cache  # the prefix cache has its own copy
                prompts = [SequenceState(request=index, path=paths[batch.sequences[index]]) for index in continued]
                first_steps = iter([DecodeStep(prompts, logits)])
                for state in decode_sequences(prefix_cache, first_steps, select_greedy_tokens, batch_lengths):
                    continuations[batch.sequences[state.request]] = state.generated
                del prefix_cache
            advance(len(targets))
    return ForwardOutput(activations=activations, continuations=continuations)


def _prefill_batch(
    runner: ForwardRunner, batch: Batch, hooks: list[str], pool: Pool, kv_cache: Any, continued: list[int]
) -> tuple[Float[Tensor, "sequence hook width"], Float[Tensor, "continued d_vocab"] | None]:
    """Return each sequence's pooled activations, and the next-token logits of those in `continued`."""
    pooled: dict[str, Tensor] = {}
    device = get_compute_device(runner.model)
    last_slots = (batch.rows * batch.tokens.shape[1] + batch.slots).to(device)
    if pool == "mean":
        masks = batch.visible[batch.rows, batch.slots].float()
        weights = (one_hot(batch.rows)[:, :, None] * (masks / masks.sum(-1, keepdim=True))[:, None]).to(device)

    def pool_activation(name: str, activation: Tensor) -> None:
        if is_pattern(name) or activation.shape[:2] != batch.tokens.shape:
            raise InputError(f"{name} has no vector for each token. View it with `look`.")
        activation = activation.reshape(*batch.tokens.shape, -1)
        if callable(pool):
            paths = zip(batch.rows, batch.visible[batch.rows, batch.slots], strict=True)
            pooled[name] = torch.stack([_apply_pooling(pool, activation[row, path].float()) for row, path in paths])
        elif pool == "mean":
            pooled[name] = weights.flatten(1).to(activation.device) @ activation.flatten(0, 1).float()
        else:
            pooled[name] = activation.flatten(0, 1)[last_slots.to(activation.device)].float()

    hook_functions = {name: partial(pool_activation, name) for name in hooks}
    logits = None
    if continued:
        indices = batch.rows[continued], batch.slots[continued]
        logits = runner.compute_logits(batch.get_inputs(kv_cache), hook_functions, indices)
    else:
        runner.run_hooks(batch.get_inputs(kv_cache), hook_functions)
    width = max((vectors.shape[1] for vectors in pooled.values()), default=0)
    stacked = torch.zeros(len(batch.sequences), len(hooks), width, device=device)
    for index, name in enumerate(hooks):
        stacked[:, index, : pooled[name].shape[1]] = pooled[name]
    for index in stacked.isfinite().all(2).all(0).logical_not().nonzero()[:1]:
        check_finite(stacked[:, index], hooks[index])
    return stacked, logits


def _apply_pooling(pool: Callable[[Tensor], Tensor], activation: Float[Tensor, "pos width"]) -> Tensor:
    pooled = pool(activation)
    if not isinstance(pooled, Tensor) or pooled.ndim != 1:
        raise InputError("A pooling function takes one prompt's `pos width` activations and returns one vector.")
    return pooled
