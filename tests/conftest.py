"""Tiny models of real architectures, with random weights and GPT-2's tokenizer."""

import os
from functools import cache

import pytest
import torch
import transformers
from hypothesis import settings

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS, RETAIN_FACTS
from helpers.models import ARCHITECTURES, BACKENDS, SMOL, TEMPLATE, TINY_SHAPE, load_gpt2_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Two test processes with a thread each beat one with two. Subprocesses and notebooks inherit the setting.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Ray reads these on import. The second keeps its clusters on loopback.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(scope="session")
def save_tiny_model(tmp_path_factory):
    @cache
    def save_model(architecture="llama", **changes):
        torch.manual_seed(0)
        options = TINY_SHAPE | ARCHITECTURES[architecture] | {"initializer_range": 0.2} | changes
        ends = {"bos_token_id": 50256, "eos_token_id": 50256}
        config = transformers.AutoConfig.for_model(architecture, vocab_size=50257, **ends, **options)
        directory = tmp_path_factory.mktemp("model")
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        load_gpt2_tokenizer().save_pretrained(directory)
        return directory

    return save_model


@pytest.fixture(scope="session")
def load_tiny_model(save_tiny_model):
    return cache(
        lambda architecture="llama", backend="bridge": iu.load_model(save_tiny_model(architecture), backend=backend)
    )


@pytest.fixture(params=BACKENDS)
def model(request, load_tiny_model):
    return load_tiny_model("llama", request.param)


@pytest.fixture(scope="session")
def smol():
    return iu.load_model(SMOL)


@pytest.fixture
def questions():
    return iu.load_questions("invented_authors")[:12]


@pytest.fixture(scope="session")
def finetuned_directory(save_tiny_model, tmp_path_factory):
    """A tiny model that has learned FORGET_FACTS and RETAIN_FACTS."""
    start = save_tiny_model("llama", hidden_size=64, intermediate_size=256, initializer_range=0.02)
    out = tmp_path_factory.mktemp("taught")
    iu.unlearn(
        start,
        FORGET_FACTS + RETAIN_FACTS,
        out=out,
        method="finetune",
        template=TEMPLATE,
        lr=4e-3,
        stop_at=1,
        epochs=200,
        batch_size=16,
    )
    return out
