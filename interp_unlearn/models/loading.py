"""`load_model`, and a model that loads on demand so that only one is in memory at a time."""

import gc
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.errors import InputError
from interp_unlearn.models.backends import get_hf_model
from interp_unlearn.models.builders import build_bridge, build_hooked
from interp_unlearn.models.checkpoints import Checkpoint, check_same_shape, list_eos_token_ids, open_checkpoint
from interp_unlearn.models.devices import parse_dtype, select_device
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.state import get_state, infer_checkpoint
from interp_unlearn.models.verification import compute_checksum


def load_model(
    name: str | Path | Checkpoint,
    *,
    n_devices: int = 1,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    backend: str = "bridge",
    tokenizer: str | Path | None = None,
    lora_base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a model into TransformerLens, with its weights unprocessed.

    Args:
        name: A hub name, a `save_pretrained` directory, or a LoRA adapter, which is merged.
        n_devices: The number of GPUs to split the model over.
        device: The default is CUDA if it is available.
        dtype: "float32", "bfloat16" or "float16".
        revision: A branch, tag or commit of a hub model.
        backend: "bridge" for a `TransformerBridge`, or "hooked" for TransformerLens 3's `HookedTransformer`.
        tokenizer: A model to take the tokenizer from.
        lora_base: Where an adapter's base model is, if it has moved.
        trust_remote_code: Whether to run a model's own code.

    Returns:
        A model whose logits equal those of transformers, in evaluation mode.
    """
    builders = {"bridge": build_bridge, "hooked": build_hooked}
    if backend not in builders:
        raise InputError(f"Unknown `backend` {backend!r}. Choose bridge or hooked.")
    selected_device = select_device(device, n_devices)
    weight_dtype = parse_dtype(dtype)
    if isinstance(name, Checkpoint):
        checkpoint = name
    else:
        checkpoint = open_checkpoint(name, revision, trust_remote_code, tokenizer=tokenizer, lora_base=lora_base)
    model = builders[backend](checkpoint, weight_dtype, selected_device, n_devices).eval()
    state = get_state(model)
    state.checkpoint = checkpoint
    if backend == "hooked":
        state.loaded_checksum = compute_checksum(model.parameters())
    return model


@dataclass(frozen=True)
class LazyModel:
    """A checkpoint that loads when `model` is read. Nothing else keeps the model, so another can take its memory.

    Attributes:
        checkpoint: What to load.
        device: As in `load_model`.
        n_devices: As in `load_model`.
        dtype: As in `load_model`.
        backend: As in `load_model`.
    """

    checkpoint: Checkpoint
    device: str | torch.device | None = None
    n_devices: int = 1
    dtype: str | torch.dtype = "float32"
    backend: str = "bridge"

    @cached_property
    def model(self) -> Model:
        """The loaded model."""
        gc.collect()  # a bridge has reference cycles, so an unused one is not freed at once
        return load_model(
            self.checkpoint, device=self.device, n_devices=self.n_devices, dtype=self.dtype, backend=self.backend
        )

    def replace_with(self, other: Checkpoint) -> Model:
        """Release this model, and load `other` with the same options."""
        vars(self).pop("model", None)
        return replace(self, checkpoint=other).model


def resolve_model(model: Model | LazyModel) -> Model:
    """Return the loaded model."""
    return model.model if isinstance(model, LazyModel) else model


def get_checkpoint(model: Model | Checkpoint | LazyModel) -> Checkpoint:
    """Return where a model came from, without loading weights."""
    if isinstance(model, LazyModel):
        return model.checkpoint
    if isinstance(model, Checkpoint):
        return model
    if not hasattr(model, "hook_dict"):
        raise InputError(f"Expected a TransformerLens model, not a {type(model).__name__}. Get one from `load_model`.")
    state = get_state(model)
    if state.checkpoint is None:
        state.checkpoint = infer_checkpoint(model)
    return state.checkpoint


def count_layers(model: Model | LazyModel) -> int:
    """Return the number of blocks, without loading weights."""
    if isinstance(model, LazyModel):
        return model.checkpoint.config.get_text_config().num_hidden_layers
    return model.cfg.n_layers


def open_base(base: str | Path | Checkpoint | Model, model: Model | LazyModel) -> Checkpoint | Model:
    """Return `base` if it is loaded, or else its checkpoint, once that is known to be comparable with `model`."""
    if not isinstance(base, str | Path | Checkpoint):
        return base
    base_checkpoint = base if isinstance(base, Checkpoint) else open_checkpoint(base)
    if not base_checkpoint.on_disk:
        raise InputError("The base model cannot be reloaded. Pass the model itself as `base`.")
    checkpoint = get_checkpoint(model)
    if checkpoint.config is not None:
        check_same_shape(checkpoint, base_checkpoint)
    return base_checkpoint


def load_base_model(base: str | Path | Checkpoint | Model, model: Model | LazyModel) -> Model:
    """Return `base` loaded, with the dtype and devices of `model`. A `LazyModel` is released first."""
    opened = open_base(base, model)
    if not isinstance(opened, Checkpoint):
        return opened
    if isinstance(model, LazyModel):
        return model.replace_with(opened)
    weight = next(model.parameters())
    device_count = count_devices(model)
    return load_model(
        opened, dtype=weight.dtype, device=weight.device if device_count == 1 else None, n_devices=device_count
    )


def count_devices(model: Model) -> int:
    """Return the number of devices that the weights are on."""
    return len({parameter.device for parameter in model.parameters()})


def create_formatter(model: Model | Checkpoint | LazyModel, template: str | None = None) -> PromptFormatter:
    """Create the model's formatter. The default template is the one it was trained with, else its chat template."""
    checkpoint = get_checkpoint(model)
    eos_token_ids = checkpoint.eos_token_ids
    if isinstance(model, Checkpoint | LazyModel):
        context_length = getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None)
    else:
        context_length = model.cfg.n_ctx
        eos_token_ids += list_eos_token_ids(getattr(get_hf_model(model), "generation_config", None))
    return PromptFormatter(
        checkpoint.tokenizer, template or checkpoint.template, context_length, eos_token_ids, checkpoint.token_counts
    )
