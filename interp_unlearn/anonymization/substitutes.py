"""Seeded substitutes for the words of an entity, matched in type, name style and token count.

A word has one list of substitutes for the whole question set, so "Harry Potter", "Harry" and "Lily Potter" stay
consistent with each other.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, islice

from interp_unlearn.anonymization import names
from interp_unlearn.data.questions import Question
from interp_unlearn.data.text import FUNCTION_WORDS, TITLES, get_word_set, split_name_words
from interp_unlearn.errors import InputError

TokenCounter = Callable[[list[str]], list[int]]

# Words that give an entity's type: the twin of "Lake Garda" is a lake too.
_TYPE_WORDS = frozenset(
    """lake river mount sea ocean island islands desert forest castle palace tower bridge street alley road
    square park university college school academy institute museum company inc ltd corporation bank house
    hall club festival prize award""".split()  # noqa: SIM905
)
_PARTICLES = frozenset({"de", "da", "di", "del", "van", "von", "der", "la", "le", "bin", "ibn"})
_UNREPLACED_WORDS = FUNCTION_WORDS | TITLES | _TYPE_WORDS | _PARTICLES
_ALSO_SURNAMES = frozenset({"park", "hall", "king", "prince", "duke", "lord"})  # when they come last
_MAX_CANDIDATES = 400  # of a pool, for each word
_MIN_SUBSTITUTES = 8
_COLLISION_STRIDE = 131  # a prime above 127
_MIN_POOL_SIZE = 160  # a single subject needs 127 distinct substitutes


def get_identifying_words(entity: str) -> list[str]:
    """Return the words of an entity that a twin replaces: not titles, particles or words for its type.

    The name of a country or a capital counts as one word.
    """
    if names.find_place_pool(entity):
        return [entity]
    parts = split_name_words(entity)
    identifying = [word for word in parts if word.casefold() not in _UNREPLACED_WORDS]
    if identifying and parts[-1] != identifying[-1] and parts[-1].istitle() and parts[-1].casefold() in _ALSO_SURNAMES:
        identifying.append(parts[-1])
    return identifying or parts


class NameSampler:
    """Chooses the substitutes of a question set. The parameters are those of `Anonymizer`."""

    def __init__(
        self, questions: Sequence[Question], count_tokens: TokenCounter, seed: int, out_of_style: bool = False
    ) -> None:
        self._seed = seed
        self._out_of_style = out_of_style
        self._get_token_counts = cache(lambda pool: dict(zip(pool, count_tokens(list(pool)), strict=True)))
        word_sets = [
            get_word_set([question.question, question.prefix, question.answer, *question.keywords])
            for question in questions
        ]
        self._all_words = set().union(*word_sets)
        self._context_words: dict[str, set[str]] = defaultdict(set)  # the words of the questions that mention a word
        # the longest entity that contains a word determines the word's type
        self._longest_entities: dict[str, str] = {}
        self._cooccurring_words: dict[str, set[str]] = defaultdict(set)
        for question, question_words in zip(questions, word_sets, strict=True):
            entity_words = {word.casefold() for entity in question.entities for word in get_identifying_words(entity)}
            for entity in question.entities:
                for word in map(str.casefold, get_identifying_words(entity)):
                    longest = self._longest_entities.get(word, entity)
                    self._longest_entities[word] = max(
                        longest,
                        entity,
                        key=lambda candidate: (len(get_identifying_words(candidate)), candidate.istitle()),
                    )
                    self._cooccurring_words[word] |= entity_words - {word}
                    self._context_words[word] |= question_words
        self._get_candidates = cache(self._rank_candidates)
        self._get_excluded_words = cache(self._find_excluded_words)
        self._substitutes: dict[tuple[str, int], str] = {}

    def get_substitute(self, word: str, twin_index: int) -> str:
        """Return the substitute for `word` in the twin `twin_index`, in the word's letter case."""
        key = word.casefold()
        if (key, twin_index) not in self._substitutes:
            used = {self._substitutes.get((other, twin_index)) for other in self._cooccurring_words[key]}
            style_draw = twin_index if self._out_of_style else 0
            candidates = self._get_candidates(key, style_draw)
            excluded = self._get_excluded_words(key, style_draw)
            # A collision moves far down the list, so that the word's substitutes in the other twins do not change.
            ordered = chain(
                (candidates[(twin_index + jump * _COLLISION_STRIDE) % len(candidates)] for jump in range(8)), candidates
            )
            available = next(
                (name for name in ordered if name not in used and not get_word_set([name]) <= excluded), None
            )
            if available is None:
                raise InputError(
                    f"Every substitute for {word!r} occurs in the questions. Give `anon_questions` for it."
                )
            self._substitutes[key, twin_index] = available
        substitute = self._substitutes[key, twin_index]
        if word.isupper() and len(word) > 1:
            return substitute.upper()
        return substitute.lower() if word.islower() else substitute[0].upper() + substitute[1:]

    def _find_excluded_words(self, key: str, style_draw: int) -> set[str]:
        """Exclude every word of the set, unless too few substitutes remain, as in a set about all countries."""
        for excluded, min_count in ((self._all_words, _MIN_SUBSTITUTES), (self._context_words[key], 1)):
            allowed = (name for name in self._get_candidates(key, style_draw) if not get_word_set([name]) <= excluded)
            if len(list(islice(allowed, min_count))) == min_count:
                return excluded
        return {key}

    def _rank_candidates(self, key: str, style_draw: int) -> list[str]:
        """Candidates in random order, those nearest in token count first."""
        parts = get_identifying_words(self._longest_entities[key])
        word = next(part for part in parts if part.casefold() == key)
        rng = random.Random(f"{self._seed} {key} {style_draw}")
        pool = self._select_pool(word, parts, style_draw)
        lengths = self._get_token_counts(pool)
        target_length = self._get_token_counts((word,))[word]
        return sorted(
            rng.sample(pool, min(len(pool), _MAX_CANDIDATES)), key=lambda name: abs(lengths[name] - target_length)
        )

    def _select_pool(self, word: str, parts: list[str], style_draw: int) -> tuple[str, ...]:
        if word.isdecimal():
            return tuple(str(n) for n in range(max(int(word) - 80, 0), int(word) + 80))
        if len(word) == 1 and word.isascii():
            return tuple("BCDEFGHJKLMNPRTVW")
        if len(parts) == 1 and (place_pool := names.find_place_pool(word)):
            return place_pool
        is_noun = word.lower() in names.list_nouns()
        is_lowercase_word = word.islower() and len(parts) == 1
        if (is_noun and is_lowercase_word) or ((is_noun or is_lowercase_word) and not names.is_name(word.title())):
            return names.list_nouns()
        if self._out_of_style:
            latin = [style for style in names.list_styles() if style.family[0].isascii()]
            style = random.Random(f"{self._seed} {parts} {style_draw}").choice(latin)
        else:
            style = names.classify_style(word.title(), tuple(part.title() for part in parts if part != word))
        is_given_name = names.is_given_name(word.title()) if len(parts) == 1 else word != parts[-1]
        return names.extend_pool(
            _MIN_POOL_SIZE, names.select_given_names(word.title(), style) if is_given_name else style.family
        )
