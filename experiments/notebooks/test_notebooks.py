from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["layer_sweep", "activations", "custom_hooks"])
def test_a_notebook_runs_and_its_results_show_themselves(name):
    notebook = NotebookClient(nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4), timeout=300).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<img" in data.get("text/html", "") or "image/png" in data for data in outputs) >= 2
