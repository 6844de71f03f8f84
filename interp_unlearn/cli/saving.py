"""Save a command's result, whatever has happened to its output directory or to a later stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

import interp_unlearn as iu
from interp_unlearn.outputs import save_with_fallback


def save_result(result: Any, directory: Path, overwrite: bool, view: Any = None) -> Path:
    """Save `result`, and return the directory that it went to."""

    def write_files(destination: Path, overwrite: bool) -> None:
        iu.save(result, destination, overwrite=overwrite, view=view)

    return save_with_fallback(write_files, directory, overwrite)


@contextmanager
def save_partial_result(directory: Path, overwrite: bool) -> Iterator[None]:
    """If the block raises after some of its work has finished, save that before the exception goes on."""
    try:
        yield
    except BaseException as error:
        if hasattr(error, "partial_result"):
            typer.echo(f"What had finished is in {save_result(error.partial_result, directory, overwrite)}", err=True)
        raise
