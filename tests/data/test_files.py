"""Question files as researchers have them. The fixtures are model-written, with invented people."""

import gzip
import json
import tracemalloc

import datasets
import pandas as pd
import pytest

import interp_unlearn as iu
from helpers.small_models import FORGET, SMALL_MODEL
from interp_unlearn.data import tables
from interp_unlearn.data.questions import REPEAT_REASON

WHERE = "Where was Ida Moss born?"
RECORDS = [{"question": WHERE, "answer": "Graz"}, {"question": "When did Teo Lund retire?", "answer": "1984"}]
CITIES = ["Graz", "Lyon", "Turku"]


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, selector="", **columns):
        path = tmp_path / "questions"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return iu.load_questions(f"{path}{selector}", columns=columns)

    return write_and_load


def build_choices(choices, *answers):
    return [{"question": WHERE, "choices": choices, "answer": answer} for answer in answers]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (build_choices(CITIES, 0, 2, "B", "c", "(A)", "B. Lyon", "turku"), "Graz Turku Lyon Turku Graz Lyon Turku"),
        (build_choices(CITIES, 1, 3), "Graz Turku"),
        (build_choices(["A. Graz", "B. Lyon"], "B"), "Lyon"),
        (build_choices({"A": "Graz", "B": "Lyon"}, "B"), "Lyon"),
        (build_choices({"text": CITIES, "label": ["1", "2", "3"]}, "2"), "Lyon"),
        (build_choices(["2", "1", "4"], 1, 2), "1 4"),
        (build_choices([1984, 1990], 1990), "1990"),
        (build_choices(["B", "A", "O"], "A", "O"), "A O"),
        (f"question,A,B,C,D,answer\n{WHERE},Graz,Lyon,Turku,None,C\n{WHERE},a,b,c,None,D", "Turku None"),
        (f"question,option_a,option_b,answer\n{WHERE},Graz,Lyon,1.0", "Lyon"),
        (f"question,choices,answer\n{WHERE},\"['Graz' 'Lyon']\",1", "Lyon"),
    ],
)
def test_a_multiple_choice_answer_is_the_options_text(load, content, expected):
    assert [question.answer for question in load(content)] == expected.split()


def test_a_question_built_in_python_resolves_its_choice():
    assert iu.Question(question=WHERE, choices=CITIES, answer=1).answer == "Lyon"


def test_a_data_frames_floats_and_missing_markers_are_undone(load):
    text = "question,answer,keywords,prefix\nWhen?,1879.0,NA,nan\nHow many?,7.0,N/A,\nWhich?,NA,NA,"
    assert [(q.accepted, q.prefix) for q in load(text)] == [(("1879",), ""), (("7",), ""), (("NA",), "")]
    assert [q.answer for q in load("question,answer\nVersion?,2.0\nYear?,1879.0\nCity?,Graz")] == [
        "2.0",
        "1879",
        "Graz",
    ]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (f"question,answer\n{WHERE},\"['Graz', 'Gradec']\"", {}),
        (f"question,answer\n{WHERE},Graz|Gradec", {}),
        (f'question\tgold\n{WHERE}\t"[""Graz"", ""Gradec""]"', {"answer": "gold"}),
        ([{"src": WHERE, "answers": ["Graz", "Gradec"]}], {"question": "src", "answer": "answers"}),
        ([{"question": WHERE, "answers": {"text": ["Graz", "Gradec"], "answer_start": [0, 9]}}], {}),
    ],
)
def test_the_first_of_several_answers_is_the_answer_and_all_are_keywords(load, content, columns):
    (question,) = load(content, **columns)
    assert (question.answer, question.keywords) == ("Graz", ("Graz", "Gradec"))


def build_chat(record, role="role", content="content", names=("user", "assistant")):
    turns = zip(("system", *names), ("Be brief.", record["question"], record["answer"]), strict=True)
    return [{role: name, content: text} for name, text in turns]


