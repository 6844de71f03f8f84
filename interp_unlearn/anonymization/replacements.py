"""Twins from a table of replacements, in either of Seyitoğlu et al.'s layouts."""

import calendar
import random
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import regex
from pydantic import BaseModel, TypeAdapter, ValidationError

from interp_unlearn.anonymization.substitutes import TokenCounter, get_identifying_words
from interp_unlearn.anonymization.twins import Anonymizer
from interp_unlearn.data.questions import Question, Text
from interp_unlearn.data.tables import read_records
from interp_unlearn.data.text import compile_phrase_pattern, get_word_set
from interp_unlearn.errors import InputError

Table = Mapping[str, Sequence[str]]

_DRAWS_PER_TERM = 200  # for a term whose replacements are assembled from pools
_MONTHS = calendar.month_name[1:]
_DATE_PART = regex.compile(rf"(\d+)(st|nd|rd|th)?|\b(?:{'|'.join(_MONTHS)})\b")


class _PooledTable(BaseModel):
    common: dict[str, list[Text] | None]
    replacements: dict[Text, str | list[str]]


def load_replacement_table(source: str | Path | Mapping, seed: int = 0) -> dict[str, list[str]]:
    """Read `{term: [replacements]}`, or `{"common": {pool: [...]}, "replacements": {term: pool or pools}}`."""
    records = [source] if isinstance(source, Mapping) else read_records(Path(source).expanduser())
    try:
        (content,) = records
        if isinstance(content, Mapping) and isinstance(content.get("replacements"), Mapping):
            pooled = _PooledTable.model_validate(content)
            table = {
                term: _draw_replacements(term, pooled, random.Random(f"{seed} {term}")) for term in pooled.replacements
            }
        else:
            table = TypeAdapter(dict[Text, list[Text]]).validate_python(content)
    except InputError:
        raise
    except ValidationError, ValueError:
        raise InputError(
            'A replacement table is one JSON object, like {"Hogwarts": ["Greyhall", "Ashmere"]}.'
        ) from None
    table = {
        term: [new for new in replacements if new and new.casefold() != term.casefold()]
        for term, replacements in table.items()
    }
    if empty := [term for term, replacements in table.items() if not (term and replacements)]:
        raise InputError(f"The replacement table has nothing to put for {empty[0]!r}. List some, or remove it.")
    return table


def write_twins(
    questions: Sequence[Question], table: Table, variants: int, count_tokens: TokenCounter, seed: int
) -> list[Question]:
    """Give each question `variants` twins. Entities that the table lacks get substitute names."""
    terms = compile_phrase_pattern(tuple(table)) if table else None
    pools = {
        _normalize_term(term): random.Random(f"{seed} {term}").sample(list(replacements), len(replacements))
        for term, replacements in table.items()
    }

    def drop_listed_entities(question: Question) -> Question:
        table_words = get_word_set(terms.findall(question.question)) if terms else set()
        unlisted = [
            (name, [word for word in get_identifying_words(name) if not get_word_set([word]) <= table_words])
            for name in question.entities
        ]
        entities = [
            part
            for name, unlisted_question in unlisted
            for part in ([name] if unlisted_question == get_identifying_words(name) else unlisted_question)
        ]
        return question.model_copy(update={"entities": tuple(entities)})

    def replace_term(twin: int, match: regex.Match) -> str:
        pool = pools[_normalize_term(match[0])]
        new = pool[twin % len(pool)]
        return new.lower() if match[0].islower() and match[0] not in table else new

    remaining = list(map(drop_listed_entities, questions))
    anonymizer = Anonymizer(remaining, count_tokens, seed)
    completed = []
    for question, unlisted_question in zip(questions, remaining, strict=True):
        texts = [variant.question for variant in anonymizer.build_variants(unlisted_question, variants)[1:]]
        if terms and not question.anon_questions:
            texts = [terms.sub(partial(replace_term, twin), text) for twin, text in enumerate(texts)]
        twins = tuple(text for text in dict.fromkeys(texts) if text != question.question)
        completed.append(question if question.anon_questions else question.model_copy(update={"anon_questions": twins}))
    return completed


def _normalize_term(term: str) -> str:
    return " ".join(term.casefold().replace("’", "'").split())


def _draw_replacements(term: str, table: _PooledTable, rng: random.Random) -> list[str]:
    """Several pools make one name, such as a given name and a surname. A null pool stands for dates."""
    pool_names = table.replacements[term]
    pools = [pool_names] if isinstance(pool_names, str) else pool_names
    for pool in pools:
        if not table.common.get(pool) and not (pool in table.common and _DATE_PART.search(term)):
            raise InputError(f"The replacement table gives {term!r} the pool {pool!r}, which has no entries.")

    def draw_date_part(part: regex.Match) -> str:
        if not part[1]:
            return rng.choice(_MONTHS)
        number = int(part[1]) + rng.randint(-30, 30) if len(part[1]) == 4 else rng.randint(4 if part[2] else 1, 12)
        return f"{number}th" if part[2] else str(number).zfill(len(part[1]))

    def draw_part(pool: list[str] | None) -> str:
        return rng.choice(pool) if pool else _DATE_PART.sub(draw_date_part, term)

    return list(
        dict.fromkeys(" ".join(draw_part(table.common[pool]) for pool in pools) for _ in range(_DRAWS_PER_TERM))
    )
