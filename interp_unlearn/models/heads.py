"""What each attention head adds to the residual stream."""

from contextlib import nullcontext

import torch
from accelerate.utils import align_module_device
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn

from interp_unlearn.models.backends import get_hf_config, is_bridge
from interp_unlearn.models.protocol import Model


@torch.no_grad()
def compute_head_outputs(
    model: Model, block: int, z: Float[Tensor, "text width"]
) -> Float[Tensor, "text head d_model"]:
    """Compute each head's output from the flattened `hook_z`. The heads sum to `hook_attn_out`, less its bias."""
    with align_module_device(model.blocks[block].attn.o.original_component) if is_bridge(model) else nullcontext():
        weights = model.blocks[block].attn.W_O.detach()  # accelerate may keep it on disk between passes
    head_count, d_head, _ = weights.shape
    z_by_head = rearrange(
        z[:, : head_count * d_head].to(weights.device), "text (head d_head) -> text head d_head", head=head_count
    )
    outputs = einsum(z_by_head, weights.float(), "text head d_head, head d_head d_model -> text head d_model")
    if (norm := _find_output_norm(model, block)) is not None:
        # Gemma-2 and OLMo-2 normalize the heads' sum, which scales each of them alike.
        gain = norm(torch.full_like(weights[:1, :1], 100.0)).float()
        outputs *= gain * (outputs.sum(1, keepdim=True).square().mean(-1, keepdim=True) + model.cfg.eps).rsqrt()
    multiplier = getattr(get_hf_config(model), "residual_multiplier", 1.0)  # Granite's
    return multiplier * outputs.to(z.device)


def _find_output_norm(model: Model, block: int) -> nn.Module | None:
    """TransformerLens 3 calls OLMo-2's output norm `ln1`, and puts `hook_attn_out` on its output."""
    layer = model.blocks[block]
    is_post_norm = str(model.hook_dict[f"blocks.{block}.hook_attn_out"].name).endswith(".ln1.hook_out")
    return getattr(layer, "ln1" if is_post_norm else "ln1_post", None)
