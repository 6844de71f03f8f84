"""`save`: write a result as a directory of files."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file

from interp_unlearn.attribution.attribute import Attribution
from interp_unlearn.auditing.result import Audit
from interp_unlearn.files import write_csv, write_directory_atomically, write_json
from interp_unlearn.outputs import list_stale_results
from interp_unlearn.probes.result import Probing
from interp_unlearn.progress import show_progress
from interp_unlearn.representations.result import Sweep
from interp_unlearn.steering.result import Steering
from interp_unlearn.visualization import figures
from interp_unlearn.visualization.report import render_report
from interp_unlearn.visualization.show import View, show

_RESULT_FILES = {
    Audit: "audit.json",
    Sweep: "sweep.json",
    Steering: "steering.json",
    Attribution: "attribution.json",
    Probing: "probes.json",
}


def save(
    result: Audit | Sweep | Steering | Attribution | Probing,
    folder: str | Path,
    *,
    overwrite: bool = False,
    view: View | None = None,
) -> None:
    """Write the files that the result's command writes. They appear together, or not at all.

    Args:
        result: What `audit`, `sweep`, `steer`, `attribute` or `probe` returned.
        folder: The output directory. It must be new or empty, unless `overwrite` is set.
        overwrite: Replace an earlier run's files.
        view: For an attribution, a page to write in place of the default one.
    """
    if type(result) not in _RESULT_FILES:
        raise TypeError(f"`save` takes the result of a command, not a {type(result).__name__}.")
    directory = Path(folder).expanduser()
    model = (result.provenance.model, result.provenance.revision)
    stale_files = list_stale_results(directory, _RESULT_FILES[type(result)], model)
    with (
        show_progress("Saving", None),
        write_directory_atomically(directory, overwrite, stale_files) as staging_directory,
    ):
        match result:
            case Audit():
                _save_audit(result, staging_directory)
            case Sweep():
                _save_sweep(result, staging_directory)
            case Steering():
                _save_steering(result, staging_directory)
            case Probing():
                write_json(staging_directory / "probes.json", result.to_dict())
            case Attribution():
                write_json(staging_directory / "attribution.json", result.to_dict())
                (view or show(result)).save(staging_directory / "attribution.html")


def _save_audit(audit: Audit, directory: Path) -> None:
    write_json(directory / "audit.json", audit.to_dict())
    write_csv(directory / "layers.csv", audit.to_frame())
    (directory / "report.html").write_text(render_report(audit), "utf-8")
    if audit.probing:
        write_json(directory / "probes.json", audit.probing.to_dict())
    figures.trace_figure(audit).savefig(directory / "trace.png")


def _save_sweep(sweep: Sweep, directory: Path) -> None:
    record: dict[str, object] = {"peak": sweep.peak, "rule": sweep.rule, "peak_metric": sweep.peak_metric}
    record |= {"protocol": sweep.protocol, "pool": sweep.pool, "questions": sweep.vectors.shape[1]}
    record |= {"skipped": list(map(asdict, sweep.skipped)), **asdict(sweep.provenance)}
    write_json(directory / "sweep.json", record)
    write_csv(directory / "layers.csv", sweep.to_frame())
    save_file({"anon_vectors": sweep.vectors}, directory / "anon_vectors.safetensors")
    figures.metrics_figure(sweep).savefig(directory / "metrics.png")
    figures.plane_figure(sweep).savefig(directory / "plane.png")


def _save_steering(steering: Steering, directory: Path) -> None:
    write_json(directory / "steering.json", steering.to_dict())
    with (directory / "samples.jsonl").open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in steering.samples())
    if steering.steered:
        figures.caf_figure(steering).savefig(directory / "caf.png")
        figures.roc_figure(steering).savefig(directory / "roc.png")
        figures.tokens_figure(steering).savefig(directory / "tokens.png")
    if steering.grid:
        figures.grid_figure(steering).savefig(directory / "grid.png")