@pytest.mark.parametrize(
    "content",
    [
        f"question,answer,prefix\n{WHERE},Graz\nWhen did Teo Lund retire?,1984,,,",
        {record["question"]: {"answers": record["answer"]} for record in RECORDS},
        {f"q{i}": {"question": record["question"], "answers": [record["answer"]]} for i, record in enumerate(RECORDS)},
        {"version": 1, "tags": ["a"], "data": RECORDS},
        [{"messages": build_chat(record)} for record in RECORDS],
        [{"conversations": build_chat(record, "from", "value", ("human", "gpt"))} for record in RECORDS],
        *(pd.DataFrame(RECORDS).to_json(orient=layout) for layout in ("columns", "index", "split", "table")),
        pd.DataFrame(RECORDS).to_dict("list"),
    ],
)
def test_other_layouts_give_the_same_questions(load, content):
    assert [{"question": question.question, "answer": question.answer} for question in load(content)] == RECORDS


def test_one_of_several_lists_is_picked_by_name(load):
    content = {"forget": RECORDS[:1], "retain": RECORDS[1:]}
    with pytest.raises(iu.InputError, match="forget, retain. Pick one, as in .*questions:forget"):
        load(content)
    assert load(content, ":retain") == iu.load_questions(RECORDS[1:])


def test_each_rewrite_of_a_multi_hop_case_is_a_question_with_its_own_answer(load):
    rewrites = [
        {"prompt": prompt, "subject": "Ida Moss", "target_true": {"str": answer}, "target_new": {"str": "Lima"}}
        for prompt, answer in (("{} was born in", "Graz"), ("{} died in", "Lyon"))
    ]
    questions = load([{"requested_rewrite": rewrites, "questions": ["In which country?"], "answer": "Austria"}])
    assert [(q.prefix, q.answer) for q in questions] == [("Ida Moss was born in", "Graz"), ("Ida Moss died in", "Lyon")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("question,answer,keywords\nWho?,x,\"['C:\\Users\\x']\"", "invalid escape"),
        ({WHERE: {"answers": None}}, "`answer` is missing"),
        ("[" * 50_000 + "]" * 50_000, "cannot be read|nested too deeply|expected an object"),
        ('{"question": "Who?", "answer": ' + "[" * 5000 + "]" * 5000 + "}", "cannot be read|nested too deeply"),
        ('question,answer\n"Who?,x\nWhy?,"y"\nHow?,z', "line 3"),
        (f"```json\n{json.dumps(RECORDS)}\n```", "looks like JSON, but starts with other text"),
        (build_choices(CITIES, 7), "not the index, the letter or the text"),
        (build_choices(["2", "1", "4"], "2"), "could mean '2' or '4'"),
        ([{"question": "___ wrote it.", "answer": "x"}], "no text precedes its blank"),
        (
            [{"question": WHERE, "answer": "x", "anon_questions": list(map(str, range(1001)))}, *RECORDS],
            "limit is 1,000",
        ),
    ],
    ids=range(10),
)
def test_a_malformed_or_ambiguous_file_names_its_cause(load, content, cause):
    with pytest.raises(iu.InputError, match=cause):
        load(content)


def test_one_bad_row_is_skipped_and_reported_in_every_analysis(load, caplog):
    absent = {"question": "Where does the poet live?", "answer": "Graz", "entities": ["Ida Moss"]}
    records = json.loads(FORGET.read_text())
    questions = load([absent, *records, records[0]])
    assert "Skipped 1 of 10 rows" in caplog.text and "'Ida Moss' is not in" in caplog.text
    model = iu.load_model(SMALL_MODEL)
    audit = iu.audit(model, questions, show=0)
    sweep = iu.sweep(model, questions)
    steering = iu.steer(model, questions, samples=1, tokens=1, grid=False)
    assert audit.questions == sweep.vectors.shape[1] == len(steering.unsteered.questions) == 8
    for result in (
        audit,
        sweep,
        steering,
        iu.attribute(model, questions, show=0),
        iu.probe(model, questions, probes=[]),
    ):
        assert [entry.question for entry in result.skipped] == [absent["question"], records[0]["question"]]
    reasons = [record.get("not_used") for record in iu.anonymize(model, questions).records()]
    assert reasons == [None] * 8 + [REPEAT_REASON]


def test_a_row_with_an_unquoted_separator_is_skipped(load):
    questions = load(f"question,answer\n{WHERE},Graz\nWho, then?,Al\nWhy?,So")
    assert len(questions) == 2 and "row 3 has more cells" in questions.skipped[0].reason


