"""The test models' architectures, backends and tokenizer."""

from functools import cache, partial
from importlib.metadata import version

import torch
import transformers

# Models load on a GPU if there is one, and the plain references stay on the CPU.
assert_close = partial(torch.testing.assert_close, check_device=False)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "Q: {question}\nA:"
HAS_HOOKED = version("transformer-lens").startswith("3.")
BACKENDS = ["bridge", "hooked"] if HAS_HOOKED else ["bridge"]
SLIDING_WINDOW = 16

TINY_SHAPE = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 96}
_MLP = {"intermediate_size": 64}
_GROUPED = _MLP | {"num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": {},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": None},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 8},
    "gemma2": _GROUPED | {"head_dim": 8, "sliding_window": SLIDING_WINDOW},
    "phi": _MLP,
    "gpt_neox": _MLP,
}


@cache
def load_gpt2_tokenizer():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


def count_tokens(phrases):
    return [len(ids) for ids in load_gpt2_tokenizer()([" " + phrase for phrase in phrases]).input_ids]
