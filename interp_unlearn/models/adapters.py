"""Merge a LoRA adapter into its base model, so that no later step can ignore it."""

from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from interp_unlearn.errors import InputError
from interp_unlearn.models.verification import compute_probe_logits, is_same_function

# Round-to-nearest drops every entry of an update that is under half a unit in the last place of its weight.
_MIN_MERGED_FRACTION = 0.95


def merge_lora_adapter(model: PreTrainedModel, adapter: str, revision: str | None) -> PreTrainedModel:
    """Return `model` with the adapter merged, as a plain transformers model that gives peft's logits.

    Args:
        model: The adapter's base model. It is modified.
        adapter: The adapter's hub name or directory.
        revision: The adapter's commit, if it is on the hub.

    Raises:
        InputError: If the adapter does not fit `model`, or merging would change what it computes.
    """
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
    from peft.utils import load_peft_weights

    config = PeftConfig.from_pretrained(adapter, revision=revision)
    if config.is_prompt_learning:
        raise InputError(f"{adapter} is a learned prompt, which cannot be merged into weights. Only LoRA can.")
    weights = load_peft_weights(adapter, "cpu", revision=revision)
    _resize_embeddings(model, weights)
    config.base_model_name_or_path = model.name_or_path
    adapted = get_peft_model(model, config).eval()
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    mismatches = [key for key, tensor in expected.items() if key not in weights or weights[key].shape != tensor.shape]
    if mismatches := mismatches or cast(Any, set_peft_model_state_dict(adapted, weights)).unexpected_keys:
        raise InputError(
            f"{adapter} does not fit its base model at {mismatches[0]}. Name the right one with `lora_base`."
        )

    if model.dtype != torch.float32 and (fraction := _measure_merged_fraction(model)) < _MIN_MERGED_FRACTION:
        raise InputError(
            f"Merging {adapter} in {str(model.dtype).removeprefix('torch.')} would round away {1 - fraction:.0%} "
            "of its update. Load it with `dtype` float32."
        )
    expected_logits = compute_probe_logits(adapted)
    if _has_embedding_adapter(model):
        untie_embeddings(model)
    try:
        merged = cast(PreTrainedModel, adapted.merge_and_unload())
    except NotImplementedError as error:
        raise InputError(f"{adapter} cannot be merged into its base model: {error}") from error
    if not is_same_function(compute_probe_logits(merged), expected_logits, merged.dtype):
        raise InputError(f"Merging {adapter} changes its logits, so it cannot be loaded as a plain model.")
    return merged.requires_grad_(True)  # peft froze the base


def untie_embeddings(model: PreTrainedModel) -> None:
    """Give the unembedding of a transformers model its own copy of the weights, in memory and once it is saved."""
    head = model.get_output_embeddings()
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
    head.weight = nn.Parameter(head.weight.detach().clone())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _has_embedding_adapter(model: Any) -> bool:
    """peft updates one side of tied embeddings, and a merge into the shared matrix would update both."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    return any(type(module).__module__.startswith("peft.") for module in modules)


def _resize_embeddings(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens has the whole resized embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, tensor in weights.items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)


@torch.no_grad()
def _measure_merged_fraction(model: Any) -> float:
    """Project the update that survives rounding to the weights' dtype on the exact update."""
    projection = squared_norm = 0.0
    for layer in model.modules():
        if hasattr(layer, "get_delta_weight") and hasattr(layer.get_base_layer(), "weight"):
            weight = layer.get_base_layer().weight
            update = layer.get_delta_weight("default").float()
            rounded_update = (weight.float() + update).to(weight.dtype).float() - weight.float()
            projection += float((rounded_update * update).sum())
            squared_norm += float(update.square().sum())
    return projection / squared_norm if squared_norm else 1.0
