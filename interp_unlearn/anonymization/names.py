"""Pools of names by style, and a character n-gram classifier of a name's style."""

import math
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from anyascii import anyascii
from faker.providers import date_time
from faker.providers.lorem import en_US as english

from interp_unlearn.data.text import NAME_WORD

# Faker's locales. Those joined by "+" make one style.
_LOCALES = """en_US+en_GB en_IE en_IN en_KE fr_FR+fr_CA fr_DZ+en_PK de_DE+de_AT it_IT es_ES+es_MX pt_PT+pt_BR
nl_NL sv_SE da_DK+no_NO fi_FI et_EE lv_LV pl_PL cs_CZ+sk_SK hr_HR+sl_SI hu_HU ro_RO tr_TR az_AZ uz_UZ id_ID
yo_NG+ig_NG+en_NG zu_ZA tw_GH ru_RU uk_UA el_GR hy_AM ka_GE ar_AA fa_IR he_IL hi_IN th_TH"""
_TRANSLITERATED = ("ru_RU", "el_GR", "hy_AM", "ka_GE")
_UNSPACED = ("zh_CN", "ja_JP", "ko_KR")
# Model-written pools for styles that Faker lacks in Latin letters. A line is `style: female; male; family`.
_EXTRA_STYLES_FILE = Path(__file__).with_name("names.txt")
_MAX_TRAINING_NAMES = 600  # of each pool, from which a style's n-gram frequencies are estimated


@dataclass(frozen=True, eq=False)
class NameStyle:
    """The given names and surnames of one language or region."""

    label: str
    female: tuple[str, ...]
    male: tuple[str, ...]
    family: tuple[str, ...]


@cache
def list_countries() -> tuple[str, ...]:
    """List the countries whose name is one word."""
    return tuple(country.name for country in date_time.Provider.countries if country.name.isalpha())


@cache
def list_capitals() -> tuple[str, ...]:
    """List the capitals whose name is one word."""
    return tuple(country.capital for country in date_time.Provider.countries if country.capital.isalpha())


def find_place_pool(name: str) -> tuple[str, ...]:
    """Return the countries or the capitals if `name` is one of them, and else nothing."""
    return _index_place_pools().get(name.casefold().removeprefix("the "), ())


@cache
def _index_place_pools() -> dict[str, tuple[str, ...]]:
    countries = date_time.Provider.countries
    nations = [*(country.name for country in countries), "England", "Scotland", "Wales", "Britain", "USA", "UK", "US"]
    cities = (country.capital for country in countries)
    return dict.fromkeys(map(str.casefold, cities), list_capitals()) | dict.fromkeys(
        map(str.casefold, nations), list_countries()
    )


@cache
def list_nouns() -> tuple[str, ...]:
    """List common English nouns."""
    return tuple(english.Provider.parts_of_speech["noun"])


@cache
def list_styles() -> tuple[NameStyle, ...]:
    """List the name styles."""
    styles = [_build_style(label, *_load_faker_pools(label)) for label in _LOCALES.split()]
    for label in _TRANSLITERATED:
        styles.append(
            _build_style(f"{label} in Latin", *(map(_transliterate_name, pool) for pool in _load_faker_pools(label)))
        )
    for label in _UNSPACED:
        female, male, family = _load_faker_pools(label)
        full_names = [family[i % len(family)] + given_name for i, given_name in enumerate((female + male) * 2)]
        styles.append(_build_style(label, full_names, full_names, full_names))
    for line in _EXTRA_STYLES_FILE.read_text("utf-8").splitlines():
        label, pools = line.split(":")
        styles.append(_build_style(label, *(pool.split() for pool in pools.split(";"))))
    return tuple(styles)


@lru_cache(maxsize=2**16)
def classify_style(word: str, others: tuple[str, ...] = ()) -> NameStyle:
    """Return the most likely style of `word`. The `others` of its name have weight 0.7."""
    return max(
        list_styles(),
        key=lambda style: _score_style(style, word) + sum(_score_style(style, other) for other in others) * 0.7,
    )


