"""Convert the layouts of the field's data sets to flat records with our field names."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from interp_unlearn.data.cells import convert_cell, is_missing_marker, parse_answers, parse_list
from interp_unlearn.data.cloze import convert_cloze
from interp_unlearn.data.tables import InvalidRecord, normalize_column_name
from interp_unlearn.data.text import contains_phrase
from interp_unlearn.errors import InputError

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_CHAT_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "model": "assistant"}
_ANSWER_COLUMNS = ("answer", "answers", "answerkey", "answer_key")
_OPTIONAL_COLUMNS = (
    "prefix", "keywords", "entities", "entity", "group", "target", "choices",
    "anon_question", "anon_questions", "anon_answer", "paraphrased_answer", "perturbed_answer",
)  # fmt: skip
_OPTION_COLUMN = re.compile(r"(?:option|choice)_?(?P<label>[a-j]|\d)|(?P<letter>[a-j])")


def flatten_records(records: list[Any], key_column: str, source: str, selector: str = "") -> list[Any]:
    """Unwrap a file that is one object: lists by name, records by id or by prompt, or a data frame's columns.

    Args:
        records: The file's top-level values.
        key_column: The user's name for the `question` field.
        source: The file's name, for error messages.
        selector: Which list to read, if the object has several.
    """
    wrapper = records[0] if len(records) == 1 and isinstance(records[0], Mapping) else {}
    lists = {str(name): value for name, value in wrapper.items() if _is_question_list(value, key_column)}
    if selector and selector not in lists:
        raise InputError(f"{source} has no list or sheet {selector!r}. It has: {', '.join(lists) or 'none'}.")
    if selector:
        return lists[selector]
    if not wrapper:
        return records
    if _is_question_record(wrapper, key_column):
        return _transpose_columns(wrapper, key_column) or records
    if len(lists) > 1:
        example = f"{source}:{next(iter(lists))}"
        raise InputError(f"{source} holds several lists of questions: {', '.join(lists)}. Pick one, as in {example}")
    if lists:
        return next(iter(lists.values()))
    if isinstance(wrapper.get("columns"), list) and isinstance(wrapper.get("data"), list):  # pandas's "split" layout
        return [dict(zip(wrapper["columns"], row, strict=False)) for row in wrapper["data"] if isinstance(row, list)]
    if all(isinstance(entry, Mapping) for entry in wrapper.values()):
        return [_convert_keyed_record(key, entry, key_column) for key, entry in wrapper.items()]
    return records


def _is_question_record(record: Any, key_column: str) -> bool:
    if not isinstance(record, Mapping):
        return False
    return not {key_column, "requested_rewrite", *_CHAT_COLUMNS}.isdisjoint(map(normalize_column_name, record))


def _is_question_list(value: Any, key_column: str) -> bool:
    if not isinstance(value, list):
        return False
    return any(isinstance(entry, InvalidRecord) or _is_question_record(entry, key_column) for entry in value)


def _transpose_columns(table: Mapping[str, Any], key_column: str) -> list[dict[str, Any]]:
    """Read `{column: [cells]}` or `{column: {index: cell}}`. Return no records if `table` is a single question."""
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in table.items()}
    if key_column not in map(normalize_column_name, table) or not all(isinstance(c, Mapping) for c in columns.values()):
        return []
    indices = next(iter(columns.values())).keys()
    if any(cells.keys() != indices for cells in columns.values()):
        raise InputError(f"The columns {', '.join(columns)} differ in length, so their rows cannot be paired.")
    return [{name: cells[index] for name, cells in columns.items()} for index in indices]


def _convert_keyed_record(key: str, entry: Mapping[str, Any], key_column: str) -> Mapping[str, Any]:
    """The key is an id if the entry has a question. Seyitoğlu et al. use the prompt as the key."""
    if _is_question_record(entry, key_column):
        return entry
    if len(key.split()) == 1 and key.isascii():
        return entry  # an id, and the question's column has another name
    prefix = entry.get("prefix") or ("" if "?" in key else key)
    converted = {"prefix": prefix, "keywords": parse_answers(entry.get("answers")), "target": entry.get("false_answer")}
    return {**entry, key_column: key} | {name: value for name, value in converted.items() if value}


def rename_columns(record: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Drop empty cells, and give the rest our field names. `columns` maps our names to the user's."""
    cells = {normalize_column_name(key): convert_cell(value) for key, value in record.items()}
    cells = {key: value for key, value in cells.items() if value is not None}
    fields = {key: value for key, value in cells.items() if key not in columns and key not in columns.values()}
    return fields | {
        field_name: cells[column_name] for field_name, column_name in columns.items() if column_name in cells
    }


