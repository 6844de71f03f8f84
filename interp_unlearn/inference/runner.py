"""Forward passes that compute no more than is read from them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp_unlearn.errors import InputError
from interp_unlearn.models import backends
from interp_unlearn.models.backends import ForwardInputs
from interp_unlearn.models.hooks import FINAL_NORM_HOOK
from interp_unlearn.models.matmul import optimize_matmul
from interp_unlearn.models.protocol import Model

HookFunction = Callable[[Float[Tensor, "row pos d_model"]], Tensor | None]  # may return a replacement
TokenIndices = tuple[Int[Tensor, " token"], Int[Tensor, " token"]]  # rows, and slots within them


class _StopForward(Exception):
    """Ends a forward pass at the deepest hook that is read."""


class ForwardRunner:
    """Runs forward passes through hooks that `attach_hooks` has attached once."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._pending_hooks: dict[str, HookFunction] = {}
        self._logit_indices: TokenIndices | None = None

    def run_hooks(self, inputs: ForwardInputs, hook_functions: Mapping[str, HookFunction]) -> None:
        """Call each function on its hook's activation, and stop the pass after the last."""
        with suppress(_StopForward):
            self._run_pass(inputs, hook_functions, None)

    def compute_logits(
        self, inputs: ForwardInputs, hook_functions: Mapping[str, HookFunction], indices: TokenIndices
    ) -> Float[Tensor, "token d_vocab"]:
        """Call each function on its hook's activation, and unembed only the tokens at `indices`."""
        return self._run_pass(inputs, hook_functions, indices)[0]

    def dispatch_hook(self, name: str, activation: Tensor, hook: Any) -> Tensor | None:
        """Serve as the TransformerLens hook at `name`."""
        replacement = self._pending_hooks.pop(name)(activation) if name in self._pending_hooks else None
        if self._logit_indices is None and not self._pending_hooks:
            raise _StopForward
        if name == FINAL_NORM_HOOK and self._logit_indices:
            return activation[self._logit_indices][None]
        return replacement

    def _run_pass(
        self, inputs: ForwardInputs, hook_functions: Mapping[str, HookFunction], indices: TokenIndices | None
    ) -> Tensor:
        self._pending_hooks = dict(hook_functions)
        self._logit_indices = indices
        logits = backends.forward(self.model, inputs)
        if self._pending_hooks:
            raise RuntimeError(f"The hook {next(iter(self._pending_hooks))} did not fire.")
        return logits


@contextmanager
def attach_hooks(model: Model, hooks: list[str]) -> Iterator[ForwardRunner]:
    """Attach `hooks` once for many passes, after the user's own, with dropout and gradients disabled."""
    runner = ForwardRunner(model)
    dispatchers = [(name, partial(runner.dispatch_hook, name)) for name in set(hooks)]
    was_training = model.training
    needs_eval = any(module.training for module in model.modules())
    if needs_eval:  # a bridge takes as long to change its mode as a GPU takes for several passes
        model.eval()
    try:
        with torch.no_grad(), optimize_matmul(next(model.parameters())), model.hooks(fwd_hooks=dispatchers):
            yield runner
    finally:
        if needs_eval:
            model.train(was_training)


def check_finite(values: Tensor, location: str) -> None:
    """Raise `InputError` if `values`, which were read at `location`, have an infinity or a NaN."""
    if not values.isfinite().all():
        raise InputError(f"The activation at {location} is not finite. Try `dtype` float32, and check the weights.")
