import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.main import get_command

import interp_unlearn as iu
from helpers.golden_files import extract_examples
from helpers.small_models import FORGET, RETAIN, SMALL_MODEL
from interp_unlearn.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def collect_examples():
    """Each page's Python code, and the released manual's where the page has changed since."""
    examples = {page.name: extract_examples(page) for page in PAGES}
    released = json.loads((ROOT / "tests/golden/format_1/interface.json").read_text())["examples"]
    examples |= {f"released {name}": code for name, code in released.items() if code not in examples.values()}
    return [pytest.param(code, id=name) for name, code in examples.items() if code]


@pytest.mark.parametrize("code", collect_examples())
def test_the_examples_run(code, save_tiny_model, tmp_path, monkeypatch):
    """On a narrow model with random weights, which stands in for each published one."""
    monkeypatch.chdir(tmp_path)
    directory = save_tiny_model(num_hidden_layers=25, hidden_size=16, initializer_range=0.05)
    exec(re.sub(r'"(HuggingFaceTB|openai-community|distilbert)/[^"]+"', repr(str(directory)), code), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (path := page.parent / target if target else page).exists()
        if anchor:
            assert anchor in [
                title.lower().replace(",", "").replace(" ", "-")
                for title in re.findall(r"(?m)^#+ (.*)", path.read_text())
            ]


def test_the_command_reference_lists_each_option_and_no_other():
    rows, _, shared = (ROOT / "docs/commands.md").read_text().partition("## Shared options")
    for name, command in get_command(app).commands.items():
        (row,) = re.findall(rf"(?m)^\| \[?`{name}`.*", rows)
        listed, common = (set(re.findall("--[a-z-]+", text)) for text in (row, shared))
        assert {option.opts[0] for option in command.params if option.opts[0].startswith("--")} - common == listed


def test_the_extension_examples_register_with_the_commands(tmp_path):
    """The three files of `extending.md`, in a copy of the package."""
    package = shutil.copytree(Path(iu.__file__).parent, tmp_path / "interp_unlearn")
    metric, loss, probe = re.findall(r"```py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    metrics_path = package / "representations/metrics.py"
    metrics_path.write_text(f"{metrics_path.read_text()}\n\n{metric}")
    (package / "unlearning/methods/max_entropy.py").write_text(loss)
    (package / "probes/builtin/preamble.py").write_text(probe)
    grid = f"""
        models = '{SMALL_MODEL}'
        concepts = '{FORGET}'
        methods = "max-entropy"
        probes = "preamble"
        retain = {{ '{FORGET}' = '{RETAIN}' }}
        training = {{ epochs = 1 }}
    """
    (tmp_path / "grid.toml").write_text(grid)
    subprocess.run([sys.executable, "-m", "interp_unlearn", "study", "grid.toml"], cwd=tmp_path, check=True)
    (row,) = pd.read_csv(tmp_path / "results/grid/results.csv").itertuples()
    assert row.method == "max-entropy"
    assert 0 < row.max_cosine <= 1
    assert row.preamble_control > 0
