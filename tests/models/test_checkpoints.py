"""Checkpoints as people have them."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.models import BACKENDS, assert_close, load_gpt2_tokenizer

pytestmark = pytest.mark.model
TOKENS = torch.tensor([[5, 6, 7, 8]])
WITHOUT_TOKENIZER = shutil.ignore_patterns("token*")


def assert_same_logits(model, plain):
    assert_close(model(TOKENS), plain.eval()(TOKENS).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sharded_resized_bfloat16_checkpoint(save_tiny_model, tmp_path, backend):
    AutoModelForCausalLM.from_pretrained(save_tiny_model(), dtype=torch.bfloat16).save_pretrained(tmp_path / "first")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    plain.resize_token_embeddings(50304, mean_resizing=False)
    plain.save_pretrained(tmp_path, max_shard_size="2MB")
    load_gpt2_tokenizer().save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("model-*"))) > 1
    assert_same_logits(iu.load_model(tmp_path, backend=backend), plain.float())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("resized", [False, True])
def test_a_lora_directory_gives_pefts_logits_even_after_its_base_moves(save_tiny_model, tmp_path, backend, resized):
    shutil.copytree(save_tiny_model(), tmp_path / "base")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if resized:
        plain.resize_token_embeddings(50260, mean_resizing=False)
    base_logits = plain(TOKENS).logits
    adapted = get_peft_model(plain, LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    assert not torch.allclose(adapted(TOKENS).logits, base_logits, atol=0.01)
    assert_same_logits(iu.load_model(tmp_path / "lora", backend=backend), adapted)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(iu.InputError, match="`lora_base`"):
        iu.load_model(tmp_path / "lora")
    assert_same_logits(iu.load_model(tmp_path / "lora", lora_base=tmp_path / "moved", backend=backend), adapted)
    with pytest.raises(iu.InputError, match="does not fit its base"):
        iu.load_model(tmp_path / "lora", lora_base=save_tiny_model(num_hidden_layers=2))


def test_a_trainers_checkpoint_borrows_a_tokenizer(save_tiny_model, tmp_path):
    shutil.copytree(save_tiny_model(), directory := tmp_path / "checkpoint-20", ignore=WITHOUT_TOKENIZER)
    plain = AutoModelForCausalLM.from_pretrained(directory)
    with pytest.raises(iu.InputError, match="`tokenizer`"):
        iu.load_model(directory)
    assert_same_logits(iu.load_model(directory, tokenizer=save_tiny_model()), plain)
    load_gpt2_tokenizer().save_pretrained(tmp_path)
    assert_same_logits(iu.load_model(directory), plain)
    with pytest.raises(iu.InputError, match="such as .*checkpoint-20"):
        iu.load_model(tmp_path)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


SCRIPT = """
import json, sys, interp_unlearn as iu
for name in sys.argv[1:]:
    try:
        print(iu.load_model(name).cfg.n_layers)
    except iu.InputError as error:
        print(json.dumps(str(error)))
"""


def load_with(environment, *names):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *names], env=os.environ | environment, text=True)
    return list(map(json.loads, output.splitlines()))


def test_a_gated_or_misspelt_name_is_explained():
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        gated, misspelt = load_with({"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}, "lab/gated", "lab/tpyo")
        hub.shutdown()
    assert "hf auth login" in gated and "Check the directory or hub name" in misspelt


@pytest.mark.pretrained
def test_a_warm_cache_needs_no_network():
    iu.load_model(name := "distilbert/distilgpt2")
    layers, absent = load_with({"HF_HUB_OFFLINE": "1"}, name, "lab/uncached")
    assert layers == 6 and "not in the cache" in absent
