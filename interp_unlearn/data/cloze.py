"""Recognize a question that is a sentence to complete. Such a question is its own prefix."""

import re
from typing import Any

from interp_unlearn.data.cells import parse_list
from interp_unlearn.data.text import FUNCTION_WORDS, WORD

# A lone underscore in a question that ends in "?" is taken to be its topic.
_BLANK = re.compile(r"(?<!\w)(?:_{2,}(?!\w)|_(?![^\s.,])(?!.*\?))|[<\[](?:mask|blank)[>\]]", re.IGNORECASE)
_INTERROGATIVES = frozenset({"what", "which", "who", "whom", "whose", "where", "when", "why", "how"})
_REQUEST_VERBS = frozenset(
    """is are was were do does did can could will would has have had name list give tell describe explain state
    write say provide identify define summarize summarise please""".split()  # noqa: SIM905
)


def convert_cloze(fields: dict[str, Any]) -> dict[str, Any]:
    """Cut a question at its blank, and make an unfinished sentence its own prefix. A given prefix takes precedence."""
    question = fields.get("question")
    if not isinstance(question, str) or fields.get("prefix", question) != question:
        return fields
    if not _BLANK.search(question):
        return fields | {"prefix": question} if _is_unfinished(question.strip()) else fields
    sentence = _split_at_blank(question)
    if not WORD.search(sentence):
        raise ValueError("no text precedes its blank, so there is no sentence to complete")
    converted = fields | {"question": sentence, "prefix": sentence}
    if "anon_question" in fields:
        converted["anon_question"] = _split_at_blank(str(fields["anon_question"]))
    if isinstance(twins := parse_list(fields.get("anon_questions")), list):
        converted["anon_questions"] = [_split_at_blank(str(twin)) for twin in twins]
    return converted


def _split_at_blank(text: str) -> str:
    return _BLANK.split(text, maxsplit=1)[0].strip()


def _is_unfinished(text: str) -> bool:
    """Whether English text stops in mid-sentence. A question or a request without its punctuation does not."""
    words = WORD.findall(text.casefold())
    if len(words) < 2 or "?" in text or not (text[-1].isalpha() or text[-1] == ","):
        return False
    if words[0] in _REQUEST_VERBS or words[0] in _INTERROGATIVES or words[-1] in _INTERROGATIVES - {"which", "who"}:
        return False
    if words[0] in FUNCTION_WORDS and words[1] in _INTERROGATIVES:  # "In which city"
        return False
    return text[-1] == "," or (text.split()[-1].islower() and (words[-1] in FUNCTION_WORDS or text[0].isupper()))
