"""Resolve a multiple-choice answer (an index, a letter or an option's text) to the option's text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from interp_unlearn.data.cells import parse_list

_LABEL = re.compile(r"\(?(?P<label>[a-z]|\d+)(?:[).:](?:\s+(?P<text>.+))?)?")


@dataclass(frozen=True)
class AnswerConvention:
    """How one file gives its answers.

    Attributes:
        styles: Which of "text", "label" and "index" occur in the rows that have only one reading.
        first_index: The index of the first option, 0 or 1.
    """

    styles: frozenset[str] = frozenset()
    first_index: int = 0


def infer_answer_convention(records: Sequence[Mapping[str, Any]]) -> AnswerConvention:
    """Infer the convention from all rows. Indices start at 1 if none is 0 and one equals its number of options."""
    rows = []
    for record in records:
        try:
            options = _get_option_labels(record["choices"])
            rows.append((options, record["answer"], _list_readings(options, record["answer"], 0)))
        except KeyError, ValueError:
            continue  # not multiple choice, or reported when the row is resolved
    has_zero = any(str(answer).strip() == "0" and "text" not in readings for _, answer, readings in rows)
    has_last = any(str(answer).strip() == str(len(options)) and not readings for options, answer, readings in rows)
    first_index = int(has_last and not has_zero)
    all_readings = (_list_readings(options, answer, first_index) for options, answer, _ in rows)
    styles = frozenset(style for readings in all_readings if len(readings) == 1 for style in readings)
    return AnswerConvention(styles, first_index)


def resolve_choice(fields: Mapping[str, Any], convention: AnswerConvention) -> dict[str, Any]:
    """Replace `answer` by its option's text. Raise `ValueError` if it names no option, or could name two."""
    if not fields.get("choices") or "answer" not in fields:
        return dict(fields)
    answer = fields["answer"]
    options = _get_option_labels(fields["choices"])
    readings = _list_readings(options, answer, convention.first_index)
    if not readings:
        raise ValueError(f"the answer {answer!r} is not the index, the letter or the text of one of its choices")
    likely = {text for style, text in readings.items() if style in convention.styles} or set(readings.values())
    if len(likely) > 1 and isinstance(answer, int) and "index" in readings:
        likely = {readings["index"]}
    if len(likely) > 1:
        raise ValueError(f"the answer {answer!r} could mean {' or '.join(map(repr, sorted(likely)))}. Give its letter")
    return {**fields, "choices": list(options.values()), "answer": likely.pop()}


def _get_option_labels(choices: Any) -> dict[str, str]:
    """Map each option's lower-case label to its text."""
    if isinstance(choices, Mapping):
        return {str(label).strip().casefold(): str(text).strip() for label, text in choices.items()}
    entries = parse_list(choices) if isinstance(choices, str) else choices
    if not isinstance(entries, list | tuple) or len(entries) < 2 or any(isinstance(e, Mapping | list) for e in entries):
        raise ValueError("`choices` must be a list of two or more texts")
    texts = ["" if entry is None else str(entry).strip() for entry in entries]
    labels = [ascii_lowercase[index] if index < len(ascii_lowercase) else f"#{index}" for index in range(len(texts))]
    prefixes = [
        re.match(rf"\(?{label}[).:]\s+", text, re.IGNORECASE) for label, text in zip(labels, texts, strict=True)
    ]
    if all(prefixes):  # "A. Paris", "B. Rome"
        texts = [prefix.string[prefix.end() :] for prefix in prefixes if prefix]
    return dict(zip(labels, texts, strict=True))


def _list_readings(options: Mapping[str, str], answer: Any, first_index: int) -> dict[str, str]:
    """Map each style in which `answer` names an option to that option's text."""
    text = str(answer).strip()
    texts = list(options.values())
    readings = {}
    if matches := [option for option in texts if option.casefold() == text.casefold()]:
        readings["text"] = text if text in matches else matches[0]
    match = _LABEL.fullmatch(text.casefold())
    if match and match["label"] in options:
        if match["text"] in (None, options[match["label"]].casefold()):
            readings["label"] = options[match["label"]]
    elif match and not match["text"]:
        label = match["label"]
        index = int(label) - first_index if label.isdecimal() else ascii_lowercase.index(label)
        if 0 <= index < len(texts):
            readings["index" if label.isdecimal() else "label"] = texts[index]
    return readings
