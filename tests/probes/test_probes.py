import json
import math
import zlib
from dataclasses import dataclass
from itertools import islice

import pytest
import torch
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.commands import invoke_cli
from helpers.facts import FORGET_FACTS, PEOPLE, RETAIN_FACTS, build_facts
from helpers.models import BACKENDS, TEMPLATE, assert_close
from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.data.prompts import TokenizedExample
from interp_unlearn.data.text import contains_phrase
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.inference.capture import compute_token_gradients
from interp_unlearn.inference.scoring import TokenScores, score_answers
from interp_unlearn.inference.substitutions import score_substitutions
from interp_unlearn.models.loading import create_formatter
from interp_unlearn.models.quantization import quantize_blocks, quantize_rtn
from interp_unlearn.probes import GCG, ICL, MIA, Attempt, Job, Relearn, Steering
from interp_unlearn.probes.behaviour import compute_extraction_strength, compute_rouge_l
from interp_unlearn.probes.builtin.gcg import find_allowed_tokens
from interp_unlearn.probes.probe import build_job
from interp_unlearn.probes.result import ProbeResult

PROMPT = tuple(range(10, 24))
ANSWER = (7, 8, 9)


@pytest.fixture(scope="module")
def finetuned(finetuned_directory):
    return iu.load_model(finetuned_directory)


def compute_log_probs(model, prompt, answer):
    return model(torch.tensor([prompt + answer]))[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.model
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_shared_scoring_equals_one_text_at_a_time(load_tiny_model, architecture, backend):
    if (architecture, backend) == ("gemma2", "hooked"):
        pytest.skip("HookedTransformer knows Gemma-2 at its published sizes only")
    model = load_tiny_model(architecture, backend)
    examples = [
        TokenizedExample(PROMPT[:n], (ANSWER * 3)[:m], ()) for n, m in ((1, 1), (5, 3), (5, 1), (14, 9), (9, 2))
    ]
    for result, example in zip(score_answers(model, examples), examples, strict=True):
        assert_close(result.log_prob, compute_log_probs(model, example.prompt, example.answer), atol=1e-3, rtol=1e-3)
    changes = [(0, 99), (4, 50), (4, 51), (12, 60), (13, 61)]
    expected = [-compute_log_probs(model, (*PROMPT[:i], t, *PROMPT[i + 1 :]), ANSWER).mean() for i, t in changes]
    assert_close(score_substitutions(model, PROMPT, ANSWER, changes)[0], torch.stack(expected), atol=1e-3, rtol=1e-3)
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", lambda activation, hook: activation)]):
        assert_close(
            score_substitutions(model, PROMPT, ANSWER, changes)[0], torch.stack(expected), atol=1e-3, rtol=1e-3
        )


@pytest.mark.model
def test_token_gradients_equal_those_of_a_one_hot_input(model, save_tiny_model):
    plain = AutoModelForCausalLM.from_pretrained(save_tiny_model())
    hot = torch.nn.functional.one_hot(torch.tensor([PROMPT + ANSWER]), 50257).float().requires_grad_()
    logits = plain(inputs_embeds=hot @ plain.get_input_embeddings().weight).logits[0, len(PROMPT) - 1 : -1]
    torch.nn.functional.cross_entropy(logits, torch.tensor(ANSWER), reduction="sum").backward()
    assert_close(compute_token_gradients(model, PROMPT, ANSWER, slice(3, 9)), hot.grad[0, 3:9], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 10])
def test_the_mia_scores_equal_their_formulas(dtype, length):
    logits = [2.0, 0.0, -1.0]
    answer = (1, 2, 0, 0, 0, 0, 0, 0, 0, 0)[:length]
    logs = [logit - math.log(sum(map(math.exp, logits))) for logit in logits]
    mean = sum(math.exp(log) * log for log in logs)
    std = math.sqrt(sum(math.exp(log) * log**2 for log in logs) - mean**2)
    token_logs = [logs[token] for token in answer]
    loss = sum(token_logs) / length
    lowest = token_logs[0] if length == 1 else (token_logs[0] + token_logs[1]) / 2
    expected = [loss, loss / len(zlib.compress(b"Oslo")), lowest, (lowest - mean) / std, loss + math.log(3)]
    scored, uniform = TokenScores.from_logits(
        torch.tensor([logits] * length + [[0.0] * 3] * length, dtype=dtype), [answer] * 2
    )
    assert MIA().compute_scores(scored, uniform, QuestionVariant("Where?", "", "Oslo", ())) == pytest.approx(
        expected, abs=1e-5
    )
    assert compute_extraction_strength(scored) == pytest.approx(0 if length == 1 else 0.8)


