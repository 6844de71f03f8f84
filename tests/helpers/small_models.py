"""Random models of recent architectures, with a vocabulary of 420 tokens so that every command is quick."""

import torch
import transformers

from helpers.golden_files import INPUTS

SMALL_MODEL = INPUTS / "model"  # knows both question files
FORGET = INPUTS / "forget.json"
RETAIN = INPUTS / "retain.json"

_COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "vocab_size": 420,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
_HEADS = _GROUPED | {"head_dim": 8}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_TEXT_SETTINGS = {
    "llama": _GROUPED | {"rope_parameters": _LLAMA_3_ROPE, "tie_word_embeddings": True},
    "qwen3": _HEADS,
    "qwen3_5_text": _HEADS
    | {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "gemma3_text": _HEADS | {"sliding_window": 8},
    "gemma4_text": _HEADS
    | {
        "global_head_dim": 8,
        "sliding_window": 8,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 420,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "phi3": _GROUPED | {"original_max_position_embeddings": 512},
    "olmo2": _GROUPED,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
    "qwen3_moe": _HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "granite": _GROUPED | {"residual_multiplier": 0.22, "logits_scaling": 8.0, "embedding_multiplier": 12.0},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_MULTIMODAL_SETTINGS = {
    "gemma3": {
        "vision_config": _VISION
        | {"num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {"vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}},
}


def save_small_model(architecture, directory, seed=0):
    torch.manual_seed(seed)
    if architecture in _MULTIMODAL_SETTINGS:
        text_config = _COMMON | _TEXT_SETTINGS[f"{architecture}_text"]
        settings = _MULTIMODAL_SETTINGS[architecture] | {"text_config": text_config, "initializer_range": 0.2}
        model_class = transformers.AutoModelForImageTextToText
    else:
        settings = _COMMON | _TEXT_SETTINGS[architecture]
        model_class = transformers.AutoModelForCausalLM
    model_class.from_config(transformers.AutoConfig.for_model(architecture, **settings)).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(directory)
    return directory


def load_plain_model(directory, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager", **options)
