"""Undo what spreadsheets and data frames do to a cell: lists as text, integers as floats, missing-value markers."""

import ast
import datetime
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp_unlearn.data.text import contains_phrase

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_LIST_ENTRY = re.compile(rf"""{_QUOTED}|[^\s,\[\]'"][^,\[\]]*""")
_QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*+)*\]")
_PIPE_LIST = re.compile(r"[\w .'’-]+(?:\|[\w .'’-]+)+")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_WHOLE_FLOAT = re.compile(r"-?(\d+)\.0")
# What R, pandas, Excel and databases write for a missing value.
_MISSING_MARKERS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-"})


def convert_cell(value: Any) -> Any:
    """Convert a cell to plain Python values. An empty cell is None, and a float is text."""
    if isinstance(value, str):
        return value if value.strip() else None
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [convert_cell(entry) for entry in value]
    if isinstance(value, Mapping):
        return {key: convert_cell(entry) for key, entry in value.items()}
    if value is None or pd.isna(value) is True:
        return None
    if isinstance(value, datetime.date):
        return f"{value.day} {value:%B} {value.year}"
    return str(value).removesuffix(".0") if isinstance(value, float | bool | datetime.time) else value


def restore_integers(records: Sequence[dict[str, Any]]) -> None:
    """Rewrite 1879.0 as 1879, in place. A short one, which may be a version, changes only in a numeric column."""
    cells = [(record, name, value) for record in records for name, value in record.items() if isinstance(value, str)]
    text_columns = {
        name for _, name, value in cells if not _NUMBER.fullmatch(value.strip()) and not is_missing_marker(value, "")
    }
    for record, name, value in cells:
        match = _WHOLE_FLOAT.fullmatch(value.strip())
        if match and (name not in text_columns or len(match[1]) > 2):
            record[name] = match[0].removesuffix(".0")


def is_missing_marker(value: Any, row_text: str) -> bool:
    """Whether a cell such as `NA` means "no value". It does not if the row's question or answer has that word."""
    if not isinstance(value, str) or value.strip().casefold() not in _MISSING_MARKERS:
        return False
    return value.strip() == "-" or not contains_phrase(row_text, value)


def parse_list(value: Any) -> Any:
    """Parse a list in a cell: `a|b`, or in brackets, as JSON, pandas and NumPy write it."""
    if isinstance(value, int | float):
        return [value]
    if isinstance(value, list | tuple):
        return [entry for entry in value if entry is not None]
    if not isinstance(value, str):
        return value
    if not (value.strip().startswith("[") and value.strip().endswith("]")):
        return value.split("|")
    return [_parse_literal(entry) if entry[0] in "'\"" else entry for entry in _LIST_ENTRY.findall(value)]


def _parse_literal(literal: str) -> str:
    try:
        with warnings.catch_warnings(action="error", category=SyntaxWarning):
            text = ast.literal_eval(literal)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as a surrogate pair
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the list entry {literal} has an invalid escape. Double each backslash") from error


def parse_answers(value: Any) -> list[Any]:
    """List the acceptable answers in an `answer` cell. The first is the canonical one."""
    if isinstance(value, Mapping):  # SQuAD, TriviaQA, CounterFact and Seyitoğlu et al.
        keys = ("text", "value", "str", "kw", "aliases")
        return [answer for key in keys for answer in parse_answers(value.get(key))]
    if isinstance(value, str) and (_QUOTED_LIST.fullmatch(value.strip()) or _PIPE_LIST.fullmatch(value)):
        return [entry for entry in parse_list(value) if entry.strip()]
    if isinstance(value, list):
        nested = ([entry] if isinstance(entry, str) else parse_answers(entry) for entry in value)
        return [answer for answers in nested for answer in answers]
    return [] if value is None else [value]