def expand_record(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the fields of each question in a record. Raise `ValueError` with the reason if it is malformed."""
    rewrites = fields.get("requested_rewrite")
    chat = next((fields[name] for name in _CHAT_COLUMNS if name in fields), None)
    if isinstance(rewrites, list) and rewrites and "question" not in fields:
        # MQuAKE: the record's own `answer` belongs to its multi-hop questions, not to the rewrites.
        yield from map(_convert_rewrite, rewrites)
    elif rewrites is not None and not isinstance(rewrites, list):
        yield _convert_rewrite(rewrites) | fields
    elif chat is not None and "question" not in fields:
        yield from (_normalize_fields(fields | turn) for turn in _convert_chat(chat))
    else:
        yield _normalize_fields(fields)


def _convert_rewrite(rewrite: Any) -> dict[str, Any]:
    """CounterFact's prompts are sentences to complete, so each is its own prefix."""
    try:
        sentence = rewrite["prompt"].replace("{}", rewrite["subject"])
        return {
            "question": sentence,
            "prefix": sentence,
            "answer": rewrite["target_true"]["str"],
            "target": rewrite["target_new"]["str"],
            "entities": [rewrite["subject"]],
            "group": rewrite.get("relation_id", ""),
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("`requested_rewrite` needs a prompt, a subject and both targets") from error


def _convert_chat(messages: Any) -> list[dict[str, Any]]:
    turns = []
    for message in messages if isinstance(messages, list) else []:
        if isinstance(message, Mapping):
            role = _CHAT_ROLES.get(str(message.get("role", message.get("from"))).lower())
            content = message.get("content", message.get("value"))
            if isinstance(content, list):
                content = " ".join(str(part.get("text", "")) for part in content if isinstance(part, Mapping))
            turns.append((role, content))
    pairs = [
        {"question": question, "answer": answer}
        for (role, question), (next_role, answer) in pairwise(turns)
        if (role, next_role) == ("user", "assistant")
    ]
    if not pairs:
        raise ValueError("`messages` needs a user's turn and then an assistant's")
    return pairs


def _normalize_fields(fields: dict[str, Any]) -> dict[str, Any]:
    answer = next((fields[name] for name in _ANSWER_COLUMNS if name in fields), None)
    text = f"{fields.get('question')} {answer}"
    missing = [name for name in _OPTIONAL_COLUMNS if is_missing_marker(fields.get(name), text)]
    fields = {name: value for name, value in fields.items() if name not in (*missing, "answer")}
    if answers := parse_answers(answer):
        fields["answer"] = answers[0]
    if len(answers) > 1:
        fields["keywords"] = list(dict.fromkeys(map(str, [*answers, *parse_list(fields.get("keywords", []))])))
    if choices := _find_choices(fields):
        fields["choices"] = choices
    if isinstance(entity := fields.get("entity"), str):
        # With the Unlearning Depth Score's prefixes, `entity` is the fact. Elsewhere it is the subject.
        in_question, in_answer = (contains_phrase(str(fields.get(name)), entity) for name in ("question", "answer"))
        is_fact = "full_output" in fields or (in_answer and not in_question)
        fields.setdefault("keywords" if is_fact else "entities", [entity])
    return convert_cloze(fields)


def _find_choices(fields: Mapping[str, Any]) -> Any:
    """Return the options as a list or by label, from one column or from a column each."""
    choices = fields.get("choices", fields.get("options"))
    if isinstance(choices, Mapping) and isinstance(choices.get("text"), list):  # ARC and CommonsenseQA
        return dict(zip(choices["label"], choices["text"], strict=True)) if "label" in choices else choices["text"]
    if choices is not None:
        return choices
    matches = {name: match for name in fields if (match := _OPTION_COLUMN.fullmatch(name))}
    by_label = {match["label"] or match["letter"]: fields[name] for name, match in matches.items()}
    return dict(sorted(by_label.items())) if {"a", "b"} <= by_label.keys() or {"1", "2"} <= by_label.keys() else None
