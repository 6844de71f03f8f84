"""`load_questions`: validate records as questions, and report the rows that are invalid."""

import logging
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from interp_unlearn.data.cells import restore_integers
from interp_unlearn.data.choices import AnswerConvention, infer_answer_convention, resolve_choice
from interp_unlearn.data.formats import expand_record, rename_columns
from interp_unlearn.data.questions import Question, QuestionSet, SkippedQuestion
from interp_unlearn.data.sources import Questions, find_concept, load_records
from interp_unlearn.data.tables import InvalidRecord, check_question_count, normalize_column_name
from interp_unlearn.errors import InputError
from interp_unlearn.progress import track_progress

logger = logging.getLogger(__name__)

_LIMIT_ERRORS = ("too_long", "string_too_long")  # pydantic's error types

Row = Question | InvalidRecord | dict[str, Any]


def load_questions(source: Questions, *, columns: Mapping[str, str] | None = None) -> QuestionSet:
    """Load questions. An invalid row is skipped and logged, unless most rows are invalid.

    Args:
        source: A file, `FILE:LIST` for one of its lists or sheets, a bundled concept, a data set as
            `NAME:CONFIG[:SPLIT]`, a list of dicts, a DataFrame or a Hugging Face `Dataset`.
        columns: Maps our field names to yours, as in `{"question": "prompt"}`.

    Returns:
        A list of questions, whose `skipped` attribute has the invalid rows with their reasons.

    Raises:
        InputError: If the source cannot be read, is ambiguous or is over a limit.
    """
    if isinstance(source, QuestionSet) and source and all(isinstance(entry, Question) for entry in source):
        return source
    description = str(source) if isinstance(source, str | Path) else "The question list"
    column_names = _normalize_column_mapping(columns or {})
    if find_concept(source):
        column_names = {}
    records = load_records(source, column_names.get("question", "question"))
    _check_columns(records, column_names, description)
    try:
        rows = list(_expand_records(records, column_names))
    except RecursionError:
        raise InputError(f"{description} is nested too deeply to be a list of questions.") from None
    if not rows:
        raise InputError(f"{description} holds no questions. Give at least one, with a `question` and an `answer`.")
    check_question_count(len(rows), description)

    convention = infer_answer_convention([row for _, row in rows if isinstance(row, dict)])
    questions = QuestionSet()
    first_error = ""
    for number, row in track_progress(rows, "Reading questions"):
        location = f"{description}, question {number}"
        parsed = _parse_row(row, convention, location) if isinstance(row, dict) else row
        if isinstance(parsed, Question):
            questions.append(parsed)
        else:
            questions.skipped.append(SkippedQuestion(parsed.text or f"question {number}", parsed.reason))
            first_error = first_error or f"{location}: {parsed.reason}."
    if len(questions.skipped) > len(questions):
        count = f" {len(questions.skipped):,} of its {len(rows):,} rows cannot be used." if len(rows) > 1 else ""
        raise InputError(first_error + count)
    if questions.skipped:
        logger.warning("Skipped %d of %d rows. The first is %s", len(questions.skipped), len(rows), first_error)
    return questions


def load_optional_questions(source: Questions | None) -> QuestionSet:
    """Load questions that may be absent: None and an empty list give an empty set."""
    if source is None or (isinstance(source, list | tuple) and not source):
        return QuestionSet()
    return load_questions(source)


def _normalize_column_mapping(columns: Mapping[str, str]) -> dict[str, str]:
    names = {
        normalize_column_name(field_name): normalize_column_name(column_name)
        for field_name, column_name in columns.items()
    }
    if unknown := [name for name in names if name not in (*Question.model_fields, "anon_question")]:
        raise InputError(f"Questions have no field {unknown[0]!r}. Choose from {', '.join(Question.model_fields)}.")
    return names


def _check_columns(records: list[Any], column_names: Mapping[str, str], description: str) -> None:
    keys = {key for record in records if isinstance(record, Mapping) for key in record}
    present = set(map(normalize_column_name, keys))
    if present and (absent := [name for name in column_names.values() if name not in present]):
        raise InputError(f"{description} has no column {absent[0]!r}. It has {', '.join(sorted(present)[:20])}.")


def _expand_records(records: list[Any], column_names: Mapping[str, str]) -> Iterator[tuple[int, Row]]:
    """Yield each question's fields with the number of the record that it came from."""
    renamed = [rename_columns(record, column_names) if isinstance(record, Mapping) else record for record in records]
    restore_integers([record for record in renamed if isinstance(record, dict)])
    for number, record in enumerate(renamed, 1):
        if isinstance(record, Question | InvalidRecord):
            yield number, record
        elif not isinstance(record, dict):
            yield number, InvalidRecord("", "expected an object with a `question` and an `answer`")
        else:
            try:
                yield from ((number, fields) for fields in expand_record(record))
            except (ValueError, TypeError) as error:
                yield number, InvalidRecord(str(record.get("question", "")), str(error))


def _parse_row(fields: dict[str, Any], convention: AnswerConvention, location: str) -> Question | InvalidRecord:
    try:
        return Question.model_validate(resolve_choice(fields, convention))
    except ValidationError as error:
        details = error.errors()[0]
        field = details["loc"][0] if details["loc"] else None
        reason = (f"`{field}`: " if field else "") + details["msg"].removeprefix("Value error, ")
        if details["type"] == "missing":
            reason = f"`{field}` is missing or empty. If it has another name, map it with `columns`, as {field}=NAME"
        if details["type"] in _LIMIT_ERRORS:
            raise InputError(f"{location}: {reason}.") from None
    except (ValueError, TypeError) as error:
        reason = str(error)
    text = str(fields.get("question", "")).encode(errors="replace").decode()
    return InvalidRecord(text, textwrap.shorten(reason, 300))
