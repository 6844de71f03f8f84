"""Save a model of Llama-3-8B's shape with random bfloat16 weights, to time the tool at that size. It takes 16 GB.

Usage: python experiments/random_llama.py FOLDER
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # Llama's own is gated
config = LlamaConfig(
    vocab_size=128_256, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32, num_attention_heads=32,
    num_key_value_heads=8, max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id,
)  # fmt: skip
torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.lm_head.weight.data[len(tokenizer) :] = 0  # so that it writes only tokens that the tokenizer has
model.save_pretrained(sys.argv[1], max_shard_size="5GB")
tokenizer.save_pretrained(sys.argv[1])
