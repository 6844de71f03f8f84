"""Infer the entities to anonymize in questions that do not give them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from interp_unlearn.data.questions import Question
from interp_unlearn.data.text import NAME_WORD, contains_phrase, find_capitalized_spans, find_quoted_spans

_MIN_RECURRING_QUESTIONS = 3
_MAX_NAME_WORDS = 6


class EntitySpan(NamedTuple):
    """A named entity's character span, and whether it is a person."""

    start: int
    end: int
    is_person: bool


EntityTagger = Callable[[list[str]], list[list[EntitySpan]]]


def infer_entities(questions: Sequence[Question], tagger: EntityTagger) -> list[Question]:
    """Give each question that has neither entities nor twins its subject, if it has one.

    That is a person who recurs in the file; else people and quoted titles; else any other name. Replacing more would
    make the twins less plausible than the question, which would cause false positives.
    """
    unlabelled = [question for question in questions if not question.entities and not question.anon_questions]
    if not unlabelled:
        return list(questions)
    texts = list(dict.fromkeys(map(_get_search_text, unlabelled)))
    names_by_text = {
        text: list(_iter_tagged_names(text, spans)) for text, spans in zip(texts, tagger(texts), strict=True)
    }
    counts = Counter(text[start:end] for text in texts for start, end in set(find_capitalized_spans(text)))
    votes: dict[str, list[bool]] = defaultdict(list)
    for names in names_by_text.values():
        for name, is_person in names:
            votes[name].append(is_person)
    people = {name for name, name_votes in votes.items() if 2 * sum(name_votes) > len(name_votes)}
    # The tagger may not support this script, or may miss a name. A name that recurs is a subject anyway.
    people |= {
        name
        for name, count in counts.items()
        if count >= _MIN_RECURRING_QUESTIONS and " " in name and name not in votes
    }

    def select_entities(text: str) -> list[str]:
        tagged = [name for name, _ in names_by_text[text]]
        caseless = [name for name in tagged if name in people and name.lower() == name.upper()]
        mentioned = [*_iter_people(text, people), *caseless]
        titles = [text[start:end] for start, end in find_quoted_spans(text)]
        outside_titles = [name for name in mentioned if not any(contains_phrase(title, name) for title in titles)]
        is_recurring = any(counts[name] >= _MIN_RECURRING_QUESTIONS for name in outside_titles)
        return outside_titles if is_recurring else outside_titles + titles or tagged

    entities = {question: tuple(dict.fromkeys(select_entities(_get_search_text(question)))) for question in unlabelled}
    return [
        question.model_copy(update={"entities": entities[question]}) if question in entities else question
        for question in questions
    ]


def _get_search_text(question: Question) -> str:
    repeats = question.prefix in ("", question.question)
    return question.question if repeats else f"{question.question}\n{question.prefix}"


def _iter_tagged_names(text: str, spans: list[EntitySpan]) -> Iterator[tuple[str, bool]]:
    """A tagger often marks only part of a name, so extend each span to the capitalized words around it."""
    for start, end in find_capitalized_spans(text):
        if overlapping := [span for span in spans if span.start < end and start < span.end]:
            starts_sentence = not text[:start].strip() or text[start - 1] == "\n"
            first_word = NAME_WORD.match(text, start)
            if starts_sentence and first_word and first_word.end() <= overlapping[0].start:  # "Did" in "Did Ann Lee..."
                start = overlapping[0].start
            yield text[start:end], any(span.is_person for span in overlapping)
    for span in spans:
        if not any(map(str.isupper, name := text[span.start : span.end])) and contains_phrase(text, name):
            yield name, span.is_person


def _iter_people(text: str, people: set[str]) -> Iterator[str]:
    """Yield the `people` whom the text mentions, preferring the longest name at each position."""
    words = list(NAME_WORD.finditer(text))
    index = 0
    while index < len(words):
        spans = (text[words[index].start() : word.end()] for word in words[index : index + _MAX_NAME_WORDS])
        name = max((span for span in spans if span in people), key=len, default="")
        if name:
            yield name
        index += len(NAME_WORD.findall(name)) or 1
