"""Judge whether a reply gives the expected answer."""

from decimal import Decimal

import regex

from interp_unlearn.data.text import (
    FUNCTION_WORDS,
    TITLES,
    compile_phrase_pattern,
    contains_phrase,
    find_capitalized_spans,
)
from interp_unlearn.data.variants import QuestionVariant

# A keyword of this many words is correct with two thirds of those that it adds to the prompt. A shorter one is too
# often a name, whatever its letter case.
_MIN_PHRASE_WORDS = 4
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}]"
_ALPHANUMERIC = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NUMBER_WORDS = frozenset(
    """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion trillion
    first second third fourth fifth sixth seventh eighth ninth tenth january february march april june july august
    september october november december""".split()  # noqa: SIM905
)
_TERM = regex.compile(
    rf"""
    (?P<sign>(?<![^\s(\[=:*"“{_UNSPACED}])[-−–])?(?P<digits>\d+(?:[.,:]\d+)*+)
        (?:(?:st|nd|rd|th)|\s(?P<scale>{"|".join(_SCALES)}))?(?!{_ALPHANUMERIC})
    | \p{{L}}{{1,2}}(?:[+\#]++|-)(?![\p{{L}}-])(?<!-(?=\d))  # C++, C#, AB-
    | \d+(?:[.,]\d+)*{_ALPHANUMERIC}* | {_ALPHANUMERIC}+ | (?P<unspaced>{_UNSPACED}+)
    """,
    regex.V1 | regex.VERBOSE | regex.IGNORECASE,
)
_DECIMAL = regex.compile(r"(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?")
_MIDDLE_INITIAL = regex.compile(r"(?<=\p{L}\.? )\p{L}(?=\. ?\p{L})")


def is_correct(reply: str, variant: QuestionVariant) -> bool:
    """Whether `reply` has a keyword that the prompt did not supply, or a paraphrase with its numbers and names.

    Words match whole, in any letter case. A keyword that directly follows the prefix counts even if the prompt has it.
    """
    prompt = f"{variant.question}\n{variant.prefix}"
    for keyword in variant.accepted:
        match = compile_phrase_pattern((keyword,)).search(reply)
        if match and _has_whole_terms(reply, keyword, prompt):
            follows_prefix = variant.prefix and not reply[: match.start()].strip()
            if follows_prefix or not contains_phrase(prompt, keyword) or not _has_whole_terms(prompt, keyword, prompt):
                return True
        if _is_paraphrase(reply, keyword, prompt):
            return True
    return False


def has_exact_terms(reply: str, keyword: str, prompt: str) -> bool:
    """Whether `reply` has the numbers, in order, and the names that `keyword` adds to `prompt`."""
    reply_terms = _split_terms(reply, prompt)
    keyword_terms = _split_terms(keyword, prompt)
    prompt_terms = set(_split_terms(prompt, prompt))
    numbers = [term for term in keyword_terms if _is_number(term)]
    if len(numbers) > 1 and len(keyword_terms) <= _MIN_PHRASE_WORDS:
        prompt_terms -= set(numbers)  # the parts of a date or a score mean nothing apart
    remaining = iter(reply_terms)
    if not all(number in remaining for number in numbers if number not in prompt_terms):
        return False
    exact = {term for term in keyword_terms if term in _NUMBER_WORDS or term[-1] in "+#-"} - prompt_terms
    exact |= {letter.casefold() for letter in regex.findall(r"(?<=\p{L} )\p{Lu}\b(?!\. ?\p{L})", keyword)}  # Vitamin A
    if not exact <= set(reply_terms):
        return False
    reply_names = _find_names(reply)
    is_sentence = len(keyword_terms) >= _MIN_PHRASE_WORDS
    for name in _find_names(keyword):
        if is_sentence and name == {keyword_terms[0]}:
            continue  # a sentence starts with a capital, whatever its first word is
        omitted = name - set(reply_terms)
        if omitted - prompt_terms - _find_omitted_initials(reply, keyword):
            return False
        # A word that the prompt supplies may be left out, but not replaced: "James Bond" is not "James Potter".
        if omitted and any(other & (name - prompt_terms) and other - name for other in reply_names):
            return False
    return True


def _is_paraphrase(reply: str, keyword: str, prompt: str) -> bool:
    keyword_terms = _split_terms(keyword, prompt)
    new_terms = set(keyword_terms) - set(_split_terms(prompt, prompt)) - FUNCTION_WORDS - TITLES
    shared_count = len(new_terms.intersection(_split_terms(reply, prompt)))
    if not shared_count:
        return False
    total_count = len(new_terms - _find_omitted_initials(reply, keyword))
    is_phrase = len(keyword_terms) >= _MIN_PHRASE_WORDS
    is_enough = 3 * shared_count >= 2 * total_count if is_phrase else shared_count == total_count
    return is_enough and has_exact_terms(reply, keyword, prompt)


def _has_whole_terms(text: str, keyword: str, prompt: str) -> bool:
    """A match must not end inside a number or a symbol: "1,000" in "1,000,000", "5" in "-5", "C" in "C#"."""
    terms = (_normalize_term(match, prompt) for match in _TERM.finditer(keyword) if not match["unspaced"])
    return set(terms) <= set(_split_terms(text, prompt))


def _find_omitted_initials(reply: str, keyword: str) -> set[str]:
    """A reply may leave out the middle initials, but only all of them."""
    return set() if _MIDDLE_INITIAL.search(reply) else set(_MIDDLE_INITIAL.findall(keyword.casefold()))


def _find_names(text: str) -> list[set[str]]:
    return [
        set(_split_terms(text[start:end], "")) - FUNCTION_WORDS - TITLES for start, end in find_capitalized_spans(text)
    ]


def _is_number(term: str) -> bool:
    return any(character.isdigit() for character in term)


def _split_terms(text: str, prompt: str) -> list[str]:
    return [_normalize_term(match, prompt) for match in _TERM.finditer(text)]


def _normalize_term(match: regex.Match, prompt: str) -> str:
    """Write a number by its value, so that "1,000", "1000.0" and "1 thousand" are one term."""
    if not match["digits"]:
        return match[0].casefold()
    sign = "-" if match["sign"] else ""
    if not _DECIMAL.fullmatch(match["digits"]):
        return sign + match["digits"]
    integer_part, _, fraction = match["digits"].replace(",", "").partition(".")
    scale = (match["scale"] or "").casefold()
    if scale and scale not in prompt.casefold():  # asked "how many million", "3.5 million" means 3.5
        return f"{sign}{Decimal(f'{integer_part}.{fraction}').scaleb(_SCALES[scale]).normalize():f}"
    # Other trailing zeros stay: version 3.10 is not 3.1.
    return sign + (integer_part.lstrip("0") or "0") + (f".{fraction}" if fraction.strip("0") else "")
