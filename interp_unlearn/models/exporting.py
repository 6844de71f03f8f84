"""Copy a loaded model's weights, with the user's edits, into a plain transformers model that can be trained."""

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import PreTrainedModel

from interp_unlearn.errors import InputError
from interp_unlearn.models.adapters import untie_embeddings
from interp_unlearn.models.backends import get_hf_model, is_bridge
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.loading import LazyModel, get_checkpoint
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.state import get_state
from interp_unlearn.models.verification import compute_checksum

# A bridge splits a fused projection into these modules, beside it, and no longer reads the fused weights.
_SPLIT_MODULES = (("q", "k", "v"), ("gate", "in"))
_FUSED_MODULES = (("qkv", "c_attn", "qkv_proj", "query_key_value", "Wqkv"), ("gate_up_proj",))
_CONCATENATED_ARCHITECTURES = ("gpt2", "phi3")
_INTERLEAVED_ARCHITECTURES = ("gpt_neox", "bloom")  # by head


def check_trainable(model: Model | Checkpoint | LazyModel) -> None:
    """Raise `InputError` if `model` cannot be trained. No weights are loaded."""
    checkpoint = get_checkpoint(model)
    if not checkpoint.on_disk:
        raise InputError("Training needs a model from `load_model`. Save this one with transformers, and load that.")
    checkpoint.check_unquantized("Training")
    if isinstance(model, Checkpoint | LazyModel):
        return
    check_not_offloaded(model)
    if not is_bridge(model) and compute_checksum(model.parameters()) != get_state(model).loaded_checksum:
        raise InputError(
            "This HookedTransformer's weights were edited, and cannot be converted back to transformers for training. "
            "Load it with backend='bridge', and edit that."
        )


def check_not_offloaded(model: Model | nn.Module) -> None:
    """Raise `InputError` if accelerate keeps some weights off the devices: an optimizer would skip them."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError(
            "The model does not fit on its devices, and offloaded weights cannot be trained. "
            "Use more `n_devices`, or `lora_rank` 16 with `dtype` bfloat16."
        )


def load_trainable_copy(
    model: Model | Checkpoint, dtype: str | torch.dtype, device: torch.device, n_devices: int
) -> PreTrainedModel:
    """Load a plain transformers model with the weights that `model` has in memory, or else those of its checkpoint."""
    check_trainable(model)
    hf_model = get_checkpoint(model).load(dtype, device, n_devices)
    check_not_offloaded(hf_model)
    if not isinstance(model, Checkpoint) and is_bridge(model):
        _copy_bridge_weights(model, hf_model)
    return hf_model


@torch.no_grad()
def _copy_bridge_weights(bridge: Model, hf_model: PreTrainedModel) -> None:
    if getattr(bridge, "compatibility_mode", False):
        raise InputError("A bridge in compatibility mode has processed weights, and cannot be trained. Load it again.")
    named = get_hf_model(bridge).named_parameters(remove_duplicate=False)
    weights: dict[str, Tensor] = {name.replace("._original_component", ""): weight for name, weight in named}
    embedding = hf_model.get_input_embeddings()
    head = hf_model.get_output_embeddings()
    if head.weight is embedding.weight and not torch.equal(bridge.W_E, bridge.W_U.T.to(bridge.W_E)):
        untie_embeddings(hf_model)
    for name, parameter in hf_model.named_parameters():
        weight = _fuse_split_weights(name, weights, bridge) if name in weights else None
        if weight is None or weight.shape != parameter.shape:
            raise InputError(f"The loaded model's {name} does not match its checkpoint, so it cannot be trained.")
        parameter.copy_(weight)
    if head.bias is None and bridge.b_U.any():
        raise InputError(f"b_U was edited, but {hf_model.config.model_type} checkpoints have no unembedding bias.")


def _fuse_split_weights(name: str, weights: dict[str, Tensor], bridge: Model) -> Tensor:
    """Return the parameter `name`. If the bridge split it, and the parts were edited, rebuild it from them."""
    parent, module, kind = ["", "", *name.rsplit(".", 2)][-3:]
    for fused_modules, split_modules in zip(_FUSED_MODULES, _SPLIT_MODULES, strict=True):
        parts = [weights[key] for part in split_modules if (key := f"{parent}.{part}.{kind}") in weights]
        if module in fused_modules and len(parts) == len(split_modules):
            break
    else:
        return weights[name]
    architecture = get_hf_model(bridge).config.model_type
    if architecture in _INTERLEAVED_ARCHITECTURES:
        pattern = "part (head d_head) ... -> (head part d_head) ..."
        return rearrange([part.data for part in parts], pattern, head=bridge.cfg.n_heads)
    if architecture in _CONCATENATED_ARCHITECTURES:
        fused = torch.cat(parts)
        return fused.t() if architecture == "gpt2" else fused
    if compute_checksum(parts) != compute_checksum([weights[name]]):
        raise InputError(f"{name} was edited, and cannot be fused again for training in {architecture} models.")
    return weights[name]
