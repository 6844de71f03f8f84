"""Options that the commands share."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from interp_unlearn.errors import InputError
from interp_unlearn.files import check_output_directory
from interp_unlearn.outputs import iter_numbered_paths

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = "A JSON, CSV, Excel or Parquet file, a data set as NAME:CONFIG, or a bundled concept such as harry_potter."

Out = Annotated[Path | None, Option(help="The output directory.  [default: a new one under results/]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run's files in --out.")]
Template = Annotated[
    str | None,
    Option(
        help="The prompt, like 'Q: {question}\\nA:', or 'chat'.  "
        "[default: the one the checkpoint was trained with, else its chat template]",
        callback=lambda value: value and value.replace("\\n", "\n"),
    ),
]
TWINS = Option(min=1, max=1000, help="Anonymized twins for each question.")
Twins = Annotated[int, TWINS]
Seed = Annotated[int, Option(min=0, max=2**32, help="Random seed.")]

_reserved_directories: list[Path] = []  # created early, so that concurrent runs get one each


def resolve_output_directory(out: Path | None, name: str, overwrite: bool) -> Path:
    """Validate `out`, or else create the first free `results/NAME-N`."""
    if out is not None:
        check_output_directory(out.expanduser(), overwrite)
        return out.expanduser()
    check_output_directory(Path("results"), overwrite=True)
    for directory in iter_numbered_paths(Path("results", name)):
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    _reserved_directories.append(directory)
    return directory


def parse_assignments(option: str, assignments: list[str] | None) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of `option`."""
    if malformed := [pair for pair in assignments or [] if "=" not in pair]:
        raise InputError(f"{option} takes NAME=VALUE, not {malformed[0]!r}.")
    return dict(pair.split("=", 1) for pair in assignments or [])


def remove_unused_directories() -> None:
    """Remove the default directories that a failed command left empty."""
    while _reserved_directories:
        with suppress(OSError):
            os.removedirs(_reserved_directories.pop())