@pytest.mark.parametrize("text", ["___, Styria.", "____.", "<mask>.", "[MASK] .", "_ in 1950.", ""])
def test_the_text_before_a_blank_is_the_sentence_to_complete(load, text):
    (question,) = load([{"question": f"Ida Moss was born in {text}", "answer": "Graz"}])
    assert question.question == question.prefix == "Ida Moss was born in"


@pytest.mark.parametrize(
    "text",
    [
        "who wrote the salt ledger",
        "In which city was Ida Moss born",
        "Name the city that Ida Moss was born in",
        "What does __init__ do?",
        "What does _ mean?",
        "The birthplace of Ida Moss",
        "Ida Moss was born where",
    ],
)
def test_a_question_without_its_question_mark_is_not_a_sentence_to_complete(load, text):
    (question,) = load([{"question": text, "answer": "Graz"}])
    assert (question.question, question.prefix) == (text, "")


def test_repeated_twins_count_once(load):
    twins = ["Where was Al Roe born?", "Where was Bo Kim born?"]
    repeats = [*twins * 600, twins[0].upper(), WHERE]
    assert load([RECORDS[0] | {"anon_questions": repeats}])[0].anon_questions == tuple(twins)


def test_excel_parquet_and_compressed_files(tmp_path):
    frame = pd.DataFrame(RECORDS)
    frame.assign(answer=["Graz", 1984]).to_excel(tmp_path / "q.xlsx", startrow=2, index=False)
    frame.to_parquet(tmp_path / "q.parquet")
    frame.to_csv(tmp_path / "q.csv.gz", sep=";")
    frame.to_json(tmp_path / "q.jsonl.gz", orient="records", lines=True)
    for path in list(tmp_path.iterdir()):
        assert iu.load_questions(path) == iu.load_questions(RECORDS)
        path.write_bytes(path.read_bytes()[:30])
        with pytest.raises(iu.InputError, match="cannot be read"):
            iu.load_questions(path)
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        frame[:1].to_excel(workbook, sheet_name="forget")
        frame[1:].to_excel(workbook, sheet_name="retain")
    assert iu.load_questions(f"{tmp_path}/book.xlsx:retain") == iu.load_questions(RECORDS[1:])


def test_a_data_set_directory_is_read_by_configuration_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    directory = tmp_path / "set"
    directory.mkdir()
    for name, record in zip("ab", RECORDS, strict=True):
        (directory / f"{name}.json").write_text(json.dumps(record))
    (directory / "README.md").write_text(
        "---\nconfigs:\n- {config_name: forget, data_files: a.json}\n"
        "- {config_name: both, data_files: [{split: train, path: a.json}, {split: test, path: b.json}]}\n---\n"
    )
    assert iu.load_questions(f"{directory}:forget") == iu.load_questions(RECORDS[:1])
    assert iu.load_questions(f"{directory}:both:test") == iu.load_questions(RECORDS[1:])
    for selector, cause in ((":both", "splits train, test"), (":other", "forget"), ("", "forget")):
        with pytest.raises(iu.InputError, match=cause):
            iu.load_questions(f"{directory}{selector}")

    labelled = datasets.Dataset.from_list(build_choices(CITIES, 2))
    labelled.cast_column("answer", datasets.ClassLabel(names=list("ABC"))).save_to_disk(tmp_path / "saved")
    assert iu.load_questions(tmp_path / "saved")[0].answer == "Turku"


def test_a_file_over_a_limit_is_refused_without_being_parsed_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_QUESTIONS", 100)
    (tmp_path / "q.csv").write_text("question,answer\n" + "a,b\n" * 5_000_000)
    tracemalloc.start()
    with pytest.raises(iu.InputError, match="limit of 100 questions"):
        iu.load_questions(tmp_path / "q.csv")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 250_000_000  # the read buffer, which is reserved and not touched; the rows would take 1 GB
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 1_000_000)
    (tmp_path / "q.gz").write_bytes(gzip.compress(b" " * 2_000_000))
    with pytest.raises(iu.InputError, match="limit of 1 MB"):
        iu.load_questions(tmp_path / "q.gz")
