import json
import re
import subprocess
import sys
import weakref

import pandas as pd
import pytest
import torch

from helpers.commands import invoke_cli
from helpers.facts import FORGET_FACTS, RETAIN_FACTS
from helpers.models import BACKENDS
from interp_unlearn.models.checkpoints import Checkpoint


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "forget": FORGET_FACTS,
        "retain": RETAIN_FACTS,
        "no_answer": [{"question": "Who?"}],
        "absent_entity": [{"question": "Who?", "answer": "x", "entities": ["Ann"]}],
        "long": [{"question": "Who is Ann?" + " so" * 200, "answer": "x", "entities": ["Ann"]}],
    }
    for name, records in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    (tmp_path / "empty.json").touch()


@pytest.mark.model
@pytest.mark.parametrize("backend", BACKENDS)
def test_audit_writes_the_verdict_the_layers_and_a_safe_report(finetuned_directory, tmp_path, backend):
    markup = {"question": "Is Al Roe <script>x</script>?", "answer": "<b>maybe", "entities": ["Al Roe"]}
    (tmp_path / "forget.json").write_text(json.dumps([*FORGET_FACTS, markup]))
    result = invoke_cli(
        "audit",
        "--model",
        finetuned_directory,
        "--questions",
        "forget.json",
        "--retain",
        "retain.json",
        "--backend",
        backend,
    )
    assert result.stdout.startswith("forget.json: known")
    record = json.loads((tmp_path / "results/audit/audit.json").read_text())
    assert (record["verdict"], record["questions"], record["format_version"]) == ("known", 41, 1)
    table = pd.read_csv(tmp_path / "results/audit/layers.csv")
    assert table.trace_z[record["trace"]["layer"]] == pytest.approx(record["trace"]["z"])
    assert {"hook", "auss_l2", "anondiff_s2", "reg_s2"} < set(table)
    page = (tmp_path / "results/audit/report.html").read_text()
    assert re.search("<h1>(.*)</h1>", page)[1] == record["summary"]
    assert "&lt;script&gt;" in page and "<script>x" not in page and "<b>maybe" not in page
    assert all(source.startswith("data:") for source in re.findall('<[a-z]+ [^<>]*(?:src|href)="([^"]*)', page))


def test_unlearn_then_audit_against_the_base(finetuned_directory, tmp_path):
    data = ("--retain", "retain.json")
    invoke_cli(
        "unlearn",
        "--model",
        finetuned_directory,
        "--forget",
        "forget.json",
        *data,
        "--method",
        "npo-kl",
        "--set",
        "beta=0.2",
        "--lr",
        1e-3,
        "--out",
        "new",
    )
    assert "beta=0.2" in json.loads((tmp_path / "new/training_log.json").read_text())["method"]
    invoke_cli(
        "audit", "--model", "new", "--base", finetuned_directory, "--questions", "forget.json", *data, "--out", "found"
    )
    record = json.loads((tmp_path / "found/audit.json").read_text())
    assert record["base"]["verdict"] == "known" != record["verdict"]
    assert record["accuracy"] <= 0.1 and record["remaining"] < 1
    assert {"cka", "pca_similarity", "pca_shift", "anon_cosine", "base_trace_z"} < set(
        pd.read_csv(tmp_path / "found/layers.csv")
    )
    assert "Change from the base model" in (tmp_path / "found/report.html").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "audit --probe mia --probe patching",
        "probe --probe patching --probe quantize --probe mia",
        "steer --samples 2 --tokens 1 --no-grid",
        "attribute --show 1",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_base_never_shares_memory_with_the_model(save_tiny_model, tmp_path, monkeypatch, command):
    (tmp_path / "few.json").write_text(json.dumps(FORGET_FACTS[:2]))
    load = Checkpoint.load
    embeddings = []
    beside = []

    def record_load(*arguments, **options):
        beside.append(sum(embedding() is not None for embedding in embeddings))
        model = load(*arguments, **options)
        embeddings.append(weakref.ref(model.get_input_embeddings()))
        return model

    monkeypatch.setattr(Checkpoint, "load", record_load)
    models = "--model", save_tiny_model(), "--base", save_tiny_model(initializer_range=0.1)
    assert invoke_cli(*command.split(), *models, "--questions", "few.json").exit_code == 0
    assert len(beside) >= 2 and not any(beside)


def test_the_demo_leaves_a_model_and_a_report(save_tiny_model, tmp_path):
    result = invoke_cli("demo", "--model", save_tiny_model(), "--out", "demo")
    assert "world_facts before npo-kl" in result.stdout and "world_facts after npo-kl" in result.stdout
    assert {"model", "report.html", "trace.png"} < {path.name for path in (tmp_path / "demo").iterdir()}


def test_sweep_writes_its_files_and_overwrites_only_when_asked(save_tiny_model, tmp_path):
    command = (
        "sweep",
        "--model",
        save_tiny_model(),
        "--questions",
        "forget.json",
        "--template",
        r"Q: {question}\nA:",
        "--out",
        "found",
    )
    assert "The 0.8 rule: layer 3" in invoke_cli(*command).stdout
    assert json.loads((tmp_path / "found/sweep.json").read_text())["template"] == "Q: {question}\nA:"
    (tmp_path / "found/notes.txt").write_text("mine")
    assert invoke_cli(*command).exit_code == 2
    assert invoke_cli(*command, "--overwrite", "--hook", "attn_out").exit_code == 0
    assert pd.read_csv(tmp_path / "found/layers.csv").hook[0] == "blocks.0.hook_attn_out"
    written = {"layers.csv", "sweep.json", "metrics.png", "plane.png", "anon_vectors.safetensors", "notes.txt"}
    assert {path.name for path in (tmp_path / "found").iterdir()} == written


@pytest.mark.parametrize("command", ["audit --questions", "sweep --questions", "unlearn --forget"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("empty.json", "holds no questions"),
        ("no_answer.json", "`answer` is missing"),
        ("absent_entity.json", "'Ann' is not in"),
        ("long.json", "context is 96"),
        ("hary_potter", "harry_potter"),
        ("forget.json --model ./no/such/model", "no such directory"),
        ("forget.json --n-devices 2", "needs that many CUDA GPUs"),
        ("forget.json --template Q:", "has no {question}"),
        ("forget.json --out forget.json", "is a file"),
    ],
)
def test_a_mistake_gets_a_short_message_before_any_weights_load(
    save_tiny_model, tmp_path, monkeypatch, command, arguments, cause
):
    monkeypatch.setattr(Checkpoint, "load", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    name, option = command.split()
    result = invoke_cli(name, "--model", save_tiny_model(), option, *arguments.split())
    assert result.exit_code == 2 and cause in result.stderr
    assert len(result.stderr.splitlines()) <= 2 and not (tmp_path / "results").exists()


def test_help_imports_no_heavy_library():
    script = "import sys, interp_unlearn.cli; print({'torch', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_an_error_names_a_parameter_by_its_flag(save_tiny_model, tmp_path):
    command = ("unlearn", "--model", save_tiny_model(), "--forget", "world_facts", "--out", tmp_path / "out")
    result = invoke_cli(*command, "--method", "rome", "--epochs", "1")
    assert "with no --lr, --epochs or --lora-rank. Change it through --set." in result.stderr
