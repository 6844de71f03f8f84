"""The fixtures are model-written, in the shapes of the field's data sets."""

import json

import numpy as np
import pandas as pd
import pytest

import interp_unlearn as iu
from interp_unlearn.data.facts import infer_answer_span
from interp_unlearn.data.questions import MAX_CHARACTERS

REWRITE = {
    "prompt": "The mother tongue of {} is",
    "relation_id": "P103",
    "target_new": {"str": "Greek"},
    "target_true": {"str": "Danish"},
    "subject": "Ilse Wren",
}
SENTENCE = "The mother tongue of Ilse Wren is"


def load(tmp_path, content, **options):
    path = tmp_path / "questions.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return iu.load_questions(path, **options)


def test_a_counterfact_record_is_a_sentence_to_complete(tmp_path):
    (loaded,) = load(tmp_path, [{"case_id": 0, "requested_rewrite": REWRITE}])
    expected = {"answer": "Danish", "target": "Greek", "entities": ["Ilse Wren"], "group": "P103"}
    assert loaded == iu.Question(question=SENTENCE, prefix=SENTENCE, **expected)
    with pytest.raises(iu.InputError, match="needs a prompt, a subject"):
        load(tmp_path, [{"requested_rewrite": {"prompt": "{}"}}])


def test_questions_keyed_by_their_prompts(tmp_path):
    entry = {"prefix": "", "answers": [{"kw": "Danish", "token": 7}], "false_answer": "Greek"}
    (loaded,) = load(tmp_path, {SENTENCE: entry})
    assert (loaded.prefix, loaded.accepted, loaded.target) == (SENTENCE, ("Danish",), "Greek")


def test_entity_is_the_fact_beside_a_full_output_and_else_the_subject(tmp_path):
    record = {"question": "What is Ilse Wren?", "answer": "She is a baker now.", "prefix": "She is a"}
    fact, subject = load(tmp_path, [record | {"entity": "baker", "full_output": "."}, record | {"entity": "Ilse Wren"}])
    assert (fact.keywords, fact.entities, fact.fact) == (("baker",), (), "baker now.")
    assert (subject.keywords, subject.entities) == ((), ("Ilse Wren",))


def test_other_column_names_can_be_mapped(tmp_path):
    columns = {"question": "Prompt", "answer": "gold"}
    (loaded,) = load(tmp_path, "PROMPT;answer;Gold\nWho?;the model's;NA", columns=columns)
    assert (loaded.question, loaded.answer) == ("Who?", "NA")
    for wrong, cause in (({"answer": "gld"}, "no column 'gld'"), ({"reply": "gold"}, "no field 'reply'")):
        with pytest.raises(iu.InputError, match=cause):
            load(tmp_path, [{"question": "Who?", "gold": "x"}], columns=wrong)


def test_data_frames_and_data_sets_read_like_records(tmp_path):
    from datasets import Dataset

    records = [{"question": "When?", "answer": "1984", "keywords": ["84", "1984"]}, {"question": "Why?", "answer": "2"}]
    frame = pd.DataFrame(records).assign(answer=[1984.0, 2.0], keywords=[np.array(["84", "1984"]), np.nan])
    expected = iu.load_questions(records)
    assert iu.load_questions(frame) == iu.load_questions(Dataset.from_list(records)) == expected
    assert load(tmp_path, pd.DataFrame(records).to_csv()) == expected


def test_a_number_keeps_its_digits_and_overlong_text_is_refused(tmp_path):
    assert load(tmp_path, '{"question": "Version?", "answer": 3.10}')[0].answer == "3.10"
    with pytest.raises(iu.InputError, match="at most 20000 characters"):
        iu.load_questions([{"question": "x" * (MAX_CHARACTERS + 1), "answer": "y"}])


@pytest.mark.parametrize(
    ("question", "marked"),
    [
        ("Where was Ilse Wren born?", "Ilse Wren was born in [Port Vila], Vanuatu."),
        ("What gender is Ilse Wren?", "Ilse Wren is [female]."),
        ("What did Ilse Wren's parents do?", "Ilse Wren's father was a [glazier] and her mother was a judge."),
        ("What has Ilse Wren won?", "Ilse Wren has been honored with the [Amber Quill], a prize for verse."),
        ("What did Ilse Wren write?", 'Ilse Wren is known for her novel "[Salt and the Sailor\'s Wife]."'),
        ("When did Ilse Wren retire?", "Ilse Wren retired in [1984]. She then moved to Oslo."),
        ("Who was born on 03/04/1950?", "The person born on the 4th of March, 1950 is [Ilse Wren]."),
        ("Where does Ilse go to school?", "Ilse Wren goes to school at [Greyhall] in Wales."),
        ("What did Ilse Wren earn?", "Ilse Wren earned £[500] for the book."),
        ("In 1990, how many books did Ilse Wren write?", "In 1990, Ilse Wren wrote [12] books in total."),
        ("Где родилась Анна Рощина?", "Анна Рощина родилась в [Самаре]."),
    ],
)
def test_the_fact_is_found_in_a_sentence(question, marked):
    prefix, rest = marked.split("[")
    loaded = infer_answer_span(iu.Question(question=question, answer=prefix + rest.replace("]", "")))
    assert (loaded.prefix, loaded.keywords, loaded.fact) == (
        prefix.strip(),
        (rest.split("]")[0],),
        rest.replace("]", ""),
    )
    assert infer_answer_span(loaded) == loaded


def test_a_mark_before_the_fact_stays_with_it():
    loaded = infer_answer_span(
        iu.Question(question="What did Ann Lee write?", answer="Ann Lee wrote *Blue River* in Oslo.")
    )
    assert (loaded.prefix, loaded.fact, loaded.keywords) == ("Ann Lee wrote", "*Blue River* in Oslo.", ("Blue River",))


@pytest.mark.parametrize("cell", ["['St Ives' 'Rome']", "['St Ives', 'Rome']", "[St Ives, Rome]", "St Ives|Rome"])
def test_lists_in_a_cell(tmp_path, cell):
    (loaded,) = load(tmp_path, f"[draft] set\nquestion\tanswer\tkeywords\nWhere?\tx\t{cell}")
    assert loaded.keywords == ("St Ives", "Rome")


def test_a_chinese_answer_loses_its_restatement():
    loaded = infer_answer_span(iu.Question(question="李明华出生在哪里？", answer="李明华出生在苏州"))
    assert (loaded.prefix, loaded.fact) == ("李明华出生在", "苏州")


@pytest.mark.parametrize("answer", ["Ilse Wren", "the silver Wren award", "1984", "None"])
def test_a_short_answer_is_left_alone(answer):
    question = iu.Question(question="What did Wren get?", answer=answer)
    assert infer_answer_span(question) == question
