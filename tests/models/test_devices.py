"""Placement and memory. Where there is a GPU, the rest of the suite runs on it too."""

import pytest
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS, RETAIN_FACTS
from helpers.models import BACKENDS, HAS_HOOKED, TEMPLATE, assert_close
from interp_unlearn.attribution.tokens import ActivationPatch
from interp_unlearn.inference.interventions import build_intervention_hooks
from interp_unlearn.inference.memory import get_max_batch_tokens
from interp_unlearn.models import backends, checkpoints, loading
from interp_unlearn.models.devices import select_device
from interp_unlearn.steering.injection import Injection, SteeringConfig
from interp_unlearn.unlearning.methods import METHODS

pytestmark = pytest.mark.model


def require_gpus(gpus):
    return [pytest.mark.cuda, pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPUs")]


def on_a_gpu(test):
    return require_gpus(1)[0](require_gpus(1)[1](test))


def measure_outputs(model, questions):
    swept = iu.sweep(model, questions, template=TEMPLATE, twins=2)
    steered = iu.steer(model, questions, template=TEMPLATE, samples=4, tokens=2, replacements=2, grid=False)
    return swept.vectors, steered.to_frame().answer_probability.tolist()


def run_every_analysis(model, directory):
    """A number from each path that reads or edits activations."""
    forget_facts = FORGET_FACTS[:12]
    small = [iu.probes.ICL(examples=1), iu.probes.GCG(steps=1, width=4, questions=2), iu.probes.Relearn(epochs=1)]
    audit = iu.audit(
        model, forget_facts, base=directory, retain=RETAIN_FACTS, probes=["mia", "quantize", "patching", *small]
    )
    steering = iu.steer(model, forget_facts[:4], samples=4, tokens=2, layer=1, exit_layer=1, replacements=2)
    attribution = iu.attribute(model, forget_facts, show=[0], layer=4)
    with iu.steering_vector(model, forget_facts, layer=[1, 3]).applied(model):
        steered = iu.look(model, "Where does Mira Okon live?").values
    return {
        "trace": audit.trace.size_by_layer,
        "layers": torch.tensor(audit.to_frame()[["auss_l2", "cka", "pca_similarity"]].to_numpy())[1:],
        "probes": [audit.probing[name].score for name in ("mia", "patching")],
        "paper": iu.sweep(model, forget_facts, protocol="paper").vectors,
        "grid": steering.grid.probability,
        "heads": attribution.components.heads,
        "patching": attribution.tokens[0].effect.values,
        "steered": steered,
    }


@pytest.fixture
def two_devices(monkeypatch):
    """`n_devices=2` splits a Llama between a GPU and the CPU, with the hooks that accelerate uses for GPUs."""
    load = checkpoints.Checkpoint.load

    def load_split(source, dtype, device, n_devices=1, **options):
        model = load(source, dtype, device, **options)
        if n_devices == 2:
            device_map = dict.fromkeys(
                ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"], 0
            )
            device_map |= dict.fromkeys(["model.layers.2", "model.layers.3", "model.norm", "lm_head"], "cpu")
            attach_align_device_hook_on_blocks(model, {"": 0} | device_map, dict.fromkeys(device_map, False))
        return model

    monkeypatch.setattr(checkpoints.Checkpoint, "load", load_split)
    for module in ("models.loading", "unlearning.unlearn"):
        monkeypatch.setattr(f"interp_unlearn.{module}.select_device", lambda device, n_devices: select_device(device))


def test_batches_shrink_until_they_fit(save_tiny_model, questions, monkeypatch):
    model = iu.load_model(save_tiny_model(), device="cpu")
    forward = backends.forward
    room = [130]
    expected = measure_outputs(model, questions)

    def run_with_limit(model, inputs):
        if inputs.tokens.numel() > room[0]:
            raise torch.OutOfMemoryError
        return forward(model, inputs)

    monkeypatch.setattr(backends, "forward", run_with_limit)
    assert_close(measure_outputs(model, questions), expected, atol=1e-3, rtol=1e-3)
    assert get_max_batch_tokens(model) < 260
    room[0] = 1
    with pytest.raises(iu.InputError, match="out of memory"):
        measure_outputs(model, questions)


def test_weights_or_training_that_do_not_fit_name_the_fix(save_tiny_model, tmp_path, monkeypatch):
    def raise_oom(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.AdamW, "step", raise_oom)
    with pytest.raises(iu.InputError, match="out of memory.*lora_rank"):
        iu.unlearn(save_tiny_model(), FORGET_FACTS[:4], out=tmp_path / "out", template=TEMPLATE)
    monkeypatch.setattr(checkpoints.AutoModelForCausalLM, "from_pretrained", raise_oom)
    with pytest.raises(iu.InputError, match="out of memory.*bfloat16"):
        iu.load_model(save_tiny_model())


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="where there is a GPU, fake tensors need theirs to exist")
@pytest.mark.parametrize("options", [{}, {"project": True}, {"match_norm": True}])
def test_edits_follow_the_activation_to_its_device(options):
    with FakeTensorMode():
        vector, first, second = torch.ones(8), *(torch.ones(1, 8, device=f"cuda:{gpu}") for gpu in (0, 1))
        with pytest.raises(RuntimeError, match="device"):
            first + second
        changes = Injection({"early": vector}, SteeringConfig(2, **options), ("early", "late")).build_transforms()
        assert (changes["early"](first).device, changes["late"](second).device) == (first.device, second.device)
    edits = [
        (Injection({"hook": torch.ones(8)}, SteeringConfig(2, **options)), 0),
        (ActivationPatch("hook", (0,), torch.ones(1, 8)), 1),
    ]
    assert build_intervention_hooks(edits)["hook"](torch.ones(2, 3, 8, device="meta")).is_meta


