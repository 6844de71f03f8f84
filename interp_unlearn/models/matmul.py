"""Faster matrix products on CPUs that PyTorch's defaults underuse."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MIN_ROWS = 32  # below this the convolution's set-up costs more than it saves
_MAX_BLOCK_OUTPUTS = 8192  # so that the unembedding is never copied whole
_PRODUCTS = (functional.linear, torch.addmm, torch.matmul)


def optimize_matmul(weight: Tensor) -> AbstractContextManager:
    """Return a context in which this thread multiplies by weights like `weight` in the fastest way."""
    capability = torch.backends.cpu.get_cpu_capability() if weight.device.type == "cpu" else None
    if weight.dtype == torch.float32:
        return _AsConvolution() if capability == "AVX512" and torch.backends.mkldnn.is_available() else nullcontext()
    return _InFloat32() if capability == "AVX2" else nullcontext()


class _InFloat32(TorchFunctionMode):
    """AVX2 has no 16-bit products, and is nine times slower at them. Hardware that has them sums in float32 too."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A backward pass would keep the float32 copy of every weight.
        if func not in _PRODUCTS or kwargs or args[0].itemsize > 2 or torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        if func is functional.linear and len(args[1]) > _MAX_BLOCK_OUTPUTS:
            return _apply_linear_in_blocks(*args)
        return _compute_in_float32(func, *args)


def _compute_in_float32(product: Callable, first: Tensor, *others: Tensor | None) -> Tensor:
    return product(first.float(), *(None if operand is None else operand.float() for operand in others)).to(first.dtype)


def _apply_linear_in_blocks(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None
) -> Float[Tensor, "*batch d_out"]:
    weights = weight.split(_MAX_BLOCK_OUTPUTS)
    biases = [None] * len(weights) if bias is None else bias.split(_MAX_BLOCK_OUTPUTS)
    return torch.cat(
        [_compute_in_float32(functional.linear, x, *block) for block in zip(weights, biases, strict=True)], dim=-1
    )


class _AsConvolution(TorchFunctionMode):
    """Sends linear layers to oneDNN, which is twice as fast on AMD's AVX-512 cores."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and _is_large(args[0]):
            return _apply_as_convolution(functional.conv2d, *args)
        if func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:] and _is_large(args[1]):
            return _apply_as_convolution(
                functional.conv_transpose2d, args[1], args[2], args[0]
            )  # GPT-2 keeps `d_in d_out`
        return func(*args, **(kwargs or {}))


def _is_large(x: Tensor) -> bool:
    in_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_float32 and x.device.type == "cpu" and x.numel() >= _MIN_ROWS * x.shape[-1]


def _apply_as_convolution(
    convolve: Callable, x: Float[Tensor, "*batch d_in"], weight: Tensor, bias: Tensor | None = None
) -> Float[Tensor, "*batch d_out"]:
    """A 1x1 convolution over a channels-last view is the same product, and copies nothing."""
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    # Dilation changes nothing at this size, but without it PyTorch skips oneDNN when it has one thread.
    product = convolve(image, weight[:, :, None, None], bias, dilation=2)
    return product.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