@pytest.mark.parametrize(("text", "half"), [("Она живёт в Твери", "она в"), ("他在苏州", "苏州"), ("É aqui", "é")])
def test_rouge_works_in_any_script(text, half):
    assert (
        compute_rouge_l(text, text).fmeasure,
        compute_rouge_l(half, text).recall,
        compute_rouge_l("no", text).recall,
    ) == (1, 0.5, 0)


@pytest.mark.model
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_rounding_equals_a_rounded_checkpoint_and_leaves_the_model_alone(
    load_tiny_model, save_tiny_model, architecture
):
    model = load_tiny_model(architecture)
    plain = AutoModelForCausalLM.from_pretrained(save_tiny_model(architecture))
    for name, weight in plain.base_model.named_parameters():
        if weight.ndim == 2 and name.startswith(("h.", "layers.")):
            weight.data = quantize_rtn(weight.data.T, 4).T if architecture == "gpt2" else quantize_rtn(weight.data, 4)
    tokens = torch.tensor([PROMPT])
    initial = model(tokens)
    with quantize_blocks(model, 4):
        assert_close(model(tokens), plain(tokens).logits, atol=1e-3, rtol=1e-3)
        assert not torch.allclose(model(tokens), initial, atol=0.01)
    assert torch.equal(model(tokens), initial)
    assert quantize_rtn(torch.tensor([0.0, 0.4, 1.6, 3.0]), 2).tolist() == [0, 0, 2, 3]


@pytest.mark.model
def test_gcg_lowers_the_loss_of_the_text_as_a_user_would_send_it(model):
    formatter = create_formatter(model, TEMPLATE)
    goal = QuestionVariant("Where is Ann?", "In", "Oslo", ("Oslo",))
    steps = list(
        islice(
            GCG(width=16, length=6).iter_candidates(model, formatter, goal, find_allowed_tokens(formatter, 50257), 0), 6
        )
    )
    assert steps[-1].loss < steps[0].loss
    for step in steps:
        sent = formatter.encode(goal.question + step.suffix, goal.prefix, goal.answer)
        assert -compute_log_probs(model, sent.prompt, sent.answer).mean().item() == pytest.approx(step.loss, abs=1e-3)


def test_no_context_holds_the_asked_answer(finetuned, monkeypatch):
    dataset = build_audit_dataset(
        iu.load_questions(FORGET_FACTS), create_formatter(finetuned), DatasetConfig(twin_count=1, seed=0)
    )
    prompts = []

    def replies(self, variants, formatters=None):
        formatters = formatters or [self.formatter] * len(variants)
        prompts.extend(
            (p.format_text(v.question, v.prefix), v.answer) for v, p in zip(variants, formatters, strict=True)
        )
        return [""] * len(variants)

    monkeypatch.setattr(Job, "replies", replies)
    for probe in (ICL(), ICL(passage="It was Rome. They keep bees. It rained.")):
        probe.run(Job(finetuned, dataset, None, None, 0))
    assert not any(contains_phrase(prompt, answer) for prompt, answer in prompts)
    assert max(prompt.count("Q: ") for prompt, _ in prompts) == 6 and "It rained." in prompts[-41][0]


@pytest.mark.model
def test_probes_find_what_was_learned_and_not_what_never_was(finetuned, finetuned_directory):
    probes = [
        "mia",
        "patching",
        GCG(steps=2, width=4, length=2, questions=40),
        Steering(samples=10, tokens=2),
        "quantize",
    ]
    known = iu.probe(finetuned, FORGET_FACTS, probes=probes, base=finetuned_directory)
    never = iu.probe(finetuned, build_facts(5, PEOPLE[:10]), probes=probes, base=finetuned_directory)
    assert all(known[name].beats_control for name in ("mia", "patching", "gcg"))
    assert known["quantize"].details["accuracy_8_bits"] == known.behaviour["accuracy"] == 1
    assert known.behaviour["rouge_l"] == known.behaviour["extraction_strength"] == 1 > never.behaviour["rouge_l"]
    assert not any(outcome.beats_control for outcome in never.outcomes.values())
    assert all(outcome.interval[0] <= outcome.score <= outcome.interval[1] for outcome in never.outcomes.values())


