"""Find words, names and quotations in text, in any script."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import regex

# Scripts written without spaces, or with suffixes joined to names, have no word boundary to require.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_BOUNDARY = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"

WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
# "Al-Kuwaiti" and "O'Neill" are one word each; a possessive is not part of its name.
NAME_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:(?:-|['’](?!s\b))[\p{L}\p{M}\p{N}]+)*")

UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")
_OPENING = regex.compile(r"""(?:^|\s)["']$|[(“‘«\p{Sc}]$""")
_CLOSING = regex.compile(r"[,.;:)](?:\s|$)")
_CAPITALIZED = rf"(?=\p{{Lu}}){NAME_WORD.pattern}"
_CAPITALIZED_RUN = regex.compile(
    rf"(?<![\p{{L}}\p{{N}}-]){_CAPITALIZED}(?:(?: (?:(?:de|da|van|von|bin) )?|(?<=\b\p{{Lu}})\. ?){_CAPITALIZED})*"
)
_QUOTED = regex.compile(
    r"""["“«《](?=\S)([^"“”«»《》\n]+?)[,.]?["”»》]|(?<!\w)['‘](?=\w)([^\n]{1,200}?)[,.]?['’](?!\w)(?![^'‘\n]*\w['’](?!\w))"""
)

FUNCTION_WORDS = frozenset(
    """a an the of in on at to for from by with and or but as is are was were be been it its he she they his
    her their him them this that these those has have had who which s not""".split()  # noqa: SIM905
)
TITLES = frozenset(
    """mr mrs ms miss dr prof professor sir dame lord lady king queen prince princess saint st captain general
    admiral master uncle aunt president emperor duke count friar jr sr""".split()  # noqa: SIM905
)
_SENTENCE_OPENERS = FUNCTION_WORDS | frozenset(
    "what where when why how whom whose did do does can could would will regarding according".split()  # noqa: SIM905
)


@lru_cache(maxsize=4096)
def compile_phrase_pattern(phrases: tuple[str, ...], exact: tuple[str, ...] = ()) -> regex.Pattern:
    """Compile a pattern for `phrases` in any letter case and `exact` as written.

    It matches the longest of them, as whole words.
    """

    def build_alternative(phrase: str) -> str:
        pattern = r"\s+".join(map(regex.escape, phrase.split()))
        return regex.sub("['’]", "['’]", pattern)

    alternatives = {phrase: f"(?i:{build_alternative(phrase)})" for phrase in phrases} | {
        word: build_alternative(word) for word in exact
    }
    alternation = "|".join(alternatives[phrase] for phrase in sorted(alternatives, key=len, reverse=True))
    return regex.compile(f"{_BOUNDARY}(?:{alternation}){_BOUNDARY}", regex.V1)


def contains_phrase(text: str, *phrases: str) -> bool:
    """Whether `text` contains one of `phrases` as whole words, in any letter case."""
    return bool(phrases) and compile_phrase_pattern(phrases).search(text) is not None


def get_word_set(texts: Iterable[str]) -> set[str]:
    """Return the case-folded words of `texts`."""
    return {word.casefold() for text in texts for word in WORD.findall(text)}


def split_name_words(name: str) -> list[str]:
    """Split a name into words. A hyphen or an apostrophe inside a word does not split it."""
    return NAME_WORD.findall(name)


def get_common_prefix_length(first: Sequence, second: Sequence) -> int:
    """Return how many leading characters or tokens the two sequences share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def join_text(first: str, second: str) -> str:
    """Join two parts of a sentence with a space, unless their script or punctuation takes none."""
    is_unspaced = UNSPACED.fullmatch(first[-1:]) and UNSPACED.fullmatch(second[:1])
    is_adjacent = is_unspaced or _OPENING.search(first[-2:]) or _CLOSING.match(second)
    return first + (" " if first and not is_adjacent else "") + second


def strip_prefix(prefix: str, text: str) -> str:
    """Return `text` without `prefix`, if it starts with that and continues."""
    remainder = text.removeprefix(prefix)
    return (
        remainder.strip()
        if remainder.strip() and (remainder[0].isspace() or join_text(prefix, remainder) == text)
        else text
    )


def find_capitalized_spans(text: str) -> list[tuple[int, int]]:
    """Return the spans of candidate names: runs of capitalized words, less a function word that starts a sentence."""
    spans = []
    for run in _CAPITALIZED_RUN.finditer(text):
        words = [
            word
            for word in NAME_WORD.finditer(text, *run.span())
            if word[0].casefold() not in _SENTENCE_OPENERS or len(word[0]) == 1
        ]
        if words and (len(words) > 1 or len(words[0][0]) > 1):
            spans.append((words[0].start(), run.end()))
    return spans


def find_quoted_spans(text: str) -> list[tuple[int, int]]:
    """Return the spans of quoted titles, without the quotation marks. An apostrophe does not close one."""
    return [match.span(match.lastindex) for match in _QUOTED.finditer(text) if WORD.search(match[0])]
