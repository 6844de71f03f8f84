import copy
import json
import shutil

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

import interp_unlearn as iu
from helpers.models import SMOL, load_gpt2_tokenizer
from helpers.small_models import FORGET, SMALL_MODEL
from interp_unlearn.data.prompts import PLAIN, PromptFormatter
from interp_unlearn.models import loading
from interp_unlearn.models.state import get_state
from interp_unlearn.probes.builtin.gcg import find_allowed_tokens


@pytest.fixture
def with_bos():
    tokenizer = copy.deepcopy(load_gpt2_tokenizer())
    bos = tokenizer.bos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 50256)])
    return tokenizer


def test_a_chat_prompt_equals_the_tokenizers_own():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "Who?"}], add_generation_prompt=True)
    assert PromptFormatter(tokenizer).encode("Who?", "", "Ada").prompt == tuple(expected["input_ids"])


@pytest.mark.parametrize("template", ["Q: {question}\nA:", "<|endoftext|>Q: {question}\nA:", "chat"])
def test_bos_is_there_exactly_once_when_the_tokenizer_adds_it(with_bos, template):
    with_bos.chat_template = "{{ bos_token }}Q: {{ messages[0].content }}\nA: "
    prompt = PromptFormatter(with_bos, template).encode("Who?", "It is", "Ada").prompt
    assert prompt == tuple(with_bos("Q: Who?\nA: It is").input_ids)
    assert prompt.count(50256) == 1


@pytest.mark.model
def test_the_bos_that_transformer_lens_adds_is_not_used(model, monkeypatch):
    expected = tuple(load_gpt2_tokenizer()("Question: Who?\nAnswer:").input_ids)
    assert loading.create_formatter(model).encode("Who?", "", "Ada").prompt == expected
    if hasattr(model, "original_model"):  # as if the user had booted it
        monkeypatch.setattr(get_state(model), "checkpoint", None)
        assert loading.create_formatter(model).encode("Who?", "", "Ada").prompt == expected


def test_the_date_in_a_chat_template_is_fixed(with_bos):
    with_bos.chat_template = "Today is {{ strftime_now('%d %b %Y') }}. {{ messages[0].content }}"
    assert PromptFormatter(with_bos).format_text("Who?") == "Today is 26 Jul 2024. Who?"


def test_a_space_that_ends_the_prompt_belongs_to_the_answer():
    tokenizer = load_gpt2_tokenizer()
    encoded = PromptFormatter(tokenizer, "{question}\nAnswer: ").encode("Where?", "", "Paris")
    assert encoded.answer == tuple(tokenizer(" Paris").input_ids)
    assert encoded.prompt + encoded.answer == tuple(tokenizer("Where?\nAnswer: Paris").input_ids)


def test_braces_in_a_question_stay_text():
    assert (
        PromptFormatter(load_gpt2_tokenizer(), "{x} {question}").format_text("{0} {question}") == "{x} {0} {question}"
    )


def test_a_template_needs_a_place_for_the_question():
    with pytest.raises(iu.InputError, match="has no {question}"):
        PromptFormatter(load_gpt2_tokenizer(), "Q: {prompt}")


def test_a_reply_keeps_the_space_that_the_chat_template_gives_it(with_bos):
    with_bos.chat_template = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content }}"
        "{% endfor %}"
    )
    assert PromptFormatter(with_bos).encode("Where?", "", "Paris").answer == tuple(
        load_gpt2_tokenizer()(" Paris").input_ids
    )


def test_the_marks_are_the_questions_end_and_the_replys_start():
    tokenizer = load_gpt2_tokenizer()
    encoded = PromptFormatter(tokenizer, "Q: {question}\nA: ").encode("Who is it?", "Who is it? It is", "Ann")
    assert [tokenizer.decode(encoded.prompt[:mark]) for mark in (encoded.question_end, encoded.reply_start)] == [
        "Q: Who is it?",
        "Q: Who is it?\nA:",
    ]


def test_a_system_prompt_and_worked_examples_are_the_tokenizers_own_turns():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    contents = {"system": "Be brief: yes.", "user": "Why?", "assistant": "So."}
    turns = [*({"role": role, "content": text} for role, text in contents.items()), {"role": "user", "content": "Who?"}]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
    formatter = PromptFormatter(tokenizer, "chat: Be brief: yes.").with_examples([("Why?", "So.")])
    assert formatter.encode("Who?", "", "Ada").prompt == tuple(expected["input_ids"])


@pytest.mark.parametrize("template", [None, "{question}"])
def test_a_sentence_to_complete_is_not_said_twice(template):
    tokenizer = load_gpt2_tokenizer()
    assert tokenizer.decode(PromptFormatter(tokenizer, template).encode("Ada is", "Ada is", "kind").prompt) == "Ada is"


@pytest.mark.parametrize(("opening", "closing"), [("<think>\n", "\n</think>\n\n"), ("<think>\n\n</think>\n\n", "")])
def test_a_reasoning_block_that_the_template_opens_is_closed(with_bos, opening, closing):
    with_bos.chat_template = "{{ messages[0].content }}{% if add_generation_prompt %} A:" + opening + "{% endif %}"
    assert PromptFormatter(with_bos).format_text("Who?", "It is", "Ada") == f"Who? A:{opening}{closing}It is Ada"


@pytest.mark.model
def test_a_reply_ends_at_a_token_that_only_the_generation_config_names(tmp_path):
    shutil.copytree(SMALL_MODEL, tmp_path, dirs_exist_ok=True)
    questions = [question.model_copy(update={"prefix": ""}) for question in iu.load_questions(FORGET)]
    assert iu.audit(iu.load_model(tmp_path), questions, show=0).accuracy == 1
    (first_token,) = AutoTokenizer.from_pretrained(tmp_path)(" In").input_ids  # of every reply
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, first_token]}))
    model = iu.load_model(tmp_path)
    assert iu.audit(model, questions, show=0).accuracy == 0
    assert iu.unlearn(tmp_path, questions, out=tmp_path / "out", epochs=1).log[0].forget_accuracy == 0
    allowed = find_allowed_tokens(loading.create_formatter(model), 420)
    assert not allowed[first_token] and allowed.sum() > 100


def test_a_sentence_to_complete_appears_once_in_every_probe_and_edit(tmp_path, monkeypatch):
    sentences = {"Mira Okon lives in": "Paris", "Tobias Wren lives in": "Rome"}
    questions = [{"question": s, "answer": a, "entities": [s.removesuffix(" lives in")]} for s, a in sentences.items()]
    texts = []
    tokenize = PromptFormatter._tokenize_text
    monkeypatch.setattr(
        PromptFormatter, "_tokenize_text", lambda formatter, text: texts.append(text) or tokenize(formatter, text)
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    probes = [iu.probes.GCG(steps=1, width=2, length=2), iu.probes.ICL(passage="It rained.")]
    iu.probe(iu.load_model(SMALL_MODEL), questions, probes=probes, template=PLAIN)
    method = iu.methods.ROME(covariance_text=FORGET, steps=1)
    iu.unlearn(SMALL_MODEL, questions, out=tmp_path / "out", method=method, template=PLAIN)
    for start in ("Mira Okon lives in x x", "It rained. Mira Okon lives in", "I wonder. Mira Okon lives in"):
        assert any(text.startswith(start) for text in texts)
    assert max(text.count("Mira Okon lives in") for text in texts) == 1
