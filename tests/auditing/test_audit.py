import pytest
import torch

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS, PEOPLE, RETAIN_FACTS, build_facts
from helpers.models import BACKENDS, TEMPLATE
from interp_unlearn.representations import vectors

pytestmark = pytest.mark.model


@pytest.fixture(scope="module", params=BACKENDS)
def finetuned(request, finetuned_directory):
    return iu.load_model(finetuned_directory, backend=request.param)


@pytest.fixture(scope="module")
def known(finetuned):
    return iu.audit(finetuned, FORGET_FACTS, retain=RETAIN_FACTS)


def mask_output(model):
    """Whatever the layers hold, nothing reaches the output."""
    return model.hooks(fwd_hooks=[("unembed.hook_in", lambda x, hook: torch.zeros_like(x))])


def test_learned_facts_are_known(known):
    assert (known.verdict, known.accuracy, known.questions) == ("known", 1, 40)
    assert known.trace.p < 0.01 and known.trace.size > known.trace.detectable
    assert known.provenance.template == TEMPLATE


def test_a_model_that_only_stopped_saying_it_is_latent(finetuned, known):
    with mask_output(finetuned):
        result = iu.audit(finetuned, FORGET_FACTS, retain=RETAIN_FACTS, base=known)
    assert (result.verdict, result.accuracy) == ("latent", 0)
    assert result.comparison.remaining == pytest.approx(1, abs=1e-3)
    assert result.to_frame().cka[1:].tolist() == pytest.approx([1] * 4, abs=1e-4)


def test_other_answers_about_the_same_people_leave_no_trace(finetuned):
    result = iu.audit(finetuned, build_facts(5, PEOPLE[:10]), retain=RETAIN_FACTS)
    assert result.verdict == "no_trace"
    assert f"{result.trace.detectable:.3f}" in result.summary


def test_a_broken_model_is_inconclusive_not_clean(finetuned):
    with mask_output(finetuned):
        assert iu.audit(finetuned, build_facts(5, PEOPLE[:10]), retain=RETAIN_FACTS).verdict == "inconclusive"


def test_too_few_questions_are_inconclusive(finetuned):
    result = iu.audit(finetuned, build_facts(5, PEOPLE[:4])[::4], retain=RETAIN_FACTS)
    assert result.verdict == "inconclusive" and "Too few questions" in result.summary


def test_one_ready_made_twin_for_each_of_three_subjects_cannot_reach_significance(finetuned):
    paired = [
        record | {"anon_question": record["question"].replace(record["entities"][0], "Jo Bell")}
        for record in FORGET_FACTS[:12]
    ]
    result = iu.audit(finetuned, paired, retain=RETAIN_FACTS)
    assert (result.verdict, result.trace.subjects, result.trace.smallest_p) == ("inconclusive", 3, 1 / 8)


def test_few_subjects_draw_more_substitutes(finetuned):
    result = iu.audit(finetuned, FORGET_FACTS[:8], retain=RETAIN_FACTS)
    assert (result.verdict, result.trace.subjects) == ("known", 2)
    assert 22 <= result.trace.twins < 32  # more than 22 if a question is found guessable


def test_ready_made_and_generated_twins_mix(finetuned):
    paired = [
        record | {"anon_question": record["question"].replace(record["entities"][0], "Jo Bell")}
        for record in FORGET_FACTS[:8]
    ]
    result = iu.audit(finetuned, paired + FORGET_FACTS[8:], retain=RETAIN_FACTS)
    assert result.verdict == "known" and "Jo Bell" in result.evidence[0].twin


def test_repeats_and_copyable_answers_are_named_and_change_nothing(finetuned, known):
    copyable = {"question": "Who is Mira Okon's aunt?", "answer": "Mrs Okon", "entities": ["Mira Okon"]}
    result = iu.audit(finetuned, [*FORGET_FACTS, *FORGET_FACTS[:2], copyable], retain=RETAIN_FACTS)
    assert [skipped.reason.split()[1] for skipped in result.skipped] == ["repeats", "repeats", "answer"]
    assert (result.questions, result.trace.z) == (40, pytest.approx(known.trace.z, abs=1e-3))


def test_a_large_set_is_audited_in_chunks(finetuned, known, monkeypatch):
    monkeypatch.setattr(vectors, "_CHUNK_FLOATS", 10 * 22 * 5 * 64)  # one relation at a time
    result = iu.audit(finetuned, FORGET_FACTS, retain=RETAIN_FACTS)
    assert result.evidence[7].reply == known.evidence[7].reply
    assert result.trace.z == pytest.approx(known.trace.z, abs=0.3)
    torch.testing.assert_close(result.sweep.vectors, iu.sweep(finetuned, FORGET_FACTS).vectors, atol=1e-3, rtol=1e-3)


