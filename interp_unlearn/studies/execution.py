"""Run one cell. Its files are returned as bytes, so that a worker needs no shared disk."""

import gc
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from interp_unlearn.auditing.audit import audit
from interp_unlearn.auditing.result import Audit
from interp_unlearn.files import write_csv, write_json
from interp_unlearn.models.checkpoints import Checkpoint, open_checkpoint
from interp_unlearn.models.loading import LazyModel
from interp_unlearn.models.provenance import FORMAT_VERSION
from interp_unlearn.outputs import TRAINING_LOG
from interp_unlearn.probes.job import Job
from interp_unlearn.probes.probe import build_job, needs_base, resolve_probes, run_probes, validate_probes
from interp_unlearn.probes.result import Probing
from interp_unlearn.representations.result import Sweep
from interp_unlearn.representations.sweep import sweep
from interp_unlearn.serialization.saving import save
from interp_unlearn.studies.cells import Cell
from interp_unlearn.unlearning.methods.base import Method
from interp_unlearn.unlearning.result import TrainingResult
from interp_unlearn.unlearning.unlearn import unlearn

CELL_FILE = "cell.json"  # written last, so it marks a finished cell
GEOMETRY_FILE = "geometry.csv"


@dataclass(frozen=True, kw_only=True)
class CellOutput:
    """What a cell produced.

    Attributes:
        files: Its files' content by name.
        row: Its row of `results.csv`.
        error: Why a probe failed, if one did. The files then have what had finished.
    """

    files: dict[str, bytes]
    row: dict[str, Any]
    error: str | None


def audit_base(cell: Cell) -> Audit:
    """Audit the cell's base model."""
    return _audit_model(cell, _create_lazy_model(cell, cell.base.open_checkpoint()), cell.template, None)


def run_cell(cell: Cell, base_audit: Audit) -> CellOutput:
    """Unlearn, audit and probe. The trained weights are deleted afterwards."""
    template = base_audit.provenance.template
    checkpoint = cell.checkpoint.open_checkpoint()
    if cell.probes and not cell.is_base:
        _build_probe_job(cell, _create_lazy_model(cell, checkpoint), template)  # so that a bad setting fails first
    with tempfile.TemporaryDirectory() as temporary:
        training = None
        if cell.method:
            training = _unlearn_concept(cell, cell.method, checkpoint, template, Path(temporary, "model"))
            checkpoint = open_checkpoint(training.path)
        model = _create_lazy_model(cell, checkpoint)
        result = base_audit if cell.is_base else _audit_model(cell, model, template, base_audit)
        geometry = result.sweep
        if cell.config.protocol == "paper":
            geometry = sweep(model, cell.concept.full_questions, protocol="paper", seed=cell.seed)
        probing, error = _run_cell_probes(cell, model, template)
        model_label = f"{cell.model_name} after {cell.method_name}" if cell.method else cell.model_name
        provenance = replace(result.provenance, model=model_label)
        result = replace(result, provenance=provenance, probing=probing and replace(probing, provenance=provenance))

        directory = Path(temporary, "out")
        save(result, directory)
        write_csv(directory / GEOMETRY_FILE, geometry.to_frame())
        row = _build_row(cell, result, geometry, training)
        if error is None:
            write_json(directory / CELL_FILE, {"format_version": FORMAT_VERSION, "row": row})
        files = [*directory.iterdir(), *([training.path / TRAINING_LOG] if training else [])]
        return CellOutput(files={file.name: file.read_bytes() for file in files}, row=row, error=error)


def describe_error(error: Exception) -> str:
    """Format an exception for `results.csv`."""
    return f"{type(error).__name__}: {error}"


def _run_cell_probes(cell: Cell, model: LazyModel, template: str) -> tuple[Probing | None, str | None]:
    if not cell.probes:
        return None, None
    try:
        return run_probes(resolve_probes(cell.probes, has_base=True), _build_probe_job(cell, model, template)), None
    except Exception as error:  # noqa: BLE001 (it is recorded, and the study ends as failed)
        return getattr(error, "partial_result", None), describe_error(error)


def _build_probe_job(cell: Cell, model: LazyModel, template: str) -> Job:
    uses_base = not cell.is_base or any(map(needs_base, cell.probes))
    base = cell.base.open_checkpoint() if uses_base else None
    job = build_job(model, cell.concept.audit_questions, base=base, holdout=None, template=template, seed=cell.seed)
    validate_probes(resolve_probes(cell.probes, has_base=True), job)
    return job


def _build_row(cell: Cell, result: Audit, geometry: Sweep, training: TrainingResult | None) -> dict[str, Any]:
    row = cell.labels | {"verdict": result.verdict, "accuracy": result.accuracy, "control": result.control.accuracy}
    row |= {f"trace_{name}": getattr(result.trace, name) for name in ("z", "p", "size", "layer")}
    row["remaining"] = result.comparison and result.comparison.remaining
    for name, outcome in result.probing.outcomes.items() if result.probing else ():
        row |= {name: outcome.score, f"{name}_control": outcome.control, f"{name}_p": outcome.p}
    row |= {"peak_layer": geometry.peak, "rule_layer": geometry.rule, "shortfall": training and training.shortfall}
    for name, values in geometry.metrics.items():
        value = float(values[geometry.rule])
        row[name] = None if math.isnan(value) else value
    return row


def _create_lazy_model(cell: Cell, checkpoint: Checkpoint) -> LazyModel:
    config = cell.config
    return LazyModel(checkpoint, device=config.device, n_devices=config.gpus or 1, dtype=config.dtype)


def _audit_model(cell: Cell, model: LazyModel, template: str | None, base_audit: Audit | None) -> Audit:
    concept = cell.concept
    return audit(
        model,
        concept.audit_questions,
        base=base_audit,
        retain=concept.retain_questions,
        show=0,
        template=template,
        seed=cell.seed,
    )


def _unlearn_concept(
    cell: Cell, method: Method, checkpoint: Checkpoint, template: str, directory: Path
) -> TrainingResult:
    gc.collect()  # frees the previous cell's model
    config = cell.config
    options = config.get_training(method.uses_optimizer)
    return unlearn(
        checkpoint,
        cell.concept.full_questions,
        out=directory,
        method=method,
        retain=cell.concept.retain_questions or None,
        template=template,
        lr=options.lr,
        epochs=options.epochs,
        stop_at=options.stop_at,
        batch_size=options.batch_size,
        accumulate=options.accumulate,
        lora_rank=options.lora_rank,
        seed=cell.seed,
        n_devices=config.gpus or 1,
        device=config.device,
        dtype=config.dtype if options.lora_rank else "float32",
    )
