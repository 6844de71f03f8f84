"""`study`: run the unfinished cells of a grid, then summarize all of them."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from interp_unlearn.errors import InputError
from interp_unlearn.files import check_output_directory, is_empty_directory, write_directory_atomically, write_file
from interp_unlearn.models.provenance import FORMAT_VERSION
from interp_unlearn.outputs import iter_numbered_paths
from interp_unlearn.studies.cells import Cell, iter_cells
from interp_unlearn.studies.config import load_study_config
from interp_unlearn.studies.execution import CELL_FILE, describe_error
from interp_unlearn.studies.runners import run_in_process, run_on_ray
from interp_unlearn.studies.summary import SUMMARY_NAMES, write_summary

_STUDY_FILE = "study.json"


@dataclass(frozen=True)
class Study:
    """A finished run of a grid.

    Attributes:
        folder: Its output directory.
        results: A row for each cell, as in `results.csv`.
        reused: The number of cells that an earlier run had finished.
    """

    folder: Path
    results: pd.DataFrame
    reused: int

    @property
    def failed(self) -> pd.DataFrame:
        """The rows of the cells that failed."""
        return self.results[self.results.status == "failed"]


def study(
    grid: str | Path,
    *,
    out: str | Path | None = None,
    ray: str | None = None,
    on_cell: Callable[[dict[str, Any]], None] = lambda row: None,
) -> Study:
    """Run a grid, or resume it. A cell that fails is recorded, and the others still run.

    Args:
        grid: A TOML file.
        out: The output directory. The default is `results/NAME`, after the grid's file.
        ray: The address of a Ray cluster, or "auto". By default the cells run in this process.
        on_cell: Called with the row of each cell that finishes or fails.

    Returns:
        The table of results.
    """
    path = Path(grid).expanduser()
    config = load_study_config(path)
    if out is not None:
        _check_study_directory(Path(out).expanduser())
    cells = list(iter_cells(config, path.parent))
    directory = _find_default_directory(path, cells) if out is None else Path(out).expanduser()
    _check_study_directory(directory)
    cells_directory = directory / "cells"
    manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "grid": config.model_dump(mode="json")}
    manifest["grid_path"] = os.path.relpath(path.resolve(), directory.resolve())
    write_file(directory / _STUDY_FILE, json.dumps(manifest, indent=2).encode(), overwrite=True)

    def load_row(cell: Cell) -> dict[str, Any]:
        if cell.directory_name in failed_rows:
            return cell.labels | failed_rows[cell.directory_name]
        stored = json.loads((cells_directory / cell.directory_name / CELL_FILE).read_text("utf-8"))["row"]
        return (
            cell.labels | {"status": "done"} | stored | _describe_cell_directory(cells_directory / cell.directory_name)
        )

    failed_rows: dict[str, dict[str, Any]] = {}
    pending = [cell for cell in cells if not (cells_directory / cell.directory_name / CELL_FILE).exists()]
    for cell, output in run_on_ray(pending, ray) if ray and pending else run_in_process(pending):
        if isinstance(output, Exception):
            failed_rows[cell.directory_name] = {"status": "failed", "error": describe_error(output)}
        else:
            with write_directory_atomically(cells_directory / cell.directory_name, overwrite=True) as staging_directory:
                for name, content in output.files.items():
                    (staging_directory / name).write_bytes(content)
            if output.error:
                saved = output.row | _describe_cell_directory(cells_directory / cell.directory_name)
                failed_rows[cell.directory_name] = {"status": "failed", "error": output.error} | saved
        on_cell(load_row(cell))

    results = pd.DataFrame(map(load_row, cells))
    # An earlier grid's summary must not pass for this one's.
    stale_files = [directory / f"{name}.{suffix}" for name in SUMMARY_NAMES for suffix in ("csv", "tex", "png", "json")]
    with write_directory_atomically(directory, overwrite=True, stale_files=stale_files) as staging_directory:
        write_summary(config, results, cells_directory, staging_directory)
    return Study(folder=directory, results=results, reused=len(cells) - len(pending))


def _check_study_directory(directory: Path) -> None:
    check_output_directory(directory, overwrite=True)
    if not (directory / _STUDY_FILE).exists() and not is_empty_directory(directory):
        raise InputError(f"{directory} holds something other than a study. Name a new directory.")


def _find_default_directory(grid_path: Path, cells: list[Cell]) -> Path:
    """Return `results/NAME`, or the first `results/NAME-N` that does not belong to another grid of that name."""

    def is_usable_directory(directory: Path) -> bool:
        if not (directory / _STUDY_FILE).exists():
            return not directory.is_file() and is_empty_directory(directory)
        recorded = json.loads((directory / _STUDY_FILE).read_text("utf-8")).get("grid_path")
        if recorded and (directory / recorded).is_file():
            return (directory / recorded).samefile(grid_path)
        return any(
            (directory / "cells" / cell.directory_name).exists() for cell in cells
        )  # its grid moved, or is unrecorded

    return next(filter(is_usable_directory, iter_numbered_paths(Path("results", grid_path.stem))))


def _describe_cell_directory(directory: Path) -> dict[str, Any]:
    audit = json.loads((directory / "audit.json").read_text("utf-8"))
    return {"folder": directory.name, "questions": audit["questions"], "skipped": len(audit["skipped"])}
