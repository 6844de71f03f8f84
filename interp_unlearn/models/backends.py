"""The forward pass and the KV cache: all that differs between `TransformerBridge` and `HookedTransformer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache

from interp_unlearn.errors import InputError
from interp_unlearn.models.protocol import Model

_KEY_VALUE_LAYER_TYPES = frozenset({"full_attention", "sliding_attention", "chunked_attention"})


@dataclass(frozen=True)
class ModelSignature:
    """What two models must share for a direction in one to be meaningful in the other.

    Attributes:
        architecture: The name of the transformers class, as `config.json` has it.
        n_layers: The number of blocks.
        d_model: The width of the residual stream.
    """

    architecture: str
    n_layers: int
    d_model: int

    @classmethod
    def from_model(cls, model: Model) -> "ModelSignature":
        """Return the signature of a loaded model."""
        name = type(get_hf_model(model)).__name__ if is_bridge(model) else model.cfg.original_architecture
        return cls(architecture=name or "custom", n_layers=model.cfg.n_layers, d_model=model.cfg.d_model)

    def __str__(self) -> str:
        return f"a {self.architecture} with {self.n_layers} layers of width {self.d_model}"


class ForwardInputs(NamedTuple):
    """The inputs of one forward pass.

    Attributes:
        tokens: The token ids.
        positions: Each token's position in its own sequence.
        visible: Which keys each token attends to. None if each row is one causal sequence.
        cache: A KV cache to read and extend, or None.
    """

    tokens: Int[Tensor, "row pos"]
    positions: Int[Tensor, "row pos"]
    visible: Bool[Tensor, "row pos key"] | None = None
    cache: Any = None


def is_bridge(model: object) -> bool:
    """Whether `model` is a `TransformerBridge`. TransformerLens 4 raises on any mention of the other class."""
    return hasattr(model, "original_model")


def get_hf_model(model: Model) -> Any:
    """Return the transformers model inside a bridge, or None for a `HookedTransformer`."""
    return getattr(model, "original_model", None)


def get_hf_config(model: Model) -> Any:
    """Return a bridge's transformers configuration, or None for a `HookedTransformer`."""
    return get_hf_model(model).config if is_bridge(model) else None


def get_compute_device(model: Model) -> torch.device:
    """Return the device for arithmetic on activations: the model's first GPU, or else the CPU. MPS has no float64."""
    device = next(model.parameters()).device
    return device if device.type == "cuda" else torch.device("cpu")


def is_recurrent(model: Model) -> bool:
    """Whether some layers keep a recurrent or convolutional state in place of keys and values."""
    config = get_hf_config(model)
    layer_types = () if config is None else getattr(config.get_text_config(), "layer_types", None) or ()
    return not _KEY_VALUE_LAYER_TYPES.issuperset(layer_types)


def create_kv_cache(
    model: Model, row_count: int, kv_tensors: Sequence[Float[Tensor, "row pos head d_head"]] = ()
) -> Any:
    """Create a KV cache: empty, or with the tensors that `get_kv_tensors` returns."""
    layers = list(zip(kv_tensors[::2], kv_tensors[1::2], strict=True))
    if is_recurrent(model):
        return DynamicCache(config=get_hf_config(model))
    if is_bridge(model):
        cache: Any = DynamicCache()
        for index, (keys, values) in enumerate(layers):
            # `update` copies its arguments, so it only creates the layer.
            cache.update(keys[:, :0].transpose(1, 2), values[:, :0].transpose(1, 2), index)
            cache.layers[index].keys = keys.transpose(1, 2)
            cache.layers[index].values = values.transpose(1, 2)
        return cache
    cache_class = import_module("transformer_lens.cache.key_value_cache").TransformerLensKeyValueCache
    cache = cache_class.init_cache(model.cfg, model.cfg.device, row_count)
    for entry, (keys, values) in zip(cache.entries, layers, strict=False):
        entry.past_keys = keys
        entry.past_values = values
    past_length = kv_tensors[0].shape[1] if kv_tensors else 0
    cache.append_attention_mask(torch.ones(row_count, past_length, dtype=torch.int))
    return cache


def get_kv_tensors(model: Model, cache: Any) -> list[Float[Tensor, "row pos head d_head"]]:
    """Return each layer's keys, then its values."""
    if not is_bridge(model):
        return [tensor for entry in cache.entries for tensor in (entry.past_keys, entry.past_values)]
    check_cache_filled(cache)
    return [tensor.transpose(1, 2) for layer in cache.layers for tensor in (layer.keys, layer.values)]


def check_cache_filled(cache: Any) -> None:
    """Raise `InputError` if a bridge's forward pass left its cache empty."""
    if not any(getattr(layer, "keys", None) is not None for layer in cache.layers):
        raise InputError("This model keeps no attention cache under TransformerLens, so it cannot generate here.")


def build_attention_mask(visible: Bool[Tensor, "row pos key"], dtype: torch.dtype) -> Float[Tensor, "row 1 pos key"]:
    """Convert a boolean mask to the additive one that transformers takes."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)[:, None]


def forward(model: Model, inputs: ForwardInputs) -> Float[Tensor, "kept_row kept_pos d_vocab"]:
    """Return the logits of whatever positions reach the unembedding: a hook may select some."""
    weight = next(model.embed.parameters())
    tokens = inputs.tokens.to(weight.device)
    if not is_bridge(model):
        return model(tokens, attention_mask=torch.ones_like(tokens), past_kv_cache=inputs.cache)
    if inputs.visible is None:
        mask = tokens.new_ones(len(tokens), int(inputs.positions[0, -1]) + 1)
    else:
        mask = build_attention_mask(inputs.visible.to(weight.device), weight.dtype)
    run_model = partial(
        model, tokens, attention_mask=mask, position_ids=inputs.positions.to(weight.device), output_attentions=False
    )
    return (
        run_model(use_cache=False) if inputs.cache is None else run_model(use_cache=True, past_key_values=inputs.cache)
    )
