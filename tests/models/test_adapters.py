"""LoRA adapters, hub revisions and quantized checkpoints, against peft and transformers."""

import json
import shutil

import httpx2
import huggingface_hub
import pytest
import torch
from peft import LoraConfig, get_peft_model

import interp_unlearn as iu
from helpers.models import assert_close
from helpers.small_models import FORGET, RETAIN, SMALL_MODEL, load_plain_model, save_small_model
from interp_unlearn.models.checkpoints import Checkpoint

pytestmark = pytest.mark.model

TOKENS = torch.tensor([[5, 6, 7, 8]])
OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


def save_adapter(base, directory, scale=0.1, **settings):
    torch.manual_seed(0)
    adapted = get_peft_model(load_plain_model(base), LoraConfig(**{"target_modules": ["q_proj"]} | settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += scale * torch.randn_like(parameter)
    adapted.save_pretrained(directory)
    return adapted.eval()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [5, 12]},
        {"use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_on_tied_embeddings_gives_pefts_logits_also_after_training(tmp_path, settings):
    expected = save_adapter(SMALL_MODEL, tmp_path / "lora", **settings)(TOKENS).logits
    assert not torch.allclose(load_plain_model(SMALL_MODEL)(TOKENS).logits, expected, atol=1e-2)
    assert_close(iu.load_model(tmp_path / "lora")(TOKENS), expected, atol=1e-3, rtol=1e-3)
    iu.unlearn(tmp_path / "lora", FORGET, retain=RETAIN, out=tmp_path / "out", epochs=1, lr=1e-9)
    assert_close(load_plain_model(tmp_path / "out")(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)


def test_a_merge_that_would_round_the_update_away_is_refused(tmp_path):
    save_adapter(SMALL_MODEL, tmp_path / "small", scale=1e-4)
    with pytest.raises(iu.InputError, match="would round away .* float32"):
        iu.load_model(tmp_path / "small", dtype="bfloat16")
    expected = save_adapter(SMALL_MODEL, tmp_path / "large")(TOKENS).logits
    assert_close(iu.load_model(tmp_path / "large", dtype="bfloat16")(TOKENS).float(), expected, atol=0.5, rtol=0.1)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_adapter_trains_and_relearns_with_gradients_disabled(tmp_path, context):
    expected = save_adapter(SMALL_MODEL, tmp_path / "lora", scale=0.01)(TOKENS).logits
    model = iu.load_model(tmp_path / "lora")
    with context():
        iu.unlearn(tmp_path / "lora", FORGET, retain=RETAIN, out=tmp_path / "out", epochs=1, lr=1e-2)
        outcome = iu.probe(model, FORGET, probes=[iu.probes.Relearn(lr=0.1)])["relearn"]
    assert not torch.allclose(load_plain_model(tmp_path / "out")(TOKENS).logits, expected, atol=1e-2)
    assert outcome.score < outcome.controls["before tuning"]


@pytest.fixture
def hub_repository(tmp_path, monkeypatch):
    """An offline hub cache in which lab/model has two commits, with `main` at the new one."""
    repository = tmp_path / "hub/models--lab--model"
    shutil.copytree(SMALL_MODEL, repository / "snapshots" / OLD_COMMIT)
    shutil.copytree(SMALL_MODEL, repository / "snapshots" / NEW_COMMIT)
    changed = load_plain_model(SMALL_MODEL)
    changed.model.norm.weight.data *= 2
    changed.save_pretrained(repository / "snapshots" / NEW_COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(NEW_COMMIT)
    (repository / "refs/v1").write_text(OLD_COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository


def test_an_adapter_loads_the_base_revision_that_it_pins(hub_repository, tmp_path):
    expected = save_adapter(SMALL_MODEL, tmp_path / "lora")(TOKENS).logits
    update_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path="lab/model")
    assert not torch.allclose(iu.load_model(tmp_path / "lora")(TOKENS).cpu(), expected, atol=0.1)
    update_json(tmp_path / "lora/adapter_config.json", revision="v1")
    assert_close(iu.load_model(tmp_path / "lora")(TOKENS), expected, atol=1e-3, rtol=1e-3)


def test_a_hub_models_commit_is_recorded_and_decides_a_studys_reuse(hub_repository, tmp_path):
    assert iu.sweep(iu.load_model("lab/model", revision="v1"), FORGET).provenance.revision == OLD_COMMIT
    (tmp_path / "grid.toml").write_text(f"models = 'lab/model'\nconcepts = '{FORGET}'")
    reused_counts = []
    for commit in (NEW_COMMIT, NEW_COMMIT, OLD_COMMIT):
        (hub_repository / "refs/main").write_text(commit)
        study = iu.study(tmp_path / "grid.toml", out=tmp_path / "study")
        record = json.loads((study.folder / "cells" / study.results.folder[0] / "audit.json").read_text())
        assert record["revision"] == commit
        reused_counts.append(study.reused)
    assert reused_counts == [0, 1, 0]


@pytest.mark.pretrained
def test_a_cached_hub_model_is_resolved_once(monkeypatch):
    iu.load_model("distilbert/distilgpt2")
    urls = []
    send = httpx2.Client.send

    def record_request(client, request, **options):
        urls.append(str(request.url))
        return send(client, request, **options)

    monkeypatch.setattr(httpx2.Client, "send", record_request)
    iu.load_model("distilbert/distilgpt2")
    assert sum("/main" in url or url.endswith("distilgpt2") for url in urls) <= 1, urls


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq"])
def test_quantized_weights_are_refused_where_they_cannot_work(tmp_path, monkeypatch, method):
    directory = save_small_model("llama", tmp_path / "model")
    save_adapter(directory, tmp_path / "lora")
    settings = {"load_in_4bit": True} if method == "bitsandbytes" else {"bits": 4}
    update_json(directory / "config.json", quantization_config={"quant_method": method} | settings)
    with pytest.raises(iu.InputError, match="Cannot load the model"):  # the method's library is not installed
        iu.load_model(directory)
    monkeypatch.setattr(Checkpoint, "load", None)
    with pytest.raises(iu.InputError, match=rf"Training needs full-precision weights.*\({method}\)"):
        iu.unlearn(directory, FORGET, out=tmp_path / "out")
    with pytest.raises(iu.InputError, match="Merging an adapter needs full-precision"):
        iu.load_model(tmp_path / "lora")
