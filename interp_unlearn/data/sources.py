"""Resolve what a user names as questions (a file, a bundled concept, a data set or Python objects) to records."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from interp_unlearn.data.formats import flatten_records
from interp_unlearn.data.tables import MAX_QUESTIONS, check_question_count, read_records
from interp_unlearn.errors import InputError

Questions = str | Path | Iterable[Any]  # of questions or dicts, or a data frame

CONCEPTS_DIRECTORY = Path(__file__).parent / "concepts"
COMMON_KNOWLEDGE = Path(__file__).with_name("common_knowledge.csv")
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".gz")


def list_concepts() -> list[str]:
    """List the bundled concepts. Each has retain questions under its name plus `_retain`."""
    return sorted(path.stem for path in CONCEPTS_DIRECTORY.glob("*.csv") if not path.stem.endswith("_retain"))


def find_concept(source: Questions) -> Path | None:
    """Return the file of the bundled concept that `source` names. A user's file of that name takes precedence."""
    if not isinstance(source, str | Path) or Path(source).expanduser().is_file():
        return None
    name = str(source).lower().replace("-", "_").replace(" ", "_")
    return CONCEPTS_DIRECTORY / f"{name}.csv" if name.removesuffix("_retain") in list_concepts() else None


def find_bundled_retain(source: Questions) -> str | None:
    """Return the name of the retain questions, if `source` names a bundled concept."""
    path = find_concept(source)
    return f"{path.stem}_retain" if path and not path.stem.endswith("_retain") else None


def split_selectors(source: str | Path, directory: Path = Path()) -> tuple[Path | None, list[str]]:
    """Split `PATH:SELECTOR:...` into the longest existing path under `directory`, if any, and its selectors."""
    parts = str(source).split(":")
    for count in range(len(parts), 0, -1):
        path = directory / Path(":".join(parts[:count])).expanduser()
        if parts[0] and path.exists():
            return path, parts[count:]
    return None, parts[1:]


def load_records(source: Questions, key_column: str) -> list[Any]:
    """Load one record for each question of `source`. `key_column` is the user's name for the `question` field."""
    if isinstance(source, str | Path):
        return _load_named_records(source, key_column)
    if isinstance(source, Mapping):
        raise InputError("Expected a list of questions, not a mapping. From a data set, pass one split.")
    if not isinstance(source, Iterable):
        raise InputError(f"Expected a path, a name or a list of questions, not a {type(source).__name__}.")
    return flatten_records(_convert_to_records(source, "The question list"), key_column, "The question list")


def _load_named_records(source: str | Path, key_column: str) -> list[Any]:
    if concept := find_concept(source):
        return read_records(concept)
    path, selectors = split_selectors(source)
    if path and not path.is_dir():
        return flatten_records(read_records(path, key_column), key_column, str(path), ":".join(selectors))
    name = str(path) if path else str(source).partition(":")[0]
    hub_name = _HUB_NAME.fullmatch(name)
    is_mistyped_file = name.lower().endswith(_FILE_SUFFIXES) or (hub_name and Path(hub_name["owner"]).is_dir())
    if not path and (not hub_name or is_mistyped_file):
        concepts = ", ".join(list_concepts())
        raise InputError(f"{source} is not a file, a data set (OWNER/NAME:CONFIG) or a bundled concept ({concepts}).")
    records = _convert_to_records(_load_dataset(name, selectors), str(source))
    return flatten_records(records, key_column, str(source))


def _load_dataset(name: str, selectors: list[str]) -> Any:
    """Load one split of a data set on the hub or in a directory. `selectors` are its configuration and its split."""
    import datasets

    if len(selectors) > 2:
        raise InputError(f"Name a data set as NAME:CONFIG or NAME:CONFIG:SPLIT, not with {len(selectors)} colons.")
    config, split = [*selectors, "", ""][:2]
    is_saved = any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json"))
    try:
        dataset = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, config or None)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"Cannot load the data set {name!r}: {' '.join(str(error).split())[:400]}") from error
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    split = split or (config if is_saved else "")  # `save_to_disk` keeps splits, but no configurations
    if not split and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        example = f"{name}:{'' if is_saved else config}:{next(iter(splits))}"
        raise InputError(f"{name} has the splits {', '.join(splits)}. Choose one, as in {example}.")
    return splits[split]


def _convert_to_records(rows: Any, description: str) -> list[Any]:
    if hasattr(rows, "iloc"):
        check_question_count(len(rows), description)
        return rows.to_dict("records")
    records = list(islice(rows, MAX_QUESTIONS + 1))
    check_question_count(len(records), description)
    # A data set stores a `ClassLabel` column as integers, which would be read as the answers.
    for column, feature in (getattr(rows, "features", None) or {}).items():
        if hasattr(feature, "int2str"):
            for record in records:
                record[column] = feature.names[record[column]] if record[column] >= 0 else None
    return records
