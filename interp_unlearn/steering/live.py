"""Steer the user's own forward passes and `generate`, inferring from the passes where the prompt ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.errors import InputError
from interp_unlearn.inference.interventions import ActivationTransform, apply_transforms
from interp_unlearn.models.backends import get_hf_model, is_recurrent
from interp_unlearn.models.hooks import FIRST_PATTERN_HOOK, check_hooks, list_hook_names
from interp_unlearn.models.protocol import Model
from interp_unlearn.steering.injection import Injection

_FINGERPRINT_WIDTH = 8  # coordinates, which suffice to distinguish embedded tokens


class _PositionTracker:
    """A pass continues the latest prompt if it reads a cache, or is the previous pass plus one token."""

    def __init__(self, injection: Injection, pad_token: int | None) -> None:
        self._injection = injection
        self._pad_token = pad_token
        self._previous = torch.empty(0, 0, 0)
        self._extends_previous = self._is_right_padded = False
        self._prompt_length = 0
        self._cached_length: int | None = None
        self._last_position: int | None = None  # the position of the pass's last token

    def read_tokens(self, module: Any, inputs: tuple) -> None:
        ends = [token == self._pad_token for tokens in inputs[:1] for token in tokens[:, -1].tolist()]
        self._is_right_padded = any(ends) and not all(ends)

    def read_embeddings(self, activation: Float[Tensor, "row pos d_model"], hook: Any) -> None:
        fingerprint = activation[..., :_FINGERPRINT_WIDTH].detach().cpu().clone()
        previous = self._previous
        self._extends_previous = fingerprint[:, :-1].shape == previous.shape and bool(
            (fingerprint[:, None, :-1] == previous).flatten(2).all(-1).any(-1).all()
        )
        self._previous = fingerprint
        self._last_position = None
        if self._cached_length is not None:
            self._locate_pass(activation.shape[1], self._cached_length + activation.shape[1])

    def read_pattern(self, pattern: Float[Tensor, "row head pos key"], hook: Any) -> None:
        self._locate_pass(*pattern.shape[-2:])

    def read_cache(self, module: Any, inputs: tuple, keywords: dict[str, Any]) -> None:
        """For a model whose first block has no attention pattern."""
        cache = keywords.get("past_key_values")
        self._cached_length = cache.get_seq_length() if cache is not None else 0

    def _locate_pass(self, query_count: int, key_count: int) -> None:
        if self._extends_previous or (key_count > query_count and self._prompt_length):
            self._last_position = max(key_count - self._prompt_length, 1)
            return
        if self._is_right_padded and self._injection.config.positions != "all":
            raise InputError("Padding follows some of these prompts, so their ends differ. Pad on the left.")
        self._prompt_length = key_count
        self._last_position = 0

    def steer_activation(
        self, transform: ActivationTransform, activation: Float[Tensor, "row pos d_model"], hook: Any
    ) -> Tensor:
        if self._last_position is None:
            raise InputError(f"This pass skipped {FIRST_PATTERN_HOOK}, which steering needs to find the prompt's end.")
        rows, width, _ = activation.shape
        covered = [
            index for index in range(width) if self._injection.is_active_at(self._last_position + index + 1 - width)
        ]
        slots = torch.arange(rows * width).view(rows, width)[:, covered].flatten()
        return apply_transforms([(slots, transform)], activation)


@contextmanager
def inject_vectors(model: Model, injection: Injection) -> Iterator[None]:
    """Apply `injection` to every forward pass inside the block."""
    tracker = _PositionTracker(injection, getattr(model.tokenizer, "pad_token_id", None))
    hooks: list[tuple[str, Any]] = [(list_hook_names(model)[0], tracker.read_embeddings)]
    hooks += [
        (name, partial(tracker.steer_activation, transform)) for name, transform in injection.build_transforms().items()
    ]
    with ExitStack() as stack:
        if is_recurrent(model):
            stack.enter_context(get_hf_model(model).register_forward_pre_hook(tracker.read_cache, with_kwargs=True))
        else:
            check_hooks(model, [FIRST_PATTERN_HOOK])
            hooks.append((FIRST_PATTERN_HOOK, tracker.read_pattern))
        stack.enter_context(model.embed.register_forward_pre_hook(tracker.read_tokens))
        stack.enter_context(model.hooks(fwd_hooks=hooks))
        yield
