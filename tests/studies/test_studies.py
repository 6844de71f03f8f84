import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import interp_unlearn as iu
from helpers.commands import invoke_cli
from helpers.facts import FORGET_FACTS, PEOPLE, RETAIN_FACTS, build_facts
from interp_unlearn.studies import execution
from interp_unlearn.studies.config import StudyConfig
from interp_unlearn.studies.summary import METRICS, write_summary

# One process runs these, so that they share the reference study.
pytestmark = pytest.mark.xdist_group("studies")

GRID = """
models = ["model"]
concepts = ["forget.json"]
methods = ["none", "GA", "npo"]
probes = ["mia"]
retain = {"forget.json" = "retain.json"}
training = {epochs = 1, lr = 1e-3}
"""


@pytest.fixture(scope="module")
def reference(finetuned_directory, tmp_path_factory):
    study_directory = tmp_path_factory.mktemp("study")
    shutil.copytree(finetuned_directory, study_directory / "model")
    for name, records in (
        ("forget", FORGET_FACTS[::4]),
        ("retain", RETAIN_FACTS[:4]),
        ("other", build_facts(9, PEOPLE[:2])),
    ):
        (study_directory / f"{name}.json").write_text(json.dumps(records))
    (study_directory / "grid.toml").write_text(GRID)
    return iu.study(study_directory / "grid.toml", out=study_directory / "out")


@pytest.fixture
def study_directory(reference, tmp_path):
    return shutil.copytree(reference.folder.parent, tmp_path / "copy")


def assert_same(result, reference):
    assert_frame_equal(result.results, reference.results, atol=1e-3, rtol=1e-3)


def test_a_study_writes_a_directory_and_a_row_for_each_cell(reference):
    table = pd.read_csv(reference.folder / "results.csv")
    assert table.method.tolist() == ["none", "ga", "npo"] and table.verdict[0] == "known"
    assert table.remaining[1:].notna().all() and table.mia[0] > table.mia_control[0]
    files = {path.name for path in (reference.folder / "cells" / table.folder[1]).iterdir()}
    assert {"audit.json", "probes.json", "report.html", "training_log.json"} < files
    assert r"trace\_z" in (reference.folder / "results.tex").read_text()


def test_a_killed_study_resumes_without_redoing_cells(reference, study_directory, monkeypatch):
    script = "import os, sys, interp_unlearn as iu; iu.study(*sys.argv[1:2], out=sys.argv[2], on_cell=lambda _: os.kill(os.getpid(), 9))"  # noqa: E501
    assert (
        subprocess.run(
            [sys.executable, "-c", script, study_directory / "grid.toml", study_directory / "new"]
        ).returncode
        == -9
    )
    audited_methods = []
    audit_base = execution.audit_base
    monkeypatch.setattr(
        execution, "audit_base", lambda cell: audited_methods.append(cell.method_name) or audit_base(cell)
    )
    resumed = iu.study(study_directory / "grid.toml", out=study_directory / "new")
    assert (resumed.reused, audited_methods) == (1, ["ga"])
    assert_same(resumed, reference)


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        (lambda study_directory: None, 3),
        (lambda study_directory: (study_directory / "grid.toml").write_text(GRID + "settings.npo.beta = 0.3"), 2),
        (
            lambda study_directory: (study_directory / "grid.toml").write_text(
                GRID.replace("epochs = 1", "epochs = 2")
            ),
            1,
        ),
        (lambda study_directory: shutil.copy(study_directory / "other.json", study_directory / "forget.json"), 0),
        (lambda study_directory: shutil.copy(study_directory / "other.json", study_directory / "retain.json"), 0),
        (lambda study_directory: os.utime(study_directory / "model/model.safetensors"), 0),
    ],
)
def test_a_cell_is_reused_only_if_nothing_about_it_changed(study_directory, monkeypatch, change, reused):
    monkeypatch.setattr(execution, "audit_base", lambda cell: 1 / 0)
    change(study_directory)
    result = iu.study(study_directory / "grid.toml", out=study_directory / "out")
    assert (result.reused, len(result.failed)) == (reused, 3 - reused)


