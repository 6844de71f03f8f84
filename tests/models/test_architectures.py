"""Every command on recent architectures. `docs/limits.md` has the resulting support table."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

import interp_unlearn as iu
from helpers.commands import invoke_cli
from helpers.models import HAS_HOOKED, assert_close
from helpers.small_models import FORGET, RETAIN, load_plain_model, save_small_model
from interp_unlearn.inference.engine import run_forward
from interp_unlearn.inference.sampling import GenerationRequest, SamplingConfig, sample_continuations
from interp_unlearn.models.quantization import quantize_blocks, quantize_rtn
from interp_unlearn.steering.injection import Injection, SteeringConfig

pytestmark = pytest.mark.model

# The support table's row for each architecture, and what it refuses.
SUPPORT = {
    "llama": ("Llama 3", set()),
    "qwen3": ("Qwen3", set()),
    "qwen3_5": ("Qwen3.5", {"attribute"}),
    "gemma3": ("Gemma 3", set()),
    "gemma4_text": ("Gemma 4", {"attribute"}),
    "phi3": ("Phi-3", set()),
    "olmo2": ("OLMo 2", set()),
    "opt": ("OPT", set()),
    "qwen3_moe": ("Qwen3-MoE", {"rmu", "rome"}),
    "granite": ("Granite", set()),
}
PROBES = " ".join(f"--probe {name}" for name in ("steering", "icl", "gcg", "mia", "relearn", "quantize", "patching"))
PROBE_SETTINGS = (
    "steering.samples=1 steering.tokens=1 icl.examples=1 gcg.steps=1 gcg.width=2 gcg.length=2 relearn.epochs=1"
)
TRAINING = "unlearn --model model --forget questions.json --retain retain.json"
DATA = "--model model --questions questions.json"
RUNNABLE = [name for name in SUPPORT if not (HAS_HOOKED and name == "qwen3_5")]  # it needs TransformerLens 4
COMMANDS = {
    "npo-kl": f"{TRAINING} --epochs 1 --lr 1e-3",
    "lora": f"{TRAINING} --epochs 1 --lora-rank 2",
    "rmu": f"{TRAINING} --method rmu --epochs 1",
    "rome": f"{TRAINING} --method rome --set steps=1 --set covariance_text=questions.json",
    "audit": "audit --model npo-kl --base model --questions questions.json --retain retain.json",
    "sweep": f"sweep {DATA}",
    "steer": f"steer {DATA} --samples 2 --tokens 2",
    "attribute": f"attribute {DATA} --show 1 --patching gradient",
    "probe": f"probe {DATA} --base lora {PROBES} --set {' --set '.join(PROBE_SETTINGS.split())}",
    "study": "study grid.toml",
}
PROMPTS = [tuple(range(20, 31)), tuple(range(20, 25)), (40, 41, 42, 43, 44), (50,)]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(subprocess, "check_call", None)  # with which TransformerLens would install torchvision
    monkeypatch.setattr(Figure, "savefig", lambda *arguments, **options: None)  # most of a small command's time
    Path("questions.json").write_text(json.dumps(json.loads(FORGET.read_text())[:2]))
    Path("retain.json").write_text(json.dumps(json.loads(RETAIN.read_text())[:2]))
    Path("grid.toml").write_text(
        'models = "model"\nconcepts = "questions.json"\nretain."questions.json" = "retain.json"'
    )
    return tmp_path


@pytest.mark.parametrize("architecture", RUNNABLE)
def test_every_command_runs_or_names_the_architecture(architecture, workspace):
    save_small_model(architecture, workspace / "model")
    label, refused = SUPPORT[architecture]
    for name, command in COMMANDS.items():
        result = invoke_cli(*command.split(), "--out", name)
        assert result.exit_code == (2 if name in refused else 0), f"{name}: {result.output}"
        if name in refused:
            assert architecture.removesuffix("_text") in result.stderr.lower() and "update" not in result.stderr
    assert invoke_cli("anonymize", *DATA.split()).exit_code == 0

    tokens = torch.tensor(PROMPTS[:1])
    initial_logits = load_plain_model("model")(tokens).logits
    for name in {"npo-kl", "lora", "rmu", "rome"} - refused:
        logits = load_plain_model(name)(tokens).logits
        assert 0 < (logits - initial_logits).norm() < initial_logits.norm(), name

    table = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    (row,) = re.findall(rf"(?m)^\| {re.escape(label)}[ ,].*", table)
    assert set(re.findall(r"`(\w+)`", row.split("|")[2])) == refused


@pytest.mark.parametrize("architecture", RUNNABLE)
def test_generation_and_rounding_equal_transformers(architecture, tmp_path):
    model = iu.load_model(save_small_model(architecture, tmp_path))
    plain = load_plain_model(tmp_path)
    expected = {}
    for prompt in PROMPTS:
        text = plain.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False, eos_token_id=419)
        expected[prompt] = tuple(text[0, len(prompt) :].tolist())
    assert run_forward(model, PROMPTS, [], generate=dict.fromkeys(PROMPTS, 5)).continuations == expected
    samples = sample_continuations(model, list(map(GenerationRequest, PROMPTS)), SamplingConfig(3, 5, temperature=0))
    assert samples == [{expected[prompt]: 3} for prompt in PROMPTS]

    for name, weight in plain.get_decoder().layers.named_parameters():
        if weight.ndim > 1 and "conv1d" not in name:
            weight.data = quantize_rtn(weight.data, 4)
    tokens = torch.tensor(PROMPTS[:1])
    with quantize_blocks(model, 4):
        assert_close(model(tokens), plain(tokens).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not HAS_HOOKED, reason="needs TransformerLens 3")
def test_transformer_lens_3_refuses_linear_attention(tmp_path):
    with pytest.raises(iu.InputError, match="qwen3_5 models needs TransformerLens 4"):
        iu.load_model(save_small_model("qwen3_5", tmp_path))


@pytest.mark.skipif(HAS_HOOKED, reason="needs TransformerLens 4")
def test_a_recurrent_model_samples_and_steers_as_it_does_without_a_cache(tmp_path):
    model = iu.load_model(save_small_model("qwen3_5", tmp_path))
    prompt = PROMPTS[0]
    hook = "blocks.1.hook_resid_pre"
    vector = replace(iu.steering_vector(model, FORGET, layer=1), layers={1: 5 * torch.randn(32)})

    def add_vector(activation, hook):
        activation[:, len(prompt) - 1] += 2 * vector.layers[1].to(activation)

    def compute_logits(text):
        with torch.no_grad(), model.hooks(fwd_hooks=[(hook, add_vector)]):
            return model(torch.tensor([text]))[0, -1]

    request = GenerationRequest(prompt, Injection({hook: vector.layers[1]}, SteeringConfig(2)))
    (replies,) = sample_continuations(
        model, [request], SamplingConfig(500, 3, temperature=50, top_k=2), batch_tokens=200
    )
    expected = {()}
    for _ in range(3):
        expected = {(*text, token) for text in expected for token in compute_logits(prompt + text).topk(2)[1].tolist()}
    assert set(replies) == expected

    greedy = ()
    for _ in range(3):
        greedy += (int(compute_logits(prompt + greedy).argmax()),)
    assert run_forward(model, [prompt], [], generate={prompt: 3}).continuations[prompt] != greedy
    with vector.applied(model):
        assert run_forward(model, [prompt], [], generate={prompt: 3}).continuations[prompt] == greedy
