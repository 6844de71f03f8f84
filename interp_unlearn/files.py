"""Write files atomically, and overwrite only on request."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from interp_unlearn.errors import InputError

RESUME_PREFIX = ".resume-"
_PARTIAL_PREFIX = ".partial-"
_MIN_FREE_BYTES = 20_000_000  # above the size of a typical audit's files
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def check_output_directory(directory: Path, overwrite: bool = False) -> None:
    """Refuse an output directory before the work that would fill it."""
    try:
        nearest = _find_existing_ancestor(directory)
        if not nearest.exists():
            raise InputError(
                f"{nearest} is a link to {nearest.readlink()}, which does not exist. Name another directory."
            )
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file. Name a directory to write to.")
        tempfile.TemporaryFile(dir=nearest, prefix=_PARTIAL_PREFIX).close()
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}. Name another directory.") from None
    if not overwrite and not is_empty_directory(directory):
        raise InputError(f"{directory} is not empty. Name a new directory, or pass `overwrite`.")
    check_disk_space(directory, _MIN_FREE_BYTES)


def is_empty_directory(directory: Path) -> bool:
    """Whether `directory` is absent, or has only what an interrupted run left."""
    return all(path.name.startswith((_PARTIAL_PREFIX, RESUME_PREFIX)) for path in directory.glob("*"))


def check_disk_space(directory: Path, required_bytes: int) -> None:
    """Raise `InputError` unless the file system of `directory` has `required_bytes` free."""
    free_bytes = shutil.disk_usage(_find_existing_ancestor(directory)).free
    if free_bytes < required_bytes:
        raise InputError(
            f"{directory} needs {required_bytes / 1e6:,.0f} MB of disk space, and has {free_bytes / 1e6:,.0f} MB. "
            "Free some, or name another directory."
        )


def _find_existing_ancestor(path: Path) -> Path:
    """A dangling link exists, for this purpose."""
    for ancestor in (path, *path.absolute().parents):
        with suppress(FileNotFoundError, NotADirectoryError):
            ancestor.lstat()
            break
    return ancestor


@contextmanager
def write_directory_atomically(
    directory: Path, overwrite: bool = False, stale_files: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a temporary directory whose files move to `directory` once the block succeeds.

    Overwriting replaces files of the same name, deletes `stale_files`, and leaves the others.
    """
    check_output_directory(directory, overwrite)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_find_existing_ancestor(directory), prefix=_PARTIAL_PREFIX) as temporary:
        staging_directory = Path(temporary, "files")
        staging_directory.mkdir()
        yield staging_directory
        if not directory.exists():
            staging_directory.rename(directory)
            return
        moves = {
            directory / file.relative_to(staging_directory): file
            for file in staging_directory.rglob("*")
            if file.is_file()
        }
        for target in moves:
            if (
                target.is_dir()
                or not _find_existing_ancestor(target.parent).is_dir()
                or (target.exists() and not overwrite)
            ):
                raise InputError(f"{target} is in the way of a file to be written. Move it, or name another directory.")
        for target, file in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        for file in set(stale_files) - moves.keys():
            if not file.is_dir():
                file.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Write `content` as indented UTF-8 JSON. NaN raises."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


def format_csv(table: Any) -> str:
    """Format a data frame as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    return table.map(escape_formula).rename(columns=escape_formula).to_csv(index=False, lineterminator="\n")


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `format_csv` added."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def write_csv(path: Path, table: Any) -> None:
    """Write a data frame as `format_csv` formats it."""
    path.write_text(format_csv(table), "utf-8")


def check_output_file(path: Path, overwrite: bool = False) -> None:
    """Raise `InputError` if `path` cannot be written."""
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists. Name a new file{'' if path.is_dir() else ', or pass `overwrite`'}.")
    check_output_directory(path.parent, overwrite=True)


def write_file(path: Path, content: bytes, overwrite: bool = False) -> None:
    """Write one file atomically."""
    check_output_file(path, overwrite)
    with write_directory_atomically(path.parent, overwrite=True) as staging_directory:
        (staging_directory / path.name).write_bytes(content)