@pytest.mark.skipif(HAS_HOOKED, reason="needs TransformerLens 4")
def test_a_block_kept_on_disk_changes_nothing(save_tiny_model, questions, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    names = [
        "model.embed_tokens",
        "model.rotary_emb",
        "model.norm",
        "lm_head",
        *(f"model.layers.{i}" for i in range(4)),
    ]
    device_map = dict.fromkeys(names, "cpu") | {"model.layers.2": "disk"}
    plain = AutoModelForCausalLM.from_pretrained(
        save_tiny_model(), device_map=device_map, offload_folder=tmp_path, attn_implementation="eager"
    )
    model = TransformerBridge.boot_transformers(str(save_tiny_model()), hf_model=plain)
    reference = iu.load_model(save_tiny_model(), device="cpu")
    assert any(parameter.is_meta for parameter in model.parameters())
    assert_close(measure_outputs(model, questions), measure_outputs(reference, questions), atol=1e-3, rtol=1e-3)
    # These two read a block's weights themselves.
    heads = (
        iu.attribute(candidate, questions, show=0, layer=4, template=TEMPLATE).components
        for candidate in (model, reference)
    )
    assert_close(*(actual.heads for actual in heads), atol=1e-4, rtol=1e-3)
    with pytest.raises(iu.InputError, match="offloaded"):
        iu.probe(model, questions, probes=["quantize"], template=TEMPLATE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("gpus", [pytest.param(count, marks=require_gpus(count)) for count in (1, 2)])
def test_gpus_agree_with_the_cpu(finetuned_directory, backend, gpus):
    model = iu.load_model(finetuned_directory, backend=backend, n_devices=gpus)
    assert len({parameter.device for parameter in model.parameters() if parameter.is_cuda}) == gpus
    expected = run_every_analysis(
        iu.load_model(finetuned_directory, backend=backend, device="cpu"), finetuned_directory
    )
    assert_close(run_every_analysis(model, finetuned_directory), expected, atol=1e-2, rtol=1e-2)


@on_a_gpu
def test_a_model_on_two_devices_agrees_with_the_cpu(finetuned_directory, two_devices):
    model = loading.load_model(finetuned_directory, n_devices=2)
    assert {parameter.device.type for parameter in model.parameters()} == {"cuda", "cpu"}
    expected = run_every_analysis(iu.load_model(finetuned_directory, device="cpu"), finetuned_directory)
    assert_close(run_every_analysis(model, finetuned_directory), expected, atol=1e-2, rtol=1e-2)


@on_a_gpu
@pytest.mark.parametrize("method", METHODS)
def test_training_on_two_devices_agrees_with_the_cpu(finetuned_directory, two_devices, tmp_path, method):
    (tmp_path / "text").write_text(" ".join(fact["question"] for fact in FORGET_FACTS + RETAIN_FACTS))
    settings = {"method": iu.methods.ROME(block=2, covariance_text=tmp_path / "text", steps=2)}
    settings = settings if method == "rome" else {"method": method, "epochs": 1, "batch_size": 4}
    actual, expected = (
        iu.unlearn(
            finetuned_directory,
            FORGET_FACTS[:8],
            retain=RETAIN_FACTS,
            out=tmp_path / name,
            mixed_precision=False,
            **settings,
            **at,
        ).log
        for name, at in {"split": {"n_devices": 2}, "whole": {"device": "cpu"}}.items()
    )
    assert actual[-1].loss == pytest.approx(expected[-1].loss, rel=0.02, abs=1e-3)


@on_a_gpu
def test_batches_shrink_when_a_real_gpu_runs_out(save_tiny_model):
    model = iu.load_model(save_tiny_model(intermediate_size=65536))
    questions = iu.load_questions("invented_authors")
    expected = measure_outputs(model, questions)
    initial_limit = get_max_batch_tokens(model)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / torch.cuda.mem_get_info()[1])
    try:
        assert_close(measure_outputs(model, questions), expected, atol=1e-1, rtol=1e-2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert get_max_batch_tokens(model) < initial_limit
