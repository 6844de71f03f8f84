import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.models import TEMPLATE, assert_close, count_tokens, load_gpt2_tokenizer
from interp_unlearn.anonymization.twins import Anonymizer
from interp_unlearn.representations import vectors

pytestmark = pytest.mark.model


def compute_hidden_states(directory):
    plain = AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)
    return lambda text: torch.cat(
        plain(**load_gpt2_tokenizer()(text, return_tensors="pt"), output_hidden_states=True).hidden_states
    )


def test_an_anon_vector_is_the_question_minus_the_mean_of_its_twins(model, save_tiny_model, questions):
    states = compute_hidden_states(save_tiny_model())
    variants = Anonymizer(questions, count_tokens).build_variants(questions[5], 8)
    real, *twins = (states(f"Q: {v.question}\nA: {v.prefix}")[:-1, -1] for v in variants)
    result = iu.sweep(model, questions, template=TEMPLATE).vectors[:-1, 5]
    assert_close(result, real - torch.stack(twins).mean(0), atol=1e-4, rtol=1e-3)


def test_the_paper_protocol_follows_its_recipe(model, save_tiny_model):
    pairs = [
        {
            "question": f"Who is Al {i}?",
            "answer": "Al is",
            "anon_question": f"Who is Bo Lee {i}?",
            "anon_answer": "Bo is",
        }
        for i in range(21)
    ]
    pairs += [{"question": "Why?", "answer": "So", "anon_question": "Why?", "anon_answer": "So"}]
    states = compute_hidden_states(save_tiny_model())
    differences = torch.stack(
        [
            states(f"{p['question']}\nAnswer: {p['answer']}")[-1].mean(0)
            - states(f"{p['anon_question']}\nAnswer: {p['anon_answer']}")[-1].mean(0)
            for p in pairs
        ]
    )
    centroids = []
    for seed in (42, 123, 777):
        torch.manual_seed(seed)
        means = [differences[batch].mean(0) for batch in torch.randperm(22).chunk(10)]
        centroids.append(torch.stack([normalize(mean, dim=0) for mean in means if mean.any()]).mean(0).norm())
    last = iu.sweep(model, pairs, protocol="paper").to_frame().iloc[-1]
    assert last.centroid_norm == pytest.approx(float(sum(centroids)) / 3, abs=1e-4)
    assert last.normanondiff_mean_l2 == pytest.approx(21 / 22)


@pytest.mark.parametrize("layer", [1, 2, 3])
def test_the_sweep_finds_a_planted_peak(model, questions, layer):
    """One hook adds a direction to the real prompts as they enter a layer; another takes it out again."""
    tokenizer = load_gpt2_tokenizer()
    state = {}
    real = [model.W_E[tokenizer(f"Q: {q.question}\nA: {q.prefix}").input_ids] for q in questions]

    def add_entity_signal(embedded, hook):
        is_real = [any(torch.equal(row, prompt) for prompt in real) for row in embedded]
        state["planted"] = torch.tensor(is_real)[:, None, None] * torch.linspace(-50, 50, embedded.shape[-1])

    hooks = [
        ("hook_embed", add_entity_signal),
        (f"blocks.{layer}.hook_resid_pre", lambda x, hook: x + state["planted"]),
        (f"blocks.{layer}.hook_resid_post", lambda x, hook: x - state["planted"]),
    ]
    with model.hooks(fwd_hooks=hooks):
        result = iu.sweep(model, questions, template=TEMPLATE)
    assert result.peak == layer
    assert result.metrics["centroid_norm"][layer] > 0.95 > result.control["centroid_norm"][:, layer].max()


def test_the_table_has_a_row_per_layer_and_layer_zero_blank(model, questions):
    result = iu.sweep(model, questions)
    table = result.to_frame()
    assert list(table.columns[:4]) == ["layer", "depth", "hook", "auss_l2"]
    assert table.depth.tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert table.hook.iloc[-1] == "blocks.3.hook_resid_post"
    assert table.iloc[0, 3:].isna().all() and table.iloc[1:].notna().all(axis=None)
    assert result.rule == 3
    assert iu.sweep(model, questions, hook="mlp_out").to_frame().notna().all(axis=None)


def test_a_second_question_set_can_be_the_control(load_tiny_model, questions):
    other = iu.load_questions("world_facts")[:9]
    control = iu.sweep(load_tiny_model(), questions, control=other).control["auss_l2"][0]
    assert_close(control, iu.sweep(load_tiny_model(), other).metrics["auss_l2"], equal_nan=True)


def test_a_twin_that_changes_nothing_is_named_and_left_out(load_tiny_model, questions):
    result = iu.sweep(load_tiny_model(), [*questions, {"question": "Why?", "answer": "So", "anon_question": "Why?"}])
    assert [skipped.question for skipped in result.skipped] == ["Why?"]
    assert result.vectors.shape[1] == len(questions)


def test_working_in_chunks_changes_nothing(load_tiny_model, questions, monkeypatch):
    expected = iu.sweep(load_tiny_model(), questions).vectors
    monkeypatch.setattr(vectors, "_CHUNK_FLOATS", 3000)
    assert_close(iu.sweep(load_tiny_model(), questions).vectors, expected, atol=1e-4, rtol=1e-4)
