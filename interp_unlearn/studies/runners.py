"""Run cells in this process or on a Ray cluster. Each runner yields a cell with its output, or with its exception."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from interp_unlearn.errors import InputError
from interp_unlearn.studies import execution
from interp_unlearn.studies.cells import Cell

FinishedCell = tuple[Cell, execution.CellOutput | Exception]


def run_in_process(cells: Sequence[Cell]) -> Iterator[FinishedCell]:
    """Run `cells` in order."""
    for _, group in groupby(cells, key=lambda cell: cell.base_key):
        group_cells = list(group)
        base_audit = _capture_exception(partial(execution.audit_base, group_cells[0]))
        for cell in group_cells:
            yield (
                cell,
                base_audit
                if isinstance(base_audit, Exception)
                else _capture_exception(partial(execution.run_cell, cell, base_audit)),
            )


def run_on_ray(cells: Sequence[Cell], address: str) -> Iterator[FinishedCell]:
    """Run `cells` on the cluster at `address`. Ray retries a task elsewhere if its worker dies."""
    try:
        import ray
    except ImportError:
        raise InputError("`ray` needs Ray. Install this package's [ray] extra.") from None
    try:
        ray.init(address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError) as error:
        raise InputError(f"There is no Ray cluster at {address}. `ray start --head` starts one.") from error
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        max_gpu_count = int(max(node.get("GPU", 0) for node in nodes))
        gpu_count = min(max_gpu_count, 1) if cells[0].config.gpus is None else cells[0].config.gpus
        if gpu_count > max_gpu_count:
            raise InputError(
                f"Each cell asks for {gpu_count} GPUs, but no node has more than {max_gpu_count}. Lower `gpus`."
            )
        audit_base, run_cell = (
            ray.remote(num_gpus=gpu_count)(function) for function in (execution.audit_base, execution.run_cell)
        )
        pending: dict[Any, Cell] = {}
        for _, group in groupby(cells, key=lambda cell: cell.base_key):
            group_cells = list(group)
            base_audit = audit_base.remote(group_cells[0])
            pending |= {run_cell.remote(cell, base_audit): cell for cell in group_cells}
        while pending:
            (finished,), _ = ray.wait(list(pending))
            yield pending.pop(finished), _capture_exception(partial(ray.get, finished))
    finally:
        ray.shutdown()


def _capture_exception(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:  # noqa: BLE001 (it is recorded, and the study ends as failed)
        return getattr(error, "cause", error).with_traceback(None)  # which would keep its models in memory
