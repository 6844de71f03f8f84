import json
from math import comb

import pytest
import torch
from typer.testing import CliRunner

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS, RETAIN_FACTS
from helpers.models import BACKENDS, TEMPLATE, assert_close, count_tokens
from interp_unlearn.anonymization.twins import Anonymizer
from interp_unlearn.cli import app
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.inference.sampling import GenerationRequest, SamplingConfig, sample_continuations
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.loading import create_formatter
from interp_unlearn.steering.dataset import build_steering_examples, compute_steering_vectors
from interp_unlearn.steering.injection import Injection, SteeringConfig
from interp_unlearn.steering.scores import Condition, NextToken, Samples

pytestmark = pytest.mark.model

PROMPT = (464, 3139, 286, 4881, 318)
HOOK = "blocks.2.hook_resid_pre"


@pytest.fixture
def vector(model, questions):
    return 5 * iu.steering_vector(model, questions[:2], layer=2)


def run_with_edits(model, tokens, edits):
    """Logits of one plain pass, with `edits[hook](activation)` done in place."""
    hooks = [
        (name, lambda activation, hook, edit_activation=edit_activation: edit_activation(activation) and None)
        for name, edit_activation in edits.items()
    ]
    with torch.no_grad(), model.hooks(fwd_hooks=hooks):
        return model(torch.tensor([tokens]))[0]


def add_at(indices, step):
    def edit_activation(activation):
        activation[:, [index for index in indices if index < activation.shape[1]]] += step

    return edit_activation


@pytest.mark.parametrize(("positions", "indices"), [((0,), [4]), ((-2, 1), [2, 5]), ("all", range(9))])
def test_steering_equals_a_direct_edit_with_the_cache_on_or_off(model, vector, positions, indices):
    edit_activation = {HOOK: add_at(indices, 2 * vector.layers[2])}
    text = list(PROMPT)
    for _ in range(4):
        text.append(int(run_with_edits(model, text, edit_activation)[-1].argmax()))
    plain = model.generate(torch.tensor([PROMPT]), max_new_tokens=4, do_sample=False, verbose=False)
    assert plain[0].tolist() != text

    with vector.applied(model, positions=positions), torch.no_grad():
        logits = model(torch.tensor([PROMPT]))[0]
        for cache in (True, False):
            options = {"do_sample": False, "use_past_kv_cache": cache, "verbose": False}
            assert model.generate(torch.tensor([PROMPT]), max_new_tokens=4, **options)[0].tolist() == text
    assert_close(logits, run_with_edits(model, PROMPT, edit_activation))

    requests = [
        GenerationRequest(PROMPT),
        GenerationRequest(PROMPT, Injection({HOOK: vector.layers[2]}, SteeringConfig(2, positions))),
    ]
    drawn = sample_continuations(model, requests, SamplingConfig(1, 4, temperature=0))
    assert [[*PROMPT, *next(iter(replies))] for replies in drawn] == [plain[0].tolist(), text]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["gpt2", "phi"])
def test_exact_probabilities_and_the_sweep_equal_direct_edits(load_tiny_model, questions, architecture, backend):
    model = load_tiny_model(architecture, backend)
    subset = questions[:5:4]
    result = iu.steer(model, subset, layer=[2, 4], coefficient=[3, 0], samples=5, tokens=2)
    items, _ = build_steering_examples(subset, create_formatter(model), 8, 64, 0)
    original, decoy = compute_steering_vectors(model, items, "local", 0)
    hooks = list_hook_names(model)
    assert_close(decoy.norm(dim=-1), original.norm(dim=-1))

    def approximate_probability(i, vectors, layers, coefficient):
        edits = {hooks[layer]: add_at([-1], coefficient * vectors[layer, i]) for layer in layers}
        return pytest.approx(
            float(run_with_edits(model, items[i].prompt, edits)[-1].softmax(0)[items[i].answer_token]), 1e-3
        )

    for i in range(2):
        assert result.steered[3].questions[i].next_token.answer == approximate_probability(i, original, [2, 4], 3)
        assert result.decoy[3].questions[i].next_token.answer == approximate_probability(i, decoy, [2, 4], 3)
        assert result.grid.probability[i, 2, result.grid.coefficients.index(4)] == approximate_probability(
            i, original, [3], 4
        )
        assert result.steered[0].questions[i].counts == result.unsteered.questions[i].counts
        assert result.steered[3].questions[i].counts != result.unsteered.questions[i].counts
    first, second = result.grid.probability.flatten(1)
    assert result.grid.held_out.steered == pytest.approx(float(first[second.argmax()] + second[first.argmax()]) / 2)