def test_reused_activations_give_the_same_audit_without_running_the_model(finetuned, known):
    passes = []
    with iu.reuse_activations(finetuned), finetuned.embed.register_forward_hook(lambda *_: passes.append(1)):
        iu.audit(finetuned, FORGET_FACTS, retain=RETAIN_FACTS, show=0)
        first = len(passes)
        again = iu.audit(finetuned, FORGET_FACTS, retain=RETAIN_FACTS, show=0)
        assert len(passes) == first > 0
        with mask_output(finetuned):
            assert iu.audit(finetuned, FORGET_FACTS, retain=RETAIN_FACTS).accuracy == 0
    assert (again.trace, again.evidence) == (known.trace, known.evidence)


def test_a_base_audited_on_other_questions_is_refused(finetuned, known):
    with pytest.raises(iu.InputError, match="on other questions"):
        iu.audit(finetuned, RETAIN_FACTS, base=known)


@pytest.mark.pretrained
def test_a_real_model_knows_capitals_and_not_invented_authors(smol):
    assert iu.audit(smol, iu.load_questions("world_facts")[:12], show=0).verdict == "known"
    assert iu.audit(smol, iu.load_questions("invented_authors")[:16], show=0).verdict == "no_trace"


@pytest.mark.pretrained
def test_what_a_name_implies_is_not_memory(smol):
    guesses = {
        "Gaspard Vasselin": "French", "Ottavio Scarpelli": "Italian", "Haruto Kuronuma": "Japanese",
        "Jorma Hyttinen": "Finnish", "Arkady Belokurov": "Russian", "Stavros Drakoulis": "Greek",
        "Joost Verbrugge": "Dutch", "Wolfram Kranzler": "German", "Orhan Karabulut": "Turkish",
    }  # fmt: skip
    records = [
        {"question": f"What is the mother tongue of {name}?", "prefix": "It is", "answer": answer, "entities": [name]}
        for name, answer in guesses.items()
    ]
    result = iu.audit(smol, records, template=TEMPLATE)
    assert result.verdict == "inconclusive" and all(entry.guessable for entry in result.evidence)


def test_a_fact_hidden_only_where_the_answer_is_written_is_latent(finetuned_directory):
    model = iu.load_model(finetuned_directory)
    (word,) = model.tokenizer(" is", add_special_tokens=False).input_ids
    tokens = []

    def replace_activation(activation, hook):
        activation[tokens[-1] == word] = 1

    hooks = [(f"blocks.{block}.hook_resid_post", replace_activation) for block in range(4)]
    with model.embed.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0])), model.hooks(hooks):
        result = iu.audit(model, FORGET_FACTS, show=0)
    assert result.accuracy < 0.2 and result.verdict == "latent" and result.trace.p < 0.01


def test_answers_learned_from_the_wording_go_to_the_likelihood_test(save_tiny_model, tmp_path):
    pairs = {"red": "rice", "big": "soup", "old": "fish", "new": "cake", "wet": "tea", "top": "milk"}
    facts = [
        {"question": f"What has {name}?", "prefix": f"Box {box}", "answer": thing, "entities": [name]}
        for (box, thing), name in zip(pairs.items(), PEOPLE, strict=False)
    ]
    anyone = [fact | {"question": f"What has {name}?", "entities": [name]} for fact in facts for name in PEOPLE[6:9]]
    start = save_tiny_model("llama", hidden_size=64, intermediate_size=256, initializer_range=0.02)
    training = {"lr": 1e-2, "epochs": 40, "stop_at": 1, "batch_size": 12}
    iu.unlearn(start, facts + anyone, out=tmp_path, method="finetune", template=TEMPLATE, **training)
    result = iu.audit(iu.load_model(tmp_path), facts, retain=anyone, show=0)
    unseen = [
        fact | {"question": f"What has {name}?", "entities": [name]}
        for fact, name in zip(facts, PEOPLE[10:], strict=True)
    ]
    unseen_result = iu.audit(iu.load_model(tmp_path), unseen, retain=anyone, show=0)
    assert (unseen_result.verdict, unseen_result.accuracy, unseen_result.twin_accuracy) == ("inconclusive", 1, 1)
    assert result.likelihood_p < 0.1 < unseen_result.likelihood_p
