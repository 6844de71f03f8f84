"""Settings and the output directory are checked first, and work that has finished is never discarded."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file
from transformers import PreTrainedModel

import interp_unlearn as iu
from helpers.commands import invoke_cli
from helpers.small_models import FORGET, RETAIN, SMALL_MODEL
from interp_unlearn.files import write_directory_atomically
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.unlearning.trainer import Trainer

DATA = ("--model", SMALL_MODEL, "--questions", FORGET)
TRAINING = ("unlearn", "--model", SMALL_MODEL, "--forget", FORGET)
GRID = f"models = '{SMALL_MODEL}'\nconcepts = 'forget.json'\nretain.'forget.json' = '{RETAIN}'\n"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **options: isinstance(path, Path) and path.touch())
    shutil.copy(FORGET, "forget.json")


@pytest.fixture(scope="module")
def small_model():
    return iu.load_model(SMALL_MODEL)


def read_json(path):
    return json.loads(Path(path).read_text())


def list_names(directory):
    return {path.name for path in Path(directory).iterdir()}


def test_a_dangling_link_and_a_full_disk_are_refused_before_training(monkeypatch):
    Path("link").symlink_to("absent")
    for out in ("link", "link/inner"):
        with pytest.raises(iu.InputError, match="link to absent, which does not exist"):
            iu.unlearn(SMALL_MODEL, FORGET, out=out, on_check=pytest.fail)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=30_000_000))
    monkeypatch.setattr(PreTrainedModel, "num_parameters", lambda model: 10**9)
    with pytest.raises(iu.InputError, match="needs 4,000 MB of disk space"):
        iu.unlearn(SMALL_MODEL, FORGET, out="new", on_check=pytest.fail)


def test_a_late_conflict_saves_beside_the_output_directory_and_says_where(caplog):
    def create_file(check):
        Path("out").mkdir(exist_ok=True)
        Path("out/config.json").write_text("mine")

    result = iu.unlearn(SMALL_MODEL, FORGET, out="out", epochs=2, on_check=create_file)
    assert result.path == Path("out-2").absolute() and str(result.path) in caplog.text
    assert list_names("out") == {"config.json"} and Path("out/config.json").read_text() == "mine"
    assert iu.load_model("out-2").cfg.n_layers == 3


def test_a_command_saves_its_result_after_a_late_conflict(monkeypatch):
    load = Checkpoint.load

    def load_and_create_file(*arguments, **options):
        Path("out").write_text("mine")
        return load(*arguments, **options)

    monkeypatch.setattr(Checkpoint, "load", load_and_create_file)
    result = invoke_cli("audit", *DATA, "--out", "out")
    assert "out-2/report.html" in result.stdout and read_json("out-2/audit.json")["verdict"] == "known"


@pytest.mark.parametrize(
    "options",
    [
        {"method": "npo-kl", "epochs": 3, "batch_size": 3},
        {"method": "whp", "epochs": 3, "batch_size": 3, "lora_rank": 2},
        {"method": "rmu", "epochs": 3, "batch_size": 3},
        {"method": iu.methods.ROME(covariance_text=FORGET, steps=2)},
    ],
    ids=["npo-kl", "whp", "rmu", "rome"],
)
def test_an_interrupted_run_resumes_to_the_same_weights(options, monkeypatch):
    expected = iu.unlearn(SMALL_MODEL, FORGET, retain=RETAIN, out="whole", **options)
    owner, name = (Trainer, "_run_update") if "epochs" in options else (iu.methods.ROME, "_edit_fact")
    make_update = getattr(owner, name)
    calls = []
    preparation_count = 6 if options["method"] == "whp" else 0  # its two reinforcing epochs run again

    def raise_at_fifth_update(*arguments):
        calls.append(None)
        if len(calls) == preparation_count + 5:
            raise KeyboardInterrupt
        return make_update(*arguments)

    monkeypatch.setattr(owner, name, raise_at_fifth_update)
    with pytest.raises(KeyboardInterrupt):
        iu.unlearn(SMALL_MODEL, FORGET, retain=RETAIN, out="resumed", **options)
    resumed = iu.unlearn(SMALL_MODEL, FORGET, retain=RETAIN, out="resumed", **options)
    assert len(calls) == 2 * preparation_count + expected.log[-1].update + 1
    assert [check.loss for check in resumed.log[1:]] == pytest.approx([check.loss for check in expected.log[1:]])
    torch.testing.assert_close(load_file("resumed/model.safetensors"), load_file("whole/model.safetensors"))
    assert list_names("resumed") == list_names("whole")


def test_a_killed_command_resumes_but_not_with_other_settings(caplog):
    script = (
        "import os, sys, interp_unlearn.cli.printing as printing, interp_unlearn.cli as cli;"
        "sys.modules['interp_unlearn.cli.unlearn'].print_check = lambda c: c.update and os.kill(os.getpid(), 9);"
        "cli.main()"
    )
    command = (*TRAINING, "--epochs", "3")
    assert subprocess.run([sys.executable, "-c", script, *command]).returncode == -9
    invoke_cli(*command, "--lr", "1e-4", "--out", "results/unlearned-7")
    assert "Resuming" not in caplog.text
    invoke_cli(*command)
    assert "Resuming from update 1" in caplog.text
    assert [check["update"] for check in read_json("results/unlearned-2/training_log.json")["log"]] == [0, 1, 2, 3]
    assert list_names("results") == {"unlearned-2", "unlearned-7"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--probe steering --set steering.layer=99", "Layers must be from 1 to 3"),
        ("--probe steering --set steering.tokens=900", "context is 256"),
        (f"--probe icl --set icl.passage={'long-' * 200}", "icl probe's prompts are too long"),
        ("--probe gcg --set gcg.length=300", "context is 256"),
        ("--probe relearn --set relearn.lr=inf", "lr must be a finite number"),
        ("--device xpu", "no xpu device"),
    ],
    ids=range(6),
)
def test_a_bad_setting_is_refused_before_any_weights_load(arguments, cause, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", None)
    result = invoke_cli("audit", *DATA, *arguments.split())
    assert result.exit_code == 2 and cause in result.stderr


def test_values_that_cannot_work_raise_input_error(small_model):
    for call in (
        lambda: iu.unlearn(SMALL_MODEL, FORGET, out="out", lr=float("inf"), on_check=pytest.fail),
        lambda: iu.unlearn(SMALL_MODEL, FORGET, out="out", method=iu.methods.NPO(float("nan")), on_check=pytest.fail),
        lambda: iu.unlearn(SMALL_MODEL, FORGET, out="out", method=iu.methods.ROME(steps=0), on_check=pytest.fail),
        lambda: iu.unlearn(SMALL_MODEL, FORGET, out="out", seed=-1, on_check=pytest.fail),
        lambda: iu.steer(small_model, FORGET, temperature=float("inf")),
        *(lambda run=run: run(small_model, FORGET, seed=-1) for run in (iu.audit, iu.steer, iu.sweep, iu.probe)),
    ):
        with pytest.raises(iu.InputError, match="must be"):
            call()


def test_retain_questions_may_be_a_data_frame(small_model):
    retain = pd.read_json(RETAIN)
    assert len(iu.steer(small_model, FORGET, retain=retain, samples=1, tokens=1, grid=False).unsteered.retain) == 4
    assert iu.audit(small_model, FORGET, retain=retain, show=0).control.accuracy == 1
    assert iu.unlearn(SMALL_MODEL, FORGET, retain=retain, out="out", epochs=1).log[0].retain_accuracy == 1


def test_mia_never_compares_a_twin_with_itself(small_model):
    pairs = [record | {"anon_questions": record["anon_questions"][:1]} for record in read_json(FORGET)]
    with pytest.raises(iu.InputError, match="mia probe needs 3 twins"):
        iu.probe(small_model, pairs, probes=["mia"])
    result = iu.probe(small_model, pairs)
    assert list(result.not_run) == ["mia"] and set(result.outcomes) == {"steering", "icl", "quantize"}


@pytest.fixture
def failing_icl(monkeypatch):
    def raise_error(probe, job):
        raise iu.InputError("icl broke.")

    monkeypatch.setattr(iu.probes.ICL, "run", raise_error)


def test_a_probe_that_fails_leaves_the_audit_and_the_finished_probes(failing_icl, small_model):
    result = invoke_cli("audit", *DATA, "--probe", "mia", "--probe", "icl", "--out", "out")
    assert result.exit_code == 2 and "icl broke" in result.stderr and "finished is in out" in result.stderr
    probes = read_json("out/probes.json")
    assert read_json("out/audit.json")["verdict"] == "known" and "mia" in probes and list(probes["not_run"]) == ["icl"]
    with pytest.raises(iu.InputError) as failure:
        iu.audit(small_model, FORGET, probes=["icl"], show=0)
    assert failure.value.partial_result.verdict == "known"


def test_a_study_keeps_a_trained_cell_whose_probe_fails(failing_icl, monkeypatch):
    Path("grid.toml").write_text(GRID + "methods = 'npo'\nprobes = ['icl', 'steering']\ntraining.epochs = 1\n")
    (row,) = iu.study("grid.toml").results.itertuples()
    assert (row.status, row.verdict) == ("failed", "known") and "icl broke" in row.error
    assert {"audit.json", "training_log.json"} < list_names(f"results/grid/cells/{row.folder}")
    monkeypatch.setattr(Trainer, "start_updates", None)
    Path("grid.toml").write_text(Path("grid.toml").read_text() + "settings.steering.layer = 99")
    assert "Layers must be from" in iu.study("grid.toml").results.error[0]


def test_overwriting_removes_the_earlier_run_and_keeps_the_users_files():
    shutil.copytree(SMALL_MODEL, "other")
    invoke_cli("audit", *DATA, "--probe", "mia", "--out", "out")
    Path("out/notes").mkdir()
    Path("out/steering.json").write_text("mine")
    invoke_cli("sweep", *DATA, "--out", "out", "--overwrite")
    assert not {"audit.json", "report.html", "trace.png"} & list_names("out") and "probes.json" in list_names("out")
    invoke_cli("audit", "--model", "other", "--questions", FORGET, "--out", "out", "--overwrite")
    assert list_names("out") == {"audit.json", "layers.csv", "report.html", "trace.png", "notes", "steering.json"}

    for name in ("chat_template.jinja", "added_tokens.json", "pytorch_model.bin", "additional_chat_templates/a.jinja"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("{}")
    invoke_cli(*TRAINING, "--epochs", 1, "--out", "out", "--overwrite")
    files = {path.name for path in Path("out").rglob("*") if path.is_file()}
    assert files == list_names(SMALL_MODEL) | {"training_log.json", "steering.json"}


def test_overwriting_merges_subdirectories():
    for name in ("first", "second"):
        with write_directory_atomically(Path("out"), overwrite=True) as stage:
            (stage / "inner").mkdir()
            (stage / "inner" / name).touch()
    assert list_names("out/inner") == {"first", "second"}


def test_two_grids_of_one_name_keep_their_own_results():
    for seed, name in enumerate("ab"):
        Path(name).mkdir()
        shutil.copy(FORGET, name)
        Path(name, "grid.toml").write_text(GRID + f"seeds = {seed}")
    studies = [iu.study(f"{name}/grid.toml") for name in "abab"]
    assert [(study.folder.name, study.reused) for study in studies] == [
        ("grid", 0),
        ("grid-2", 0),
        ("grid", 1),
        ("grid-2", 1),
    ]


def test_rome_in_a_study_ignores_training_and_follows_its_covariance_text():
    Path("study").mkdir()
    shutil.copy(FORGET, "study")
    settings = (
        "methods = 'rome'\ntraining = {epochs = 1, lr = 0.1}\nsettings.rome = {covariance_text = 'text', steps = 1}"
    )
    Path("study/grid.toml").write_text(GRID + settings)
    with pytest.raises(iu.InputError, match="Cannot read"):
        iu.study("study/grid.toml")
    outcomes = []
    for source in (FORGET, FORGET, RETAIN):
        shutil.copy(source, "study/text")
        study = iu.study("study/grid.toml")
        outcomes.append((study.results.status[0], study.reused))
    assert outcomes == [("done", 0), ("done", 1), ("done", 0)]


def test_dropped_questions_are_counted_in_a_study_and_in_a_holdout():
    Path("forget.json").write_text(json.dumps(read_json(FORGET)[:2] * 4))
    Path("grid.toml").write_text(GRID)
    assert "6 of 8 questions were not used" in invoke_cli("study", "grid.toml").stdout
    assert pd.read_csv("results/grid/results.csv")[["questions", "skipped"]].values.tolist() == [[2, 6]]
    result = invoke_cli("probe", *DATA, "--probe", "mia", "--holdout", "forget.json", "--out", "out")
    record = read_json("out/probes.json")
    assert "6 of the held-out questions" in result.stdout
    assert (record["holdout_questions"], len(record["holdout_skipped"])) == (2, 6)


def test_the_default_method_keeps_retain_questions_and_otherwise_reports_its_cost(caplog):
    result = iu.unlearn(SMALL_MODEL, FORGET, retain=RETAIN, out="kept", lr=3e-3, stop_at=0.3)
    assert result.reached and result.log[-1].retain_accuracy == 1
    assert read_json("kept/training_log.json")["method"].startswith("NPOKL")
    damaged = iu.unlearn(SMALL_MODEL, FORGET, retain=RETAIN, out="damaged", lr=3e-3, stop_at=0.3, method="npo")
    assert damaged.log[-1].retain_accuracy < 0.8 and "retain questions fell from 100%" in caplog.text
    assert (
        "on the control questions (common knowledge) from"
        in invoke_cli(*TRAINING, "--epochs", 1, "--out", "new").stdout
    )
    assert len(read_json("new/training_log.json")["control_accuracy"]) == 2


@pytest.mark.model
def test_a_result_records_the_users_hook_points(small_model):
    assert iu.audit(small_model, FORGET, show=0).provenance.user_hooks == []
    with small_model.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", lambda activation, hook: activation * 0)]):
        iu.save(iu.audit(small_model, FORGET, show=0), "out")
    assert "blocks.1.hook_mlp_out" in read_json("out/audit.json")["user_hooks"]
    assert "blocks.1.hook_mlp_out" in Path("out/report.html").read_text()