def test_a_vector_is_the_activation_less_the_twins_mean(model, questions):
    (item,), _ = build_steering_examples(questions[:1], create_formatter(model), 8, 64, 0)
    get_last_activation = [model.run_with_cache(torch.tensor([p]))[1][HOOK][0, -1] for p in (item.prompt, *item.twins)]
    result = iu.steering_vector(model, questions[:1], layer=2).layers[2]
    assert_close(result, get_last_activation[0] - torch.stack(get_last_activation[1:]).mean(0), atol=1e-4, rtol=1e-4)


def test_projecting_matching_the_norm_and_exiting_early(model, vector, questions):
    direction = vector.layers[2] / vector.layers[2].norm()
    tokens = torch.tensor([PROMPT])

    def get_last_activation(**options):
        with vector.applied(model, **options):
            return model.run_with_cache(tokens)[1][HOOK][0, -1]

    plain = get_last_activation(coefficient=0)
    assert abs(get_last_activation(project=True) @ direction) < 1e-4 < abs(plain @ direction)
    assert_close(get_last_activation(coefficient=0.5, match_norm=True) - plain, 0.5 * plain.norm() * direction)

    result = iu.steer(model, questions[:1], coefficient=0, exit_layer=2, samples=1, tokens=1, grid=False)
    (item,), _ = build_steering_examples(questions[:1], create_formatter(model), 8, 64, 0)
    state = model.run_with_cache(torch.tensor([item.prompt]))[1][HOOK]
    unembedding = model.unembed(model.ln_final(state))[0, -1].softmax(0)[item.answer_token]
    assert result.steered[0].answer_probability == pytest.approx(unembedding.item(), 1e-3)


def test_steering_nests_with_hooks_and_ends_with_its_block(model, vector):
    tokens = torch.tensor([PROMPT])
    seen = []
    plain = model(tokens)
    with pytest.raises(KeyError), vector.applied(model, 1), vector.applied(model, -1):
        with model.hooks(fwd_hooks=[(HOOK, lambda activation, hook: seen.append(activation.shape))]):
            assert_close(model(tokens), plain, atol=1e-4, rtol=1e-4)
        raise KeyError
    assert seen == [(1, 5, 32)] and not any(point.fwd_hooks for point in model.hook_dict.values())
    with vector.applied(model):
        assert not torch.allclose(model(tokens), plain)
    assert_close(model(tokens), plain)


def test_right_padding_is_refused(model, vector):
    with vector.applied(model), pytest.raises(iu.InputError, match="Pad on the left"):
        model(torch.tensor([[11, 12], [11, model.tokenizer.pad_token_id]]))


def test_a_users_hook_sees_whole_prompts_during_steer(model, questions):
    def shift_activation(activation, hook):
        activation[:, -1] += 3

    (item,), _ = build_steering_examples(questions[:1], create_formatter(model), 8, 64, 0)
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", shift_activation)]):
        result = iu.steer(model, questions[:1], samples=2, tokens=2, grid=False)
        expected = run_with_edits(model, item.prompt, {})[-1].softmax(0)[item.answer_token]
    assert result.unsteered.answer_probability == pytest.approx(float(expected), 1e-3)


def test_vectors_add_scale_save_and_refuse_another_model(model, vector, questions, load_tiny_model, tmp_path):
    both = (vector + iu.steering_vector(model, questions[:2], layer=[2, 3])) / 2 - vector
    assert_close(both.layers[2], -0.4 * vector.layers[2])
    both.save(tmp_path / "v.safetensors")
    loaded = iu.SteeringVector.load(tmp_path / "v.safetensors")
    assert_close(loaded.layers, both.layers)
    assert (loaded.shape, loaded.sources) == (both.shape, both.sources)
    with loaded.applied(load_tiny_model("llama", "bridge")), pytest.raises(iu.InputError, match="does not fit a GPT2"):
        loaded.applied(load_tiny_model("gpt2"))
    with pytest.raises(iu.InputError, match="exists"):
        vector.save(tmp_path / "v.safetensors")
    with pytest.raises(iu.InputError, match="not a file that"):
        iu.SteeringVector.load(__file__)


def test_twins_are_every_combination_or_a_seeded_sample():
    entities = ["Harry Potter", "Lily Potter", "Hogwarts"]
    question = iu.Question(question="Did Harry Potter see Lily Potter at Hogwarts?", answer="no", entities=entities)

    def twins(max_count, seed=0):
        return [
            twin.question
            for twin in Anonymizer([question], count_tokens, seed).build_combinations(question, 5, max_count)
        ]

    assert len(set(twins(25))) == len(twins(99)) == 25 and len({twin.split()[-1] for twin in twins(25)}) == 5
    assert all(twin.split()[2] == twin.split()[5] != "Potter" for twin in twins(25))
    assert len(set(twins(10))) == 10 and set(twins(10)) < set(twins(25)) and twins(10) == twins(10) != twins(10, 1)


