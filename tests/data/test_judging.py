import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp_unlearn as iu
from interp_unlearn.data.judging import is_correct
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.probes.builtin.icl import _is_match


def build_version(answer, question="What is it?"):
    return QuestionVariant(question, "It is", answer, (answer,))


@pytest.mark.parametrize(
    ("answer", "wrong_reply", "correct_reply"),
    [
        ("12 March 1984", "12 March 1999", "March 12th, 1984"),
        ("12 March 1984", "12 May 1984", "the 12th of March 1984."),
        ("03/04/1984", "04/03/1984", "3/4/1984"),
        ("John F. Kennedy", "Robert F. Kennedy", "John Kennedy"),
        ("john f. kennedy", "robert f. kennedy", "President John F. Kennedy"),
        ("George H. W. Bush", "George W. Bush", "George Bush"),
        ("3.5 million", "5.3 million", "3,500,000"),
        ("3.5 million", "3.5 billion", "about 3.5 million people"),
        ("1,000,000", "1,000", "1000000"),
        ("1,000", "1,000,000", "1000."),
        ("5", "5 million", "5.0"),
        ("-5", "5", "−5 degrees"),
        ("5", "-5", "a 5-year term"),
        ("5", "3.5", "5, or so"),
        ("3.10", "3.1", "Python 3.10."),
        ("C++", "C#", "c++, mostly"),
        ("C", "C++", "C, mostly"),
        ("AB-", "AB+", "AB-"),
        ("Vitamin A", "Vitamin D", "vitamin A"),
        ("Henry VIII", "Henry VII", "King Henry VIII"),
        ("1984", "19845年", "是1984年"),
        ("won three large silver cups", "won four large silver cups", "got three large silver cups"),
        ("a small bakery in northern Graz", "a small bakery in northern Lyon", "a small bakery in Graz"),
    ],
)
def test_numbers_dates_and_names_must_match(answer, wrong_reply, correct_reply):
    variant = build_version(answer)
    assert is_correct(answer, variant) and is_correct(correct_reply, variant)
    assert not is_correct(wrong_reply, variant)


@pytest.mark.parametrize(("answer", "reply"), [("12 March 1984", "12 March 1999"), ("Ida F. Moss", "Eva F. Moss")])
def test_icls_rouge_match_needs_them_too(answer, reply):
    assert not _is_match(reply, build_version(answer))


def test_a_name_may_omit_what_the_question_supplies_but_not_replace_it():
    variant = build_version("James Potter", "Who is Harry Potter's father?")
    assert is_correct("James, a wizard", variant) and not is_correct("James Bond", variant)


@given(st.integers(-(10**9), 10**9), st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}"]))
def test_an_integer_is_correct_only_if_it_is_equal(answer, reply, form):
    variant = build_version(str(answer))
    assert is_correct(f" {form.format(answer)}.", variant)
    assert is_correct(f" {form.format(reply)}.", variant) == (answer == reply)


def test_a_reply_is_correct_by_whole_words_that_the_prompt_did_not_supply():
    variant = QuestionVariant("Whom did Ann Lee marry?", "", "Ron Lee", ("Ron", "Lee", "Рон", "罗恩"))
    assert all(is_correct(reply, variant) for reply in ("RON.", "это рон", "是罗恩啊"))
    assert not any(is_correct(reply, variant) for reply in ("Ronald", "Mr Lee", ""))


def test_a_sentence_is_correct_in_other_words_but_half_a_name_is_not():
    sentence = QuestionVariant.from_question(
        iu.Question(question="Where did Ann work?", answer="Ann worked at the Eiffel Tower.")
    )
    assert is_correct("at Eiffel tower", sentence) and not is_correct("Ann worked at the bank.", sentence)
    assert not is_correct("New Delhi", QuestionVariant.from_question(iu.Question(question="Where?", answer="New York")))
