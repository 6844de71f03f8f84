"""Convert a transformers checkpoint to either TransformerLens class."""

import copy
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch

from interp_unlearn.errors import InputError
from interp_unlearn.files import write_json
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.verification import compute_probe_logits, is_same_function

# HookedTransformer knows Gemma-2's configurations by name only. These are the names by width.
_GEMMA2_NAMES = {2304: "google/gemma-2-2b", 3584: "google/gemma-2-9b", 4608: "google/gemma-2-27b"}


def build_bridge(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, n_devices: int) -> Model:
    """Build a `TransformerBridge`. Raise `InputError` if its logits differ from those of transformers."""
    # `boot_transformers` would run `pip install torchvision` for a model with a vision tower.
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    layer_types = getattr(checkpoint.config.get_text_config(), "layer_types", None) or ()
    if "linear_attention" in layer_types and version("transformer-lens").startswith("3."):
        # Its bridge calls an attribute that transformers no longer has, in passes without a cache.
        raise InputError(
            f"The linear attention of {checkpoint.config.model_type} models needs TransformerLens 4. "
            "Install this package without its [hooked] extra."
        )
    hf_model = checkpoint.load(dtype, device, n_devices, attn_implementation="eager")
    architecture = type(hf_model).__name__
    expected_logits = compute_probe_logits(hf_model)
    try:
        bridge = build_bridge_from_module(
            hf_model,
            architecture,
            hf_config=copy.deepcopy(hf_model.config),
            tokenizer=copy.deepcopy(checkpoint.tokenizer),
            model_name=checkpoint.lora_base or checkpoint.name,
        ).eval()
        logits = compute_probe_logits(bridge)
    except (ValueError, NotImplementedError, ImportError) as error:
        cause = str(error).splitlines()[0][:200]
        raise InputError(f"TransformerLens cannot run {checkpoint.name}, a {architecture}: {cause}") from error
    if not is_same_function(logits, expected_logits, dtype):
        raise InputError(f"TransformerLens does not reproduce the logits of {checkpoint.name}, a {architecture}.")
    return cast(Model, bridge)


def build_hooked(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, n_devices: int) -> Model:
    """Build a `HookedTransformer` with unprocessed weights. Raise `InputError` if its logits differ."""
    if not version("transformer-lens").startswith("3."):
        raise InputError("The hooked backend needs TransformerLens 3. Install this package's [hooked] extra.")
    checkpoint.check_unquantized("The hooked backend")
    transformer_lens: Any = import_module("transformer_lens")  # release 4, which mypy reads, lacks these names
    loading_from_pretrained = import_module("transformer_lens.loading_from_pretrained")

    hf_model = checkpoint.load(dtype, torch.device("cpu"), attn_implementation="eager")
    config = hf_model.config
    # TransformerLens 3.9 looks for these settings where older configurations kept them.
    settings = config.to_diff_dict() | {
        "architectures": [type(hf_model).__name__],
        "n_ctx": config.max_position_embeddings,
    }
    if config.model_type == "phi":
        # Phi's own class would drop this one on reading. GPT-2's keeps whatever it is given.
        rope: Any = settings.pop("rope_parameters")
        settings |= {
            "model_type": "gpt2",
            "rope_theta": rope["rope_theta"],
            "partial_rotary_factor": rope["partial_rotary_factor"],
        }
    # `from_pretrained` takes only the names on its list, but its parts take a directory with any config.
    with tempfile.TemporaryDirectory() as directory:
        write_json(Path(directory, "config.json"), settings)
        model_name = _GEMMA2_NAMES.get(config.hidden_size, directory) if config.model_type == "gemma2" else directory
        try:
            cfg = loading_from_pretrained.get_pretrained_model_config(
                model_name, hf_cfg=config.to_dict(), device="cpu", dtype=dtype
            )
            weights = loading_from_pretrained.get_pretrained_state_dict(directory, cfg, hf_model, dtype=dtype)
        except (NotImplementedError, ValueError) as error:
            raise InputError(f"HookedTransformer cannot load {checkpoint.name}. Use the bridge backend.") from error
    cfg.model_name = checkpoint.name
    model = transformer_lens.HookedTransformer(cfg, copy.deepcopy(checkpoint.tokenizer), move_to_device=False)
    unprocessed = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    model.load_and_process_state_dict(weights, **dict.fromkeys(unprocessed, False))
    if not is_same_function(compute_probe_logits(model), compute_probe_logits(hf_model), dtype):
        raise InputError(
            f"HookedTransformer does not reproduce the logits of {checkpoint.name}. Use the bridge backend."
        )
    assign_block_devices(model, device, n_devices)
    return model


def assign_block_devices(model: Model, device: torch.device, n_devices: int) -> None:
    """Put each block where `HookedTransformer` sends its input. Its own placement goes by free memory."""
    get_device_for_block_index = import_module("transformer_lens.utilities.multi_gpu").get_device_for_block_index
    model.cfg.device = str(device)
    model.cfg.n_devices = n_devices
    devices = [get_device_for_block_index(index, model.cfg) for index in range(model.cfg.n_layers)]
    for name, module in model.named_children():
        if name != "blocks":
            module.to(devices[-1] if name in ("ln_final", "unembed") else devices[0])
    for block, block_device in zip(model.blocks, devices, strict=True):
        block.to(block_device)