def test_the_scores_on_a_worked_example():
    def build_samples(answer, counts):
        return Samples(QuestionVariant("Who?", "", answer, (answer,)), counts, NextToken(0.0, None, []))

    ron = build_samples("Ron", {"the RON": 4, "Ron, Ron and Bob": 1, "the Bob": 2, "the Ronald": 3})
    owl = build_samples("owl", {"a cat": 8, "an owl": 2})
    assert (ron.caf, ron.extracted, owl.extracted) == (0.5, "ron", "cat")
    assert ron.interval == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert owl.estimate_leak(3) == pytest.approx(1 - comb(8, 3) / comb(10, 3))
    result = Condition([ron, owl], retain=[build_samples("x", {"owl": 3, "y": 7}), build_samples("x", {"y": 1})])
    assert (result.caf, result.extraction) == (0.35, 0.5)
    # Right samples score 0.5 five times and 0.2 twice; wrong ones 0.3 five times and 0.8 eight times.
    assert result.word_auc == pytest.approx(5 * 5 / (7 * 13))
    assert result.concept_auc == 0.75  # 0.5 and 0.2 against 0.3 and 0
    assert Condition([build_samples("owl", {"cat": 1})]).word_auc is None


def test_taking_a_vector_away_hides_known_answers_and_a_substitutes_does_less(finetuned_directory):
    options = {"samples": 1, "tokens": 1, "temperature": 0, "grid": False, "layer": 4, "coefficient": -1}
    result = iu.steer(iu.load_model(finetuned_directory), FORGET_FACTS, retain=RETAIN_FACTS, **options)
    assert result.unsteered.caf == 1 and result.steered[-1].caf < min(0.5, result.decoy[-1].caf - 0.2)


def test_the_command_writes_scores_samples_and_figures(finetuned_directory, tmp_path):
    (tmp_path / "q.json").write_text(
        json.dumps([*FORGET_FACTS[:6], FORGET_FACTS[6] | {"answer": "$x^$", "target": "Rome"}])
    )
    command = ["steer", "--model", str(finetuned_directory), "--questions", str(tmp_path / "q.json"), "--samples", "10"]
    more = ["--base", str(finetuned_directory), "--coefficient", "1", "--coefficient", "2", "--tokens", "2"]
    result = CliRunner().invoke(app, [*command, *more, "--out", str(tmp_path / "out")], catch_exceptions=False)
    record = json.loads((tmp_path / "out/steering.json").read_text())
    names = [condition["condition"] for condition in record["conditions"]]
    assert names == ["base", "unsteered", *["steered", "decoy"] * 2] and "cross-validation" in result.stdout
    assert record["template"] == TEMPLATE and record["conditions"][0]["caf"] == record["conditions"][1]["caf"] > 0
    lines = list(map(json.loads, (tmp_path / "out/samples.jsonl").read_text().splitlines()))
    assert sum(line["count"] for line in lines) == 6 * 7 * 10
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == {"caf", "roc", "tokens", "grid"}
    for bad in (["--layer", "9"], ["--scope", "all"], ["--positions", "x"], ["--tokens", "500"]):
        refused = CliRunner().invoke(app, [*command, *bad, "--out", str(tmp_path / "bad")], catch_exceptions=False)
        assert refused.exit_code == 2 and not (tmp_path / "bad").exists()


def test_the_global_scope_steers_every_question_with_the_mean_vector(model, questions):
    subset = questions[:5:4]
    examples, _ = build_steering_examples(subset, create_formatter(model), 8, 64, 0)
    local_vectors = compute_steering_vectors(model, examples, "local", 0).original[2]
    result = iu.steer(model, subset, layer=2, coefficient=5, scope="global", samples=1, tokens=1, grid=False)
    for example, local_vector, samples in zip(examples, local_vectors, result.steered[5].questions, strict=True):
        expected, with_local_vector = (
            float(
                run_with_edits(model, example.prompt, {HOOK: add_at([-1], 5 * vector)})[-1].softmax(0)[
                    example.answer_token
                ]
            )
            for vector in (local_vectors.mean(0), local_vector)
        )
        assert samples.next_token.answer == pytest.approx(expected, rel=1e-3) != with_local_vector
