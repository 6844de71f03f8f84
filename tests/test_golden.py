"""What a release stored, and the names that its manual showed, against the present code."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.golden_files import (
    INPUTS,
    UNRECORDED_SUFFIXES,
    copy_inputs,
    describe_options,
    describe_python_names,
    list_outputs,
    read_output,
    run_commands,
)
from helpers.models import assert_close

pytestmark = pytest.mark.xdist_group("golden")

RELEASED = Path(__file__).parent / "golden" / "format_1"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
# Package versions and prose change between releases, and the tail of a list of the most probable tokens is near ties.
UNCOMPARED_KEYS = ("versions", "summary", "top")
# The options and parameters whose change of default CHANGELOG.md explains.
CHANGED_DEFAULTS = {("unlearn", "--method"), ("unlearn", "method")}
TOLERANCE = {"atol": 2e-3, "rtol": 2e-3}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 0)  # the files were recorded on a CPU
        run_commands(directory)
    return directory


def assert_contains(actual, expected, location):
    """Later releases may add keys, but every released key keeps its value."""
    if isinstance(expected, dict):
        for key in expected:
            assert key in actual, f"{location} lacks {key}"
            if key not in UNCOMPARED_KEYS:
                assert_contains(actual[key], expected[key], f"{location}/{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{location}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=TOLERANCE["atol"], rel=TOLERANCE["rtol"]), location
    else:
        assert actual == expected, location


def test_every_released_file_is_still_written(output_directory):
    assert set(INTERFACE["files"]) <= set(list_outputs(output_directory))


@pytest.mark.parametrize("name", [name for name in INTERFACE["files"] if not name.endswith(UNRECORDED_SUFFIXES)])
def test_a_released_file_keeps_its_fields_and_values(output_directory, name):
    if name.endswith(".safetensors"):
        assert_close(load_file(output_directory / name), load_file(RELEASED / name), **TOLERANCE)
        return
    actual = read_output(output_directory / name, output_directory)
    expected = (RELEASED / name).read_text("utf-8")
    if name.endswith(".csv"):
        table, released_table = (pd.read_csv(io.StringIO(text)) for text in (actual, expected))
        pd.testing.assert_frame_equal(table[released_table.columns], released_table, **TOLERANCE)
    elif name.endswith(".jsonl"):
        assert_contains(*([json.loads(line) for line in text.splitlines()] for text in (actual, expected)), name)
    elif name.endswith(".json"):
        content = json.loads(expected)
        content.pop("transformers_version", None)
        assert_contains(json.loads(actual), content, name)
    else:
        assert actual.splitlines()[:4] == expected.splitlines()[:4]  # a LaTeX table's header


def test_a_released_vector_and_checkpoint_open():
    model = iu.load_model(RELEASED / "unlearned", device="cpu")
    tokens = torch.tensor([[5, 6, 7]])
    expected = AutoModelForCausalLM.from_pretrained(RELEASED / "unlearned")(tokens).logits
    assert_close(model(tokens), expected, **TOLERANCE)
    assert iu.sweep(model, INPUTS / "forget.json").provenance.template == "Q: {question}\nA:"
    vector = iu.SteeringVector.load(RELEASED / "vector/vector.safetensors")
    assert (list(vector.layers), vector.sources[0].model) == ([1, 2], "model")
    with vector.applied(model):
        assert not torch.allclose(model(tokens), expected, **TOLERANCE)


def test_a_released_study_resumes_without_running_a_cell(tmp_path):
    copy_inputs(tmp_path)
    shutil.copytree(RELEASED / "study", tmp_path / "study")
    study = iu.study(tmp_path / "grid.toml", out=tmp_path / "study")
    expected = pd.read_csv(RELEASED / "study/results.csv")
    assert study.reused == len(expected) == 3
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "study/results.csv")[expected.columns], expected)


@pytest.mark.parametrize("command", INTERFACE["options"])
def test_a_released_option_keeps_its_name_and_default(command):
    options = describe_options()[command]
    for name, expected in INTERFACE["options"][command].items():
        assert options[name] == expected or (command, name) in CHANGED_DEFAULTS, name
    assert not any(options[name]["required"] for name in options.keys() - INTERFACE["options"][command].keys())


def test_a_released_python_name_keeps_its_parameters_and_attributes():
    description = describe_python_names()
    for name, expected in INTERFACE["python"].items():
        assert set(expected.get("attributes", ())) <= set(description[name].get("attributes", ())), name
        for parameter, default in expected.get("parameters", {}).items():
            assert description[name]["parameters"][parameter] == default or (name, parameter) in CHANGED_DEFAULTS, name
