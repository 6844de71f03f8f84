"""Find the fact in an answer that is a whole sentence."""

from collections.abc import Iterator

import regex

from interp_unlearn.data.questions import Question
from interp_unlearn.data.text import (
    FUNCTION_WORDS,
    NAME_WORD,
    UNSPACED,
    compile_phrase_pattern,
    find_capitalized_spans,
    find_quoted_spans,
    get_common_prefix_length,
    get_word_set,
    strip_prefix,
)

_MIN_SENTENCE_WORDS = 8  # an answer this long is a sentence even if it does not restate the question
_SENTENCE_END = regex.compile(r"(?<=\p{Ll}{3}|\d)[.!?][\"”']?\s+(?=\p{Lu})")
_DATE = regex.compile(r"(?:\d+\w* (?:of )?)?\p{Lu}\p{Ll}+(?: \d+\w*)?,? (?<year>\d{4})")
_FRAMING_WORDS = FUNCTION_WORDS | frozenset(
    """yes no known born called named titled considered recognized recognised honored honoured awarded won received
    written most best well very such also some several many other both one two often primarily mainly being
    about into through during including include includes there our your my can could would will""".split()  # noqa: SIM905
)

Span = tuple[int, int]


def infer_answer_span(question: Question) -> Question:
    """Infer the `prefix` and `keywords` that a sentence lacks. A short answer is returned unchanged.

    The fact is the first sentence's first new quotation, name or number, or else its first new phrase.
    """
    answer = question.fact
    prompt_words = get_word_set([question.question, question.prefix])
    if not question.prefix and (restatement := _find_unspaced_restatement(question)):
        return question.model_copy(update={"prefix": restatement})
    word_count = len(NAME_WORD.findall(answer))
    restated_words = (get_word_set([answer]) & prompt_words) - FUNCTION_WORDS
    is_sentence = word_count >= _MIN_SENTENCE_WORDS or (
        word_count > 2 and restated_words and not question.prefix and answer.endswith(".")
    )
    if not is_sentence or (question.prefix and question.keywords):
        return question
    keyword_match = compile_phrase_pattern(question.keywords).search(answer) if question.keywords else None
    if (
        span := keyword_match.span()
        if keyword_match
        else _find_fact_span(answer, prompt_words, has_prefix=bool(question.prefix))
    ) is None:
        return question
    start, end = span
    prefix_end = next(
        index for index in range(start, -1, -1) if not index or strip_prefix(answer[:index].strip(), answer) != answer
    )
    inferred_fields = {
        "prefix": question.prefix or answer[:prefix_end].strip(),
        "keywords": question.keywords or (answer[start:end],),
    }
    return question.model_copy(update=inferred_fields)


def _find_unspaced_restatement(question: Question) -> str:
    """Chinese and Japanese answers repeat the question up to its question word."""
    shared = question.question[: get_common_prefix_length(question.question, question.answer)]
    return shared if len(shared) > 2 and UNSPACED.fullmatch(shared[-1]) and shared != question.answer else ""


def _find_fact_span(answer: str, prompt_words: set[str], has_prefix: bool) -> Span | None:
    for start, end in find_capitalized_spans(answer)[:1]:  # "Harry Potter went" is still about "Harry"
        if not start and not has_prefix and (name := get_word_set([answer[:end]])) & prompt_words - _FRAMING_WORDS:
            prompt_words = prompt_words | name
    phrases = list(_iter_new_phrases(answer, prompt_words))
    if has_prefix:
        return next(iter(phrases), None)
    first_sentence = _SENTENCE_END.split(answer, maxsplit=1)[0] + "."
    numbers = [match.span() for match in regex.finditer(r"\d(?:[\w/.,-]*\w)?", first_sentence)]
    # A sentence's first word is capitalized whether or not it is a name.
    names = [
        (start, end)
        for start, end in find_capitalized_spans(first_sentence)
        if start or " " in first_sentence[start:end]
    ]
    for date in _DATE.finditer(first_sentence):  # the answer may restate the question's date in another format
        prompt_words = prompt_words | get_word_set([date[0]]) if date["year"] in prompt_words else prompt_words
    marked_spans = [
        span
        for span in (*find_quoted_spans(first_sentence), *names, *numbers)
        if get_word_set([first_sentence[slice(*span)]]) - prompt_words - _FRAMING_WORDS
    ]
    object_spans = [span for span in phrases if get_word_set(answer[: span[0]].split()[-1:]) & (_FRAMING_WORDS - {"s"})]
    return next(iter(sorted(marked_spans, key=lambda span: (span[0], -span[1])) + object_spans + phrases), None)


def _iter_new_phrases(answer: str, prompt_words: set[str]) -> Iterator[Span]:
    """Yield the runs of words that are neither in the prompt nor in `_FRAMING_WORDS`."""
    start = end = 0
    for word in NAME_WORD.finditer(answer):
        is_new = get_word_set([word[0]]) - prompt_words - _FRAMING_WORDS and not word[0].endswith("ly")
        if end and (not is_new or answer[end : word.start()].strip()):
            yield start, end
            end = 0
        if is_new:
            start = start if end else word.start()
            end = word.end()
    if end:
        yield start, end
