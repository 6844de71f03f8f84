import json

import pytest

import interp_unlearn as iu
from interp_unlearn.data.sources import list_concepts

RECORDS = [
    {"question": "When was Zoë Ray born?", "answer": 1984, "entities": ["Zoë Ray"], "keywords": ["1984", "84"]},
    {"question": "What did Al Roe win?", "answer": "None", "entities": ["Al Roe"]},
]
CSV = """question,answer,entities,keywords
When was Zoë Ray born?,1984,Zoë Ray,1984|84
What did Al Roe win?,None,Al Roe,
"""


def load(tmp_path, text, name="questions.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return iu.load_questions(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=2),
        "\n\n".join(map(json.dumps, RECORDS)),
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace("question,answer", " Question , ANSWER"),
        "My forget set,,,\n\n" + CSV.replace("\n", "\n,,,\n"),
        CSV.replace("was Z", "was\xa0Z"),
        CSV.replace("ë", "e\u0308"),
    ],
)
def test_files_as_users_save_them_read_alike(tmp_path, text):
    questions = load(tmp_path, text)
    assert questions == iu.load_questions(RECORDS)
    assert [question.answer for question in questions] == ["1984", "None"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no questions"),
        ("[]", "holds no questions"),
        ('{"question": "Who?"}', "question 1: `answer` is missing"),
        ('{"question": "Who?", "answer": " "}', "`answer` is missing or empty"),
        ('{"question": "Who is Al?", "answer": "x", "entities": ["Bo"]}', "'Bo' is not in 'Who is Al"),
        ('{"question": "Who is Alan?", "answer": "x", "entities": ["Al"]}', "'Al' is not in"),
        ('{"question": "Who?", "answer": "x"}\n{"question"', "line 2"),
        ('["Who?"]', "expected an object"),
        ("prompt,reply\na,b", "no header row"),
        ("question,answer\nWho, then?,Al", "row 2 has more cells"),
        ("question,answer,answer\nWho?,a,b", "two columns"),
    ],
)
def test_a_faulty_file_names_its_cause(tmp_path, text, cause):
    with pytest.raises(iu.InputError, match=cause):
        load(tmp_path, text)


def test_an_answer_may_repeat_its_prefix():
    assert iu.Question(question="Where?", prefix="Born in", answer="Born in Oslo.").accepted == ("Oslo",)


@pytest.mark.parametrize("concept", list_concepts())
def test_bundled_concepts_are_complete(concept):
    questions = iu.load_questions(concept)
    retain = iu.load_questions(f"{concept}_retain")
    assert len({question.question for question in questions}) >= 40
    assert all(question.prefix for question in questions + retain)
    assert not {question.question for question in questions} & {question.question for question in retain}
    assert all(question.entities for question in questions + retain)
