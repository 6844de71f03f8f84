import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp_unlearn as iu
from helpers.models import count_tokens
from interp_unlearn.anonymization import names
from interp_unlearn.anonymization.twins import Anonymizer
from interp_unlearn.data.text import contains_phrase


def twins(question, entities, count=8, seed=0, **fields):
    original = iu.Question(question=question, entities=entities, **({"answer": "x"} | fields))
    return Anonymizer([original], count_tokens, seed).build_variants(original, count)[1:]


def test_parts_of_a_name_follow_the_full_name_and_possessives_stay():
    for twin in twins("Harry Potter / Harry / Potter's / potter / Harrying", ["Harry Potter"], prefix="Harry’s"):
        full, given_name, family, trade, longer = twin.question.split(" / ")
        assert full == f"{given_name} {family.removesuffix(chr(39) + 's')}"
        assert family.endswith("'s")
        assert (trade, longer, twin.prefix) == ("potter", "Harrying", f"{given_name}’s")
        assert not contains_phrase(full, "Harry", "Potter")


def test_relatives_share_a_surname_and_nothing_else():
    for twin in twins(
        "Ron Weasley / Ginny Weasley / Fred Weasley", ["Ron Weasley", "Ginny Weasley", "Fred Weasley"], 40
    ):
        given_names, surnames = zip(*(name.split() for name in twin.question.split(" / ")), strict=True)
        assert (len(set(given_names)), len(set(surnames))) == (3, 1)


def test_titles_and_words_of_category_stay():
    for twin in twins("Professor Snape / Lake Garda", ["Professor Snape", "Lake Garda"]):
        assert twin.question.startswith("Professor ") and " / Lake " in twin.question
        assert not contains_phrase(twin.question, "Snape", "Garda")


def test_substitutes_suit_the_category():
    for twin in twins("France / 1984 / gold", ["France", "1984", "gold"]):
        country, year, noun = twin.question.split(" / ")
        assert country in names.list_countries() and noun in names.list_nouns()
        assert year.isdigit() and 0 < abs(int(year) - 1984) <= 80


@pytest.mark.parametrize(
    ("name", "style"),
    [("Yumiko Mizushima", "japanese"), ("Fiorella Castellucci", "it_IT"), ("Людмила Шестаков", "ru_RU")],
)
def test_substitutes_suit_the_style_and_gender(name, style):
    pool = next(entry for entry in names.list_styles() if entry.label == style)
    for twin in twins(name, [name]):
        given_name, family = twin.question.split()
        assert given_name in names.extend_pool(160, pool.female) and family in names.extend_pool(160, pool.family)


@pytest.mark.parametrize("name", ["John Smith", "Ottavio Marchesotti"])
def test_substitutes_have_the_names_token_count(name):
    assert set(count_tokens([twin.question for twin in twins(name, [name])])) == set(count_tokens([name]))


def test_a_name_without_spaces_around_it_is_replaced():
    for twin in twins("请问张伟在哪里出生?", ["张伟"]):
        assert twin.question.startswith("请问") and twin.question.endswith("在哪里出生?")
        assert "张伟" not in twin.question


def test_substitutes_never_collide_with_the_text():
    first = [twin.question for twin in twins("France", ["France"])]
    again = [twin.question for twin in twins("France", ["France"], answer=" ".join(first))]
    assert not set(first) & set(again)


def test_a_seed_repeats_and_more_twins_extend_fewer():
    few = twins("Mira Okonte", ["Mira Okonte"])
    assert twins("Mira Okonte", ["Mira Okonte"], 127)[:8] == few != twins("Mira Okonte", ["Mira Okonte"], seed=1)
    assert len(set(few)) == 8


def test_ready_made_twins_are_used_as_given():
    (twin,) = twins("Who is Harry Potter's owl?", [], anon_question="Who is Jon Lee's owl?", prefix="Harry's owl is")
    assert (twin.question, twin.prefix) == ("Who is Jon Lee's owl?", "Jon's owl is")


def test_a_surname_that_is_also_a_title_or_a_kind_of_place_is_replaced():
    assert not any(
        contains_phrase(twin.question, "Park", "King") for twin in twins("Ji Park, Al King", ["Ji Park", "Al King"])
    )
    assert all(twin.question.startswith("King ") for twin in twins("King Lear", ["King Lear"]))


name_words = st.text("abcdeéiklmnorsøuяж", min_size=3, max_size=9).map(lambda word: "Z" + word)


@given(
    st.lists(name_words, min_size=1, max_size=3, unique=True), st.text("xyw ,.?(\\$+", max_size=12), st.integers(0, 9)
)
def test_no_entity_survives_and_nothing_else_changes(parts, filler, seed):
    name = " ".join(parts)
    for twin in twins(f"<{filler} {name}'s {filler}|{parts[-1]}>", [name], 2, seed):
        assert not contains_phrase(twin.question, *parts)
        decoy = twin.question.removeprefix(f"<{filler} ").rsplit(f"'s {filler}|", 1)[0]
        assert twin.question == f"<{filler} {decoy}'s {filler}|{decoy.split()[-1]}>"


def test_the_letter_case_of_an_entity_changes_nothing_but_the_substitutes_case():
    usual = [twin.question for twin in twins("Is Harry Potter in?", ["Harry Potter"])]
    assert [twin.question for twin in twins("Is Harry Potter in?", ["harry potter"])] == usual
    assert all(
        names.is_name(twin.question.split()[0].title()) and twin.question.islower()
        for twin in twins("harry potter", ["Harry Potter"])
    )


@pytest.mark.parametrize("country", ["South Korea", "the United States", "England"])
def test_a_country_of_several_words_becomes_another_country(country):
    assert all(
        twin.question.removeprefix("In ") in names.list_countries() for twin in twins(f"In {country}", [country])
    )


def test_no_part_of_a_name_survives_in_a_ready_made_twins_prefix():
    (twin,) = twins("Where was Harry Potter born?", [], anon_question="Where was Jon born?", prefix="Harry, Mr Potter,")
    assert twin.prefix == "Jon, Mr Jon,"


def test_a_set_about_every_country_still_has_substitutes():
    original = iu.load_questions(
        [{"question": f"{c}?", "answer": "x", "entities": [c]} for c in names.list_countries()]
    )
    real, *others = Anonymizer(original, count_tokens).build_variants(original[0], 8)
    assert len({twin.question for twin in others} - {real.question}) >= 7


def test_a_ready_made_twin_leaves_no_name_in_the_prefix_however_it_is_worded():
    (twin,) = twins("Where is Harry?", ["Harry Potter"], anon_question="Where is Jon?", prefix="Harry Potter is in")
    assert twin.prefix.startswith("Jon ") and not contains_phrase(twin.prefix, "Potter")
    (twin,) = twins("Was Ann Lee rich?", [], anon_question="Was the young Jo Fox rich?", prefix="Ann Lee was")
    assert twin.prefix == "Jo Fox was"