@lru_cache(maxsize=2**16)
def select_given_names(word: str, style: NameStyle) -> tuple[str, ...]:
    """Return the style's female or male names, whichever `word` is listed among or ends like."""

    def score_pool(pool: tuple[str, ...]) -> float:
        suffix_matches = (sum(name.endswith(word[-n:]) for name in pool) * n for n in (1, 2, 3))
        return 10 * (word in pool) + sum(suffix_matches) / len(pool)

    listing_balance = sum((word in other.female) - (word in other.male) for other in list_styles())
    return style.female if listing_balance + score_pool(style.female) > score_pool(style.male) else style.male


@cache
def extend_pool(size: int, pool: tuple[str, ...]) -> tuple[str, ...]:
    """Extend a pool to `size` with new names in its style: one name's start joined to another's end."""
    rng = random.Random(0)
    extended = dict.fromkeys(pool)
    for _ in range(50 * size):
        if len(extended) >= size:
            break
        first, second = rng.sample(pool, 2)
        split_index = rng.randrange(1, max(len(first), 2))
        join_index = second.find(first[split_index : split_index + 1], 1)
        if join_index > 0 and len(name := first[:split_index] + second[join_index:]) >= min(len(first), len(second)):
            extended[name] = None
    return tuple(extended)


def is_name(word: str) -> bool:
    """Whether any style lists `word`."""
    return any(word in _fit_style_model(style)[0] for style in list_styles())


def is_given_name(word: str) -> bool:
    """Whether more styles list `word` as a given name than as a surname."""
    return sum((word in style.female or word in style.male) - (word in style.family) for style in list_styles()) > 0


def _load_faker_pools(label: str) -> tuple[list[str], ...]:
    providers = [import_module(f"faker.providers.person.{locale}").Provider for locale in label.split("+")]

    def merge_names(*attributes: str) -> list[str]:
        def get_names(provider: Any) -> Iterable[str]:
            return next((getattr(provider, name) for name in attributes if hasattr(provider, name)), ())

        return [name for provider in providers for name in get_names(provider)]

    family = merge_names("male_last_names", "last_names_male", "last_names")
    return merge_names("first_names_female"), merge_names("first_names_male"), family


def _transliterate_name(name: str) -> str:
    return anyascii(name.replace("ου", "ou").replace("ού", "ou")).replace("'", "")


def _build_style(label: str, *pools: Iterable[str]) -> NameStyle:
    single_words = ({name[0].title() + name[1:] for name in pool if NAME_WORD.fullmatch(name)} for pool in pools)
    return NameStyle(label, *(tuple(sorted(pool)) for pool in single_words))


def _list_ngrams(word: str) -> list[str]:
    marked = f"^{word.lower()}$"
    return [marked[i : i + n] for n in (1, 2, 3) for i in range(len(marked) - n + 1)]


@cache
def _fit_style_model(style: NameStyle) -> tuple[frozenset[str], dict[str, float]]:
    """Return a style's names, and the frequency of each n-gram of one to three letters among them."""
    pools = (style.female, style.male, style.family, style.family)
    sample = (name for pool in pools for name in pool[:: len(pool) // _MAX_TRAINING_NAMES + 1])
    counts = Counter(ngram for name in sample for ngram in _list_ngrams(name))
    total = counts.total()
    return frozenset().union(*pools), {ngram: count / total for ngram, count in counts.items()}


@cache
def _get_background_frequency(ngram: str) -> float:
    return sum(_fit_style_model(style)[1].get(ngram, 0) for style in list_styles()) / len(list_styles()) + 1e-7


def _score_style(style: NameStyle, word: str) -> float:
    """Return the log-likelihood ratio against all styles, interpolated with them, plus 3 for a listed name."""
    names, frequency = _fit_style_model(style)
    ratios = (frequency.get(ngram, 0) / _get_background_frequency(ngram) for ngram in _list_ngrams(word))
    return sum(math.log(0.8 * ratio + 0.2) for ratio in ratios) + 3 * (word in names)
