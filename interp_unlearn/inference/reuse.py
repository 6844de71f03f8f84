"""Cache forward passes, for work that gives one model the same prompts many times."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from interp_unlearn.models.hooks import has_user_hooks
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.state import ActivationCache, get_state


@contextmanager
def reuse_activations(model: Model) -> Iterator[None]:
    """Within the block, run each prompt once, however many audits or sweeps need it.

    Memory grows with every new prompt until the block ends. Do not change the weights inside it. A run with your own
    hooks attached neither reads nor writes the cache.

    Args:
        model: The model whose activations are cached.
    """
    outer_caches = get_state(model).activation_caches
    with _use_caches(model, {} if outer_caches is None else outer_caches):
        yield


@contextmanager
def disable_reuse(model: Model) -> Iterator[None]:
    """Suspend `reuse_activations`, for a block in which the weights differ."""
    with _use_caches(model, None):
        yield


def get_activation_cache(model: Model, key: Any) -> ActivationCache | None:
    """Return the cache for the hooks and pooling in `key`, or None if nothing may be reused."""
    caches = get_state(model).activation_caches
    if caches is None or has_user_hooks(model):
        return None
    return caches.setdefault(key, ActivationCache())


@contextmanager
def _use_caches(model: Model, caches: dict[Any, ActivationCache] | None) -> Iterator[None]:
    state = get_state(model)
    previous_caches = state.activation_caches
    state.activation_caches = caches
    try:
        yield
    finally:
        state.activation_caches = previous_caches
