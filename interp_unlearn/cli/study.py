"""`interp-unlearn study`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import interp_unlearn as iu


def study(
    grid: Annotated[Path, Argument(help="A TOML file that lists models, concepts, methods, probes and seeds.")],
    out: Annotated[Path | None, Option(help="The directory to write or resume.  [default: results/GRID]")] = None,
    ray: Annotated[str | None, Option(help="Run the cells on the Ray cluster at this address, or 'auto'.")] = None,
) -> None:
    """Unlearn, audit and probe every cell of a grid. Run it again to resume."""
    from interp_unlearn.studies.config import load_study_config

    load_study_config(grid.expanduser())
    result = iu.study(grid, out=out, ray=ray, on_cell=_print_cell)
    counts = f"{len(result.results)} cells, {result.reused} reused, {len(result.failed)} failed"
    typer.echo(f"{counts}: {result.folder / 'results.csv'}")
    if "skipped" in result.results and (incomplete_count := (result.results.skipped > 0).sum()):
        typer.echo(f"{incomplete_count} cells left questions out, up to {result.results.skipped.max():.0f} each.")
    if len(result.failed):
        raise typer.Exit(1)


def _print_cell(row: dict[str, Any]) -> None:
    outcome = row["verdict"] if row["status"] == "done" else f"failed. {row['error']}"
    typer.echo(f"{row['model']}, {row['concept']}, {row['method']}, seed {row['seed']}: {outcome}")
    if row.get("skipped"):
        typer.echo(
            f"  {row['skipped']} of {row['skipped'] + row['questions']} questions were not used: see audit.json."
        )
    if row.get("shortfall"):
        typer.echo(f"  {row['shortfall']}")