def test_a_failed_cell_is_recorded_and_the_rest_run(study_directory):
    (study_directory / "grid.toml").write_text('checkpoints = ["./gone/model", "model"]\nconcepts = "forget.json"')
    result = invoke_cli("study", study_directory / "grid.toml", "--out", study_directory / "out")
    table = pd.read_csv(study_directory / "out/results.csv")
    assert (result.exit_code, table.status.tolist()) == (1, ["failed", "done"])
    assert "Cannot load the model" in table.error[0] and not (study_directory / "out/correlations.csv").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GRID.replace("methods", "method"), "`method`: there is no such key"),
        (GRID.replace("npo", "nop"), "Unknown method"),
        (GRID + "settings.gcg.steps = 1", "none of its methods or probes"),
        ("models = [", "cannot be read as TOML"),
        (GRID, "something other than a study"),
    ],
)
def test_a_mistake_is_refused_before_any_work(study_directory, text, cause):
    (study_directory / "grid.toml").write_text(text)
    result = invoke_cli(
        "study", study_directory / "grid.toml", "--out", study_directory / ("model" if text == GRID else "new")
    )
    assert result.exit_code == 2 and cause in result.stderr and not (study_directory / "new").exists()


def test_two_ray_nodes_give_the_same_results_though_a_worker_is_killed(reference, study_directory):
    pytest.importorskip("ray")
    import psutil
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    killed = []

    def stop_busy_worker(row):
        busy = [p for p in psutil.Process().children(recursive=True) if "ray::run_cell" in " ".join(p.cmdline())]
        if busy and not killed:
            killed.append(busy[0].send_signal(signal.SIGKILL))

    try:
        cluster.add_node(**node)
        result = iu.study(
            study_directory / "grid.toml", out=study_directory / "new", ray=cluster.address, on_cell=stop_busy_worker
        )
    finally:
        cluster.shutdown()
    assert killed
    assert_same(result, reference)


def test_the_statistics_on_a_worked_example():
    unknown = pd.DataFrame({"apart": [0.0, 1, 0, 1, 0, 1], "same": [1.0, 2, 3, 4, 5, 6], "flat": 1.0})
    known = unknown + pd.DataFrame(
        {"apart": [4.0, 5, 6, 7, 8, 9], "same": [0.1, -0.2, 0.3, -0.4, 0.5, -0.3], "flat": 0}
    )
    apart, same, flat = iu.statistics.separation(known, unknown).itertuples()
    assert (apart.d, apart.p, apart.q) == pytest.approx((6.5 / 3.5**0.5, 2 / 64, 4 / 64))
    assert apart.low < 6.5 < apart.high and same.q > 0.5 and np.isnan([flat.d, flat.q]).all()
    assert iu.statistics.left_out_classifier(known, unknown) == (12, 12)
    table = pd.DataFrame({"metric": [1, 2, 3, 4, 5, 6], "probe": [2, 1, 4, 3, 5, None], "flat": 0})
    result, undefined = iu.statistics.correlations(table, ["metric"], ["probe", "flat"]).itertuples()
    assert (result.n, result.rho) == (5, pytest.approx(1 - 6 * 4 / 120)) and np.isnan(undefined.rho)


def test_the_summary_finds_planted_effects(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    depth = np.linspace(0, 1, 11)
    for number, (model, concept, method) in enumerate(np.ndindex(4, 2, 2)):
        layers = pd.DataFrame(
            rng.normal(0, 0.01, (11, 14)), columns=[*METRICS, "centroid_norm", "trace_z", "trace_size"]
        )
        layers = layers.assign(layer=range(11), depth=depth, auss_l2=layers.auss_l2 + concept)
        layers.loc[6, "centroid_norm"] += 1 - concept
        (tmp_path / str(number)).mkdir()
        for name in ("layers.csv", "geometry.csv"):
            layers.to_csv(tmp_path / str(number) / name)
        labels = {"model": f"m_{model}", "concept": "ku"[concept], "method": ("none", "ga")[method], "seed": 0}
        scores = {"mia": -layers.reg_s2[8], "mia_control": 0, "verdict": "known", "accuracy": 1}
        rows.append(labels | scores | {"status": "done", "folder": str(number)} | dict(layers.loc[8]))
    write_summary(
        StudyConfig(concepts=["k", "u"], unknown=["u"], probes=["mia"]), pd.DataFrame(rows), tmp_path, tmp_path
    )
    assert pd.read_csv(tmp_path / "separation.csv").sort_values("d").metric.iloc[0] == "auss_l2"
    assert pd.read_csv(tmp_path / "layer_choice.csv").best_depth.tolist() == pytest.approx([0.6] * 4)
    by_depth = pd.read_csv(tmp_path / "by_depth.csv").query("rho < -0.999")
    assert by_depth[["metric", "depth"]].to_numpy().tolist() == [["reg_s2", 0.8]]
