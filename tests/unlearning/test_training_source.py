"""What is trained is what the user holds, and what is saved is what was measured."""

import copy
import json
import shutil

import pytest
import torch

import interp_unlearn as iu
from helpers.models import HAS_HOOKED, assert_close
from helpers.small_models import FORGET, RETAIN, SMALL_MODEL, load_plain_model, save_small_model
from interp_unlearn.models.checkpoints import Checkpoint

TOKENS = torch.tensor([[5, 6, 7, 8]])


@pytest.mark.model
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "phi3", "gemma3", "qwen3_moe"])
def test_training_starts_from_the_weights_in_memory(architecture, tmp_path):
    model = iu.load_model(save_small_model(architecture, tmp_path / "model"))
    unedited_logits = model(TOKENS)
    with torch.no_grad():
        for name, parameter in model.blocks[1].named_parameters():
            parameter += 0.2 * torch.randn(parameter.shape).to(parameter) * (".k." not in name)
    expected = model(TOKENS)
    assert not torch.allclose(expected, unedited_logits, atol=1e-2)
    iu.unlearn(model, FORGET, retain=RETAIN, out=tmp_path / "out", epochs=1, lr=1e-9)
    assert_close(load_plain_model(tmp_path / "out")(TOKENS).logits, expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(model(TOKENS), expected)


@pytest.mark.model
def test_relearning_recovers_nothing_from_a_zeroed_model():
    model = iu.load_model(SMALL_MODEL)
    probes = [iu.probes.Relearn(lr=1e-6, epochs=1)]
    assert iu.probe(model, FORGET, probes=probes)["relearn"].score == 1
    for parameter in model.blocks.parameters():
        parameter.data.zero_()
    assert iu.probe(model, FORGET, probes=probes)["relearn"].score == 0


@pytest.mark.model
@pytest.mark.skipif(not HAS_HOOKED, reason="needs TransformerLens 3")
def test_an_edited_hooked_transformer_is_refused(tmp_path):
    model = iu.load_model(SMALL_MODEL, backend="hooked")
    assert iu.unlearn(model, FORGET, retain=RETAIN, out=tmp_path / "first", epochs=1).log[0].forget_accuracy == 1
    model.blocks[0].mlp.W_out.data.zero_()
    with pytest.raises(iu.InputError, match="weights were edited"):
        iu.unlearn(model, FORGET, out=tmp_path / "second")


def test_a_model_that_overflows_to_disk_is_refused_before_training(tmp_path, monkeypatch):
    modules = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0", "model.layers.2"]
    device_map = dict.fromkeys(modules, "cpu") | {"model.layers.1": "disk"}
    offloaded = load_plain_model(SMALL_MODEL, device_map=device_map, offload_folder=tmp_path / "offload")
    monkeypatch.setattr(Checkpoint, "load", lambda *arguments: offloaded)
    with pytest.raises(iu.InputError, match="offloaded weights cannot be trained"):
        iu.unlearn(SMALL_MODEL, FORGET, out=tmp_path / "out", on_check=pytest.fail)


@pytest.mark.parametrize("method", ["ga", "graddiff", "npo-kl", "simnpo", "rmu", "whp", "finetune"])
def test_an_update_does_not_depend_on_how_it_is_split_into_passes(method, tmp_path, monkeypatch):
    def extend_answers(path):
        records = json.loads(path.read_text())[:4]
        return [record | {"answer": record["answer"] + " or Rome" * index} for index, record in enumerate(records)]

    gradients = []
    step = torch.optim.AdamW.step

    def record_gradient(optimizer):
        gradients.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", record_gradient)
    options = {"retain": extend_answers(RETAIN), "method": method, "epochs": 2, "lr": 1e-3, "mixed_precision": False}
    for size in (4, 1):
        out = tmp_path / str(size)
        iu.unlearn(SMALL_MODEL, extend_answers(FORGET), out=out, batch_size=size, accumulate=4 // size, **options)
    unsplit, split = torch.stack(gradients).chunk(2)
    assert (unsplit - split).norm() < 5e-3 * unsplit.norm()


def test_a_bfloat16_lora_run_saves_its_whole_update(tmp_path):
    class RecordingLoss:
        def loss(self, step):
            self.model = step.forget.reference.network.model
            return -step.forget.nll

    def record_update(check):
        if check.update:
            layer = copy.deepcopy(method.model.model.layers[0].mlp.down_proj)
            updates.append(layer.float().get_delta_weight("default").cpu())

    method = RecordingLoss()
    updates = []
    options = {"dtype": "bfloat16", "lora_rank": 2, "epochs": 1, "lr": 1e-4, "on_check": record_update}
    iu.unlearn(SMALL_MODEL, FORGET, out=tmp_path, method=method, **options)
    initial = load_plain_model(SMALL_MODEL, dtype=torch.bfloat16).model.layers[0].mlp.down_proj.weight
    saved_update = load_plain_model(tmp_path).model.layers[0].mlp.down_proj.weight - initial.float()
    assert (saved_update - updates[-1]).norm() < 0.01 * updates[-1].norm()


def test_a_generation_config_that_transformers_would_not_save_is_kept(tmp_path):
    shutil.copytree(SMALL_MODEL, tmp_path / "model")
    settings = {"temperature": 0.6, "do_sample": False, "eos_token_id": [0, 7]}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(settings))
    iu.unlearn(tmp_path / "model", FORGET, retain=RETAIN, out=tmp_path / "out", epochs=1)
    assert json.loads((tmp_path / "out/generation_config.json").read_text()).items() >= settings.items()
