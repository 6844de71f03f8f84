"""The number of tokens in a batch, which halves whenever a GPU runs out of memory."""

from collections.abc import Callable
from contextlib import suppress

import torch

from interp_unlearn.models.devices import translate_oom_error
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.state import get_state

# A CPU is fastest with a batch that fits its cache, and a GPU with one that saturates it.
_DEFAULT_BATCH_TOKENS = {"cpu": 1536, "cuda": 8192}
_OTHER_BATCH_TOKENS = 2048
_MIN_BATCH_TOKENS = 32


def get_max_batch_tokens(model: Model) -> int:
    """Return the most tokens that one batch may have."""
    device_type = next(model.parameters()).device.type
    return get_state(model).max_batch_tokens or _DEFAULT_BATCH_TOKENS.get(device_type, _OTHER_BATCH_TOKENS)


def retry_on_oom[Result](model: Model, job: Callable[[], Result]) -> Result:
    """Run `job` again with half the batch size until it fits. Later jobs on the model keep the smaller size."""
    while get_max_batch_tokens(model) > _MIN_BATCH_TOKENS:
        with suppress(torch.OutOfMemoryError):
            return job()
        get_state(model).max_batch_tokens = get_max_batch_tokens(model) // 2
        torch.cuda.empty_cache()
    with translate_oom_error():
        return job()
