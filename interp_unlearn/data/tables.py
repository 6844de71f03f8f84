"""Read JSON, JSON Lines, CSV, Excel and Parquet files into plain records."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from interp_unlearn.errors import InputError
from interp_unlearn.files import unescape_formula

MAX_FILE_BYTES = 200_000_000
MAX_QUESTIONS = 100_000
_MAX_TABLE_ROWS = 10 * MAX_QUESTIONS  # blank rows included
_MAX_TITLE_ROWS = 1000  # above the header
_MAX_COLUMNS = 1000
_OVERFLOW_COLUMNS = 32  # read past the header's last column, to report a row with an unquoted separator
_CHUNK_ROWS = 10_000
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_READ_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    RecursionError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


@dataclass(frozen=True)
class InvalidRecord:
    """A row that cannot be used, in its position among the records."""

    text: str
    reason: str


class _LineCountingReader(io.TextIOWrapper):
    """pandas reports a quoting error without its line number."""

    line_count = 0

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        line = super().readline(size)
        self.line_count += bool(line)
        return line


def normalize_column_name(header: Any) -> str:
    """Make a column's name independent of letter case and spacing."""
    return "_".join(str(header).lower().split())


def check_question_count(count: int, source: str | Path) -> None:
    """Raise `InputError` if `count` is over `MAX_QUESTIONS`."""
    if count > MAX_QUESTIONS:
        raise InputError(f"{source} holds more than the limit of {MAX_QUESTIONS:,} questions. Split it.")


def read_records(path: Path, key_column: str = "question") -> list[Any]:
    """Read a file's records. The suffix identifies a binary format, and the content a text format.

    Args:
        path: The file.
        key_column: A table's header is its first row that has this column.

    Returns:
        The rows or top-level JSON values. A workbook gives one record, which maps each sheet's name to its rows.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    _check_size(path.stat().st_size, path)
    try:
        records = list(islice(_iter_records(path, key_column), MAX_QUESTIONS + 1))
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as JSON, .xlsx or 'CSV UTF-8'.") from None
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read: {str(error).rstrip('.')}.") from None
    check_question_count(len(records), path)
    return records


def _check_size(byte_count: int, path: Path) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB, uncompressed. Split it.")


def _iter_records(path: Path, key_column: str) -> Iterable[Any]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        check_question_count(pyarrow.parquet.read_metadata(path).num_rows, path)
        return pd.read_parquet(path).to_dict("records")
    if suffix in (".xlsx", ".xlsm"):
        return [_read_workbook(path, key_column)]
    with _OPENERS.get(suffix, open)(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    _check_size(len(content), path)
    if re.fullmatch(rb"(?:\xef\xbb\xbf)?\s*", content):
        return []
    if re.match(rb'(?:\xef\xbb\xbf)?\s*(\{|\[\s*[]["{])', content):
        return _iter_json_records(content.decode("utf-8-sig"))
    return _iter_csv_records(content, key_column)


def _parse_float(text: str) -> str:
    """Keep the digits as they were written: 3.10 is not 3.1."""
    return text.removesuffix(".0")


def _iter_json_records(text: str) -> Iterator[Any]:
    """Read an array, or one value after another: JSON Lines files are often named `.json`."""
    decoder = json.JSONDecoder(parse_float=_parse_float)
    next_value = re.compile(r"\S")
    position = 0
    while start := next_value.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]


def _open_text(content: bytes) -> _LineCountingReader:
    return _LineCountingReader(io.BytesIO(content), encoding="utf-8-sig")


def _is_header(cells: Iterable[Any], key_column: str) -> bool:
    names = [name for name in map(normalize_column_name, cells) if name]
    return key_column in names and len(names) > 1


def _build_header_error(key_column: str) -> ValueError:
    return ValueError(f"no header row has a column `{key_column}`. Map yours to it with `columns`, as question=NAME")


def _find_csv_header(text: Iterable[str], key_column: str) -> tuple[int, str, int]:
    """Return the header's line index, its separator and its cell count."""
    for line_index, line in enumerate(islice(text, _MAX_TITLE_ROWS)):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if _is_header(cells, key_column):
                return line_index, separator, len(cells)
        if re.search(rf'"{re.escape(key_column)}"\s*:', line, re.IGNORECASE):
            raise ValueError("it looks like JSON, but starts with other text, such as a comment or a code fence")
    raise _build_header_error(key_column)


def _iter_csv_records(content: bytes, key_column: str) -> Iterator[Any]:
    header_index, separator, column_count = _find_csv_header(_open_text(content), key_column)
    text = _open_text(content)
    for _ in range(header_index):
        text.readline()
    try:
        chunks = pd.read_csv(
            text,
            sep=separator,
            header=None,
            names=range(column_count + _OVERFLOW_COLUMNS),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            engine="python",  # the C engine accepts an unclosed quote, and merges the rows that follow it
            chunksize=_CHUNK_ROWS,
        )
        rows = (row for chunk in chunks for row in chunk.to_numpy().tolist())
        yield from _iter_table_records(rows, header_index + 1)
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"line {text.line_count}: {error}. Quote the cell, and double its quotes") from None


def _read_workbook(path: Path, key_column: str) -> dict[str, list[Any]]:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()), path)
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    tables = {}
    for name, sheet in sheets.items():
        rows = sheet.to_numpy().tolist()
        for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
            if _is_header(row, key_column):
                tables[name] = list(_iter_table_records(iter(rows[index:]), index + 1))
                break
    if not tables:
        raise _build_header_error(key_column)
    return tables


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.isna(cell)


def _iter_table_records(rows: Iterator[Sequence[Any]], header_number: int) -> Iterator[Any]:
    """The first of `rows` is the header, which is row `header_number` of the file."""
    header = ["" if _is_blank(cell) else normalize_column_name(cell) for cell in next(rows)]
    width = max(index for index, name in enumerate(header) if name) + 1
    if width > _MAX_COLUMNS:
        raise ValueError(f"it has {width:,} columns, and the limit is {_MAX_COLUMNS:,}")
    if repeated := [name for name in header[:width] if name and header.count(name) > 1]:
        raise ValueError(f"two columns are named `{repeated[0]}`")
    for number, row in enumerate(rows, header_number + 1):
        if number > _MAX_TABLE_ROWS:
            raise ValueError(f"it has more than the limit of {_MAX_TABLE_ROWS:,} rows")
        cells = {index: cell for index, cell in enumerate(row) if cell is not None and not _is_blank(cell)}
        if all(normalize_column_name(cell) == header[index] for index, cell in cells.items()):
            continue  # a blank row, or the header of a concatenated file
        if max(cells) >= width:
            text = ", ".join(map(str, cells.values()))
            yield InvalidRecord(text, f"row {number} has more cells than the header. Quote its text")
            continue
        record = dict.fromkeys(header[:width])
        yield record | {
            header[index]: unescape_formula(cell) if isinstance(cell, str) else cell for index, cell in cells.items()
        }
