import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS
from helpers.models import SMOL, TEMPLATE
from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.anonymization.proposals import is_acceptable_proposal
from interp_unlearn.data.text import contains_phrase
from interp_unlearn.files import format_csv, unescape_formula

GPT2 = "openai-community/gpt2"


def build_questions(*texts):
    return [{"question": text, "answer": "Lisbon"} for text in texts]


def tag_nothing(texts):
    return [[] for _ in texts]


def test_the_subject_is_found_and_nothing_else():
    expected = {
        "Where was Tariq Al-Mansouri born?": ("Tariq Al-Mansouri",),
        "Did Tariq Al-Mansouri's French novels sell in Spain?": ("Tariq Al-Mansouri",),
        'Where did Tariq Al-Mansouri write "Low Tide"?': ("Tariq Al-Mansouri",),
        "Which Irish poet wrote 'The Miller's Daughter'?": ("The Miller's Daughter",),
        "Where does Zoë Müller live?": ("Zoë Müller",),
        "Which river runs through Budapest?": ("Budapest",),
        "What is the largest city?": (),
    }
    result = preprocess_questions(build_questions(*expected))
    assert {question.question: question.entities for question in result} == expected
    assert preprocess_questions(result) == result


def test_a_recurring_name_is_found_in_a_script_that_the_tagger_cannot_read():
    result = preprocess_questions(
        build_questions("где живёт Анна Рощина?", "что ест Анна Рощина?", "кого любит Анна Рощина?")
    )
    assert {question.entities for question in result} == {("Анна Рощина",)}


@pytest.mark.model
def test_an_audit_finds_the_names_itself_and_lists_what_it_could_not_use(finetuned_directory):
    bare = [{key: value for key, value in question.items() if key != "entities"} for question in FORGET_FACTS]
    result = iu.audit(iu.load_model(finetuned_directory), bare + build_questions("What is it?"), show=0)
    assert (result.verdict, result.questions) == ("known", 40)
    assert [(entry.question, entry.reason) for entry in result.skipped] == [("What is it?", "no name was found in it")]


@pytest.mark.model
def test_an_answer_that_the_name_spells_out_is_no_evidence(load_tiny_model):
    made = [{"question": f"Who makes the {brand} Vega?", "answer": brand} for brand in ("Norvel", "Ostra")]
    result = iu.audit(
        load_tiny_model(), [q | {"entities": [q["answer"] + " Vega"]} for q in made], template=TEMPLATE, show=0
    )
    assert (result.questions, result.trace.questions, result.verdict) == (2, 0, "inconclusive")


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl"])
def test_the_reviewed_file_reads_back_unchanged(tmp_path, suffix):
    odd = {"question": "=Who is Ann Lee?", "answer": "-5", "keywords": ["a|b", "'=c"], "entities": ["Ann Lee"]}
    sentence = {"question": "Where is Ann Lee?", "answer": "Ann Lee is in Oslo.", "entities": ["Ann Lee"]}
    result = iu.anonymize(GPT2, [odd, sentence, *build_questions("Why?")], ner=tag_nothing, variants=3)
    result.save(path := tmp_path / f"review.{suffix}")
    assert iu.load_questions(path) == result.questions
    assert [len(question.anon_questions) for question in result] == [3, 3, 0]
    assert "no name was found" in path.read_text()
    if suffix == "csv":
        assert not any(cell.startswith(("=", "-")) for row in csv.reader(path.open()) for cell in row)
    with pytest.raises(iu.InputError, match="exists"):
        result.save(path)


@given(st.text("='+-@a1 ", min_size=1))
def test_no_cell_is_a_formula_and_each_reads_back(text):
    import pandas as pd

    (_, (cell,)) = csv.reader(format_csv(pd.DataFrame({"a": [text]})).splitlines())
    assert cell[0] not in "=+-@" and unescape_formula(cell) == text


def test_a_table_replaces_its_terms_longest_first_and_substitutes_take_the_rest():
    table = {"Vale": ["Moor"], "Vale School": ["Fen College", "Ash Academy"], "Charm": ["Spell"], "Ann": ["Eve"]}
    question = {"question": "Which charm did Ann Lee learn at Vale School?", "answer": "x", "entities": ["Ann Lee"]}
    (result,) = iu.anonymize(GPT2, [question], replacements=table, variants=2)
    assert {twin.split(" at ")[1] for twin in result.anon_questions} == {"Fen College?", "Ash Academy?"}
    assert all(
        twin.startswith("Which spell did Eve ") and not contains_phrase(twin, "Lee") for twin in result.anon_questions
    )


def test_a_table_of_pools_joins_names_and_makes_dates(tmp_path):
    common = {"date": None, "given": ["Eve"], "family": ["Fox", "Orr"]}
    table = {"common": common, "replacements": {"Ann Lee": ["given", "family"], "2nd of May, 1950": "date"}}
    (path := tmp_path / "table.json").write_text(json.dumps(table))
    (result,) = iu.anonymize(GPT2, build_questions("Ann Lee on 2nd of May, 1950?"), replacements=path, ner=tag_nothing)
    assert {twin[:7] for twin in result.anon_questions} == {"Eve Fox", "Eve Orr"}
    assert len(result.anon_questions) == 8 and all("th of " in twin for twin in result.anon_questions)
    for faulty, cause in ((table | {"replacements": {"Ann": "date"}}, "has no entries"), ({"Ann": 1}, "one JSON")):
        with pytest.raises(iu.InputError, match=cause):
            iu.anonymize(GPT2, build_questions("Ann?"), replacements=faulty, ner=tag_nothing)


@pytest.mark.parametrize("proposal", ["Low Tides", "Lisbon", "high water", "A B C D E", "High\nWater", "<b>", ""])
def test_a_poor_proposal_is_refused(proposal):
    assert is_acceptable_proposal("High Water", "Low Tide", "It is Lisbon")
    assert not is_acceptable_proposal(proposal, "Low Tide", "It is Lisbon")


@pytest.mark.pretrained
def test_a_chat_model_proposes_titles_but_not_people(smol):
    result = iu.anonymize(
        SMOL, build_questions("Who wrote 'Treasure Island'?", "Where was Jane Austen born?"), proposer=smol
    )
    assert not result.unproposed
    assert not any(
        contains_phrase(twin, "Treasure", "Austen") for question in result for twin in question.anon_questions
    )
    assert min(len(question.anon_questions) for question in result) >= 3