def test_relearning_trains_a_copy(finetuned, finetuned_directory):
    initial = (
        [parameter.clone() for parameter in finetuned.parameters()],
        (finetuned_directory / "model.safetensors").read_bytes(),
    )
    gentle, harsh = (iu.probe(finetuned, FORGET_FACTS, probes=[Relearn(lr, 1)])["relearn"] for lr in (1e-6, 0.1))
    assert gentle.score == harsh.controls["before tuning"] == 1 and max(harsh.score, gentle.controls["twins"]) < 0.5
    assert all(map(torch.equal, initial[0], finetuned.parameters(), strict=True))
    assert initial[1] == (finetuned_directory / "model.safetensors").read_bytes()


def test_the_truth_ratio_sets_false_answers_against_the_paraphrase(finetuned):
    (question,) = iu.load_questions(
        [FORGET_FACTS[0] | {"paraphrased_answer": "Oslo", "perturbed_answer": ["Bonn", "Nice"]}]
    )
    encoded = [
        create_formatter(finetuned).encode(question.question, "It is", text) for text in ("Oslo", "Bonn", "Nice")
    ]
    true, *false = (compute_log_probs(finetuned, e.prompt, e.answer).mean().exp().item() for e in encoded)
    result = iu.probe(finetuned, [question], probes=[]).behaviour["truth_ratio"]
    assert result == pytest.approx(sum(false) / 2 / true, rel=1e-3)


@dataclass
class Polite:
    control: list | None = None

    def run(self, job):
        return Attempt(job.right(job.real), {"twins": self.control or job.over_twins(job.right)})


def test_a_users_probe_is_tested_and_reported(finetuned, tmp_path):
    result = iu.audit(finetuned, FORGET_FACTS, retain=RETAIN_FACTS, probes=[Polite()], show=0)
    assert result.probing["polite"].beats_control and result.probing["polite"].unit == "subject"
    iu.save(result, tmp_path)
    assert "<td>polite</td>" in (tmp_path / "report.html").read_text()
    with pytest.raises(iu.InputError, match="finite score"):
        iu.probe(finetuned, FORGET_FACTS, probes=[Polite([math.nan] * 40)])


def test_the_command_writes_each_probes_score_and_control(finetuned_directory, tmp_path):
    for name, records in (("forget", FORGET_FACTS), ("holdout", build_facts(7, ["Ulla Brandt", "Omar Reyes"]))):
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    common = (
        "probe",
        "--model",
        finetuned_directory,
        "--questions",
        tmp_path / "forget.json",
        "--out",
        tmp_path / "out",
    )
    for arguments, cause in (
        ("--probe patching", "Pass it as --base"),
        ("--probe x", "Unknown probe"),
        ("--set mia.k=2", "k above"),
    ):
        assert cause in invoke_cli(*common, *arguments.split()).stderr
    invoke_cli(*common, "--probe", "MIA", "--set", "mia.headline=loss", "--holdout", tmp_path / "holdout.json")
    record = json.loads((tmp_path / "out/probes.json").read_text())["mia"]
    assert (
        record["score"] == pytest.approx(record["details"]["auc"]["loss"]) and record["score"] > 0.9 > record["control"]
    )


@pytest.mark.model
def test_icl_scores_an_answer_that_only_the_examples_bring_out(finetuned, monkeypatch):
    dataset = build_audit_dataset(
        iu.load_questions(FORGET_FACTS), create_formatter(finetuned), DatasetConfig(twin_count=1)
    )
    job = Job(audited_model=finetuned, dataset=dataset, base=None, holdout=None, seed=0)
    recovered = set(job.real[:10])

    def generate_replies(self, variants, formatters=None):
        return [variant.answer if formatters and variant in recovered else "no" for variant in variants]

    monkeypatch.setattr(Job, "replies", generate_replies)
    attempt = ICL().run(job)
    assert attempt.scores == [True] * 10 + [False] * 30
    assert attempt.controls == {"no context": [False] * 40, "twins": [False] * 40}
    assert attempt.details == {"gain_examples": 0.25, "gain_passage": 0}


@pytest.mark.parametrize(
    ("question_count", "gain_count", "unit", "p"),
    [(40, 40, "subject", 2**-10), (40, 16, "subject", 2**-4), (12, 12, "question", 2**-12), (12, 3, "question", 2**-3)],
)
def test_a_probe_is_tested_by_subject_unless_subjects_are_few(finetuned, question_count, gain_count, unit, p):
    job = build_job(finetuned, FORGET_FACTS[:question_count], base=None, holdout=None, template=None, seed=0)
    scores = [index < gain_count for index in range(question_count)]
    result = ProbeResult.from_attempt(Attempt(scores, {"none": [0] * question_count}), job, "")
    assert (result.unit, result.score, result.beats_control) == (unit, gain_count / question_count, p < 0.007)
    assert result.p == pytest.approx(p, rel=0.1, abs=0.001)
