"""Check that a converted model computes what the original does."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.models.matmul import optimize_matmul

PROBE_TOKENS = (11, 12, 13, 14)  # any ids that every vocabulary has
# Relative L2 error of the logits. Equivalent float32 computations differ by about 1e-6, and 16-bit ones by 1e-2.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1


def compute_probe_logits(model: Any) -> Float[Tensor, "pos d_vocab"]:
    """Run a transformers or TransformerLens model on `PROBE_TOKENS`."""
    weight = next(model.parameters())
    tokens = torch.tensor([PROBE_TOKENS], device="cpu" if weight.is_meta else weight.device)
    with torch.no_grad(), optimize_matmul(weight):
        output = model(tokens, attention_mask=torch.ones_like(tokens))
    logits = output if isinstance(output, Tensor) else output.logits
    return logits[0].float().cpu()


def is_same_function(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two models' outputs agree to the rounding error of `dtype`. Non-finite outputs are reported elsewhere."""
    tolerance = _FLOAT32_TOLERANCE if dtype == torch.float32 else _HALF_TOLERANCE
    return actual.shape == expected.shape and not (actual - expected).norm() > tolerance * expected.norm()


def compute_checksum(tensors: Iterable[Tensor]) -> int:
    """Sum the tensors' bit patterns. The sum does not depend on the order of their elements, or on the device."""
    total = 0
    for tensor in tensors:
        bits = tensor.detach().view(torch.int32 if tensor.itemsize == 4 else torch.int16)
        total += sum(int(block.sum()) for block in torch.atleast_1d(bits).split(4096))
    return total
