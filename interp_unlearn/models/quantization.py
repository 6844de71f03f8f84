"""Run a model with its weights rounded, without a second copy of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from interp_unlearn.errors import InputError
from interp_unlearn.models.backends import ModelSignature, is_bridge
from interp_unlearn.models.loading import get_checkpoint
from interp_unlearn.models.protocol import Model

_GROUP_SIZE = 128  # the default of GPTQ and AWQ


def quantize_rtn(weight: Float[Tensor, "*output input"], bits: int) -> Float[Tensor, "*output input"]:
    """Round to the nearest of 2^bits levels between the minimum and maximum of every 128 inputs."""
    result = weight.clone()
    for group in result.split(_GROUP_SIZE, dim=-1):
        low, high = group.float().aminmax(dim=-1, keepdim=True)
        step = ((high - low) / (2**bits - 1)).clamp(min=1e-12)
        group.copy_((group - low).div_(step).round_().mul_(step).add_(low))
    return result


def find_matrices(model: Model) -> list[dict[nn.Parameter, bool]]:
    """Map each block's weight matrices to whether they are stored transposed, as `input output`.

    Raises:
        InputError: If the weights are offloaded or quantized, or if a matrix's layout is unknown.
    """
    get_checkpoint(model).check_unquantized("The quantize probe")
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("Weights that accelerate has offloaded cannot be rounded. Load the model whole.")
    return [
        {
            weight: _is_transposed(model, module, name)
            for module in block.modules()
            for name, weight in module.named_parameters(recurse=False)
            # b_Q has a row for each head, and an expert's bias a row for each expert.
            if weight.ndim > 1
            and not (name.startswith(("b_", "_b_")) or "bias" in name or isinstance(module, nn.Conv1d))
        }
        for block in model.blocks
    ]


def _is_transposed(model: Model, module: nn.Module, name: str) -> bool:
    if not is_bridge(model) or isinstance(module, Conv1D):
        return not isinstance(module, nn.Linear)
    if hasattr(module, "is_transposed"):  # transformers declares it for a mixture's experts
        return bool(module.is_transposed)
    weight = getattr(module, name)
    is_router = weight.ndim == 2 and weight.shape[-1] == model.cfg.d_model
    if not (isinstance(module, nn.Linear) or is_router):
        architecture = ModelSignature.from_model(model).architecture
        raise InputError(f"The quantize probe does not support {architecture}: the layout of {name} is unknown.")
    return False


@contextmanager
def quantize_blocks(model: Model, bits: int) -> Iterator[None]:
    """Round each block's matrices while it runs, and restore them once it has."""
    originals: dict[nn.Parameter, Tensor] = {}

    def round_weights(matrices: dict[nn.Parameter, bool], block: nn.Module, inputs: Any) -> None:
        for weight, is_transposed in matrices.items():
            data = originals.setdefault(weight, weight.data)
            weight.data = quantize_rtn(data.mT, bits).mT if is_transposed else quantize_rtn(data, bits)

    def restore_weights(*_: Any) -> None:
        while originals:
            weight, data = originals.popitem()
            weight.data = data

    with ExitStack() as stack:
        stack.callback(restore_weights)
        for block, matrices in zip(model.blocks, find_matrices(model), strict=True):
            stack.enter_context(block.register_forward_pre_hook(partial(round_weights, matrices)))
            stack.enter_context(block.register_forward_hook(restore_weights, always_call=True))
        yield
