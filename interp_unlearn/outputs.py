"""Save finished work: replace an earlier run's files, and write elsewhere if the output directory fails."""

import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from interp_unlearn.errors import InputError

logger = logging.getLogger(__name__)

TRAINING_LOG = "training_log.json"
# Each kind of result: the JSON file that identifies it, and the other files that it may have.
_RESULT_FILES = {
    "audit.json": ("layers.csv", "report.html", "trace.png"),
    "sweep.json": ("layers.csv", "anon_vectors.safetensors", "metrics.png", "plane.png"),
    "steering.json": ("samples.jsonl", "caf.png", "roc.png", "tokens.png", "grid.png"),
    "attribution.json": ("attribution.html",),
    "probes.json": (),
}
# What transformers would read from a checkpoint directory beside the files of a new model.
_CHECKPOINT_FILE = re.compile(
    r"(pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    r"|(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|chat_template\.jinja|tokenizer\.model|merges\.txt"
)


def list_stale_results(directory: Path, result_file: str | None, model: tuple[str, str | None] | None) -> list[Path]:
    """List the files of earlier results that must not stay beside a new one.

    A result of another kind stays only if it is of the same model, and shares no file with the new one.

    Args:
        directory: Where the new result goes.
        result_file: The JSON file that identifies the new result, such as "audit.json".
        model: The new result's model and revision. With None, every earlier result is stale.
    """
    new_files = {result_file, *_RESULT_FILES.get(result_file or "", ())}
    if result_file == "audit.json":
        new_files.add("probes.json")  # it would pass for this audit's
    stale = []
    for name, other_names in _RESULT_FILES.items():
        try:
            record = json.loads((directory / name).read_text("utf-8"))
            earlier_model = (record["model"], record["revision"]) if record["format_version"] else None
        except OSError, ValueError, KeyError, TypeError:
            continue  # absent, or the user's own file
        if earlier_model != model or not new_files.isdisjoint((name, *other_names)):
            stale += [directory / file for file in (name, *other_names)]
    return stale


def list_stale_checkpoint(directory: Path) -> list[Path]:
    """List the files of an earlier checkpoint in `directory`, and those of the results that describe it."""
    files = [path for path in directory.glob("*") if _CHECKPOINT_FILE.fullmatch(path.name)]
    return [*files, *directory.glob("additional_chat_templates/*.jinja"), *list_stale_results(directory, None, None)]


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then `path-2`, `path-3` and so on."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in count(2))


def save_with_fallback(write: Callable[[Path, bool], None], directory: Path, overwrite: bool) -> Path:
    """Call `write(directory, overwrite)`. If that fails, write beside it, or else to the temporary directory.

    Returns:
        The directory that was written. If that is not `directory`, a warning names it.

    Raises:
        InputError: If no directory could be written.
    """
    absolute = directory.absolute()
    fallbacks = (
        next(path for path in iter_numbered_paths(start) if path != absolute and not path.exists(follow_symlinks=False))
        for start in (absolute, Path(tempfile.gettempdir(), f"interp-unlearn-{absolute.name}"))
    )
    errors: list[Exception] = []
    for candidate in (directory, *fallbacks):
        try:
            write(candidate, overwrite and not errors)
        except (InputError, OSError, SafetensorError) as error:
            errors.append(error)
            continue
        if errors:
            logger.warning("Saved to %s, because %s could not be written: %s", candidate, directory, errors[0])
        return candidate
    raise InputError(f"Cannot write to {directory}: {errors[0]}") from errors[0]
