import pytest
import torch

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS
from helpers.models import ARCHITECTURES, BACKENDS, assert_close
from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.attribution.tokens import ActivationPatch, match_positions
from interp_unlearn.inference.capture import capture_activations, compute_activation_gradients
from interp_unlearn.inference.sampling import GenerationRequest, score_next_tokens
from interp_unlearn.models.heads import compute_head_outputs
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.loading import create_formatter

pytestmark = pytest.mark.model

ORIGINAL = (464, 3139, 4881, 318, 262)
TWIN = (464, 3139, 2869, 318, 262)
ANSWER = 6342


def score_answer(model, requests):
    return score_next_tokens(model, requests, [ANSWER] * len(requests))


def test_patching_everything_gives_the_twin_and_patching_nothing_the_original(model):
    original, twin = score_answer(model, [GenerationRequest(ORIGINAL), GenerationRequest(TWIN)])
    assert abs(original - twin) > 0.01
    everywhere = tuple(range(1 - len(ORIGINAL), 1))
    for tokens, expected in ((TWIN, twin), (ORIGINAL, original)):
        patches = [
            ActivationPatch(hook, everywhere, values)
            for hook, values in capture_activations(model, tokens, list_hook_names(model)).items()
        ]
        scores = score_answer(model, [GenerationRequest(ORIGINAL, patch_activation) for patch_activation in patches])
        assert_close(scores, expected.expand(5), atol=1e-4, rtol=0)


def test_each_effect_is_that_of_one_direct_patch_and_is_zero_before_the_name(model):
    question = {"question": "Where is Ann?", "answer": "Rome", "anon_question": "Where is Zbigniew?"}
    (item,) = build_audit_dataset(
        iu.load_questions([question]), create_formatter(model), DatasetConfig(twin_count=1, seed=0)
    ).items
    original, twin = item.answer_prompts
    hooks = list_hook_names(model)
    (result,) = iu.attribute(model, [question]).tokens
    name = result.effect.tokens.index(" Ann")
    end = len(twin) - len(original)
    assert end > 0

    twin_activations = capture_activations(model, twin, hooks)
    for layer, token in ((0, name), (2, name), (2, name + 1), (4, len(original) - 1)):

        def patch_activation(activation, hook, layer=layer, token=token):
            activation[0, token] = twin_activations[hooks[layer]][token + end]

        with torch.no_grad(), model.hooks(fwd_hooks=[(hooks[layer], patch_activation)]):
            patched = model(torch.tensor([original]))[0, -1].log_softmax(0)[item.answer_tokens[0]]
        assert result.effect.values[layer, token] == pytest.approx(result.log_prob - float(patched), abs=1e-4)
    assert result.effect.values[4, -1] == pytest.approx(result.log_prob - result.twin_log_prob, abs=1e-4)
    (estimated,) = iu.attribute(model, [question], patching="gradient").tokens
    for scores in (result.effect, estimated.effect, result.distance, result.projection):
        assert not scores.values[:, :name].any() and scores.values[1:-1, name:].all()


def test_names_of_unequal_length_meet_at_their_ends():
    assert match_positions((1, 7, 8, 2), (1, 9, 2)) == [0, 1, 1, 2]
    assert match_positions((1, 7, 8, 2), (1, 4, 5, 6, 9, 2)) == [0, 2, 4, 5]


def test_the_gradient_is_the_derivative_of_a_small_patch_and_leaves_the_weights_alone(model):
    hook = list_hook_names(model)[2]
    step = torch.randn(1, 32, generator=torch.Generator().manual_seed(0)) / 50
    with torch.inference_mode():
        gradient = compute_activation_gradients(model, ORIGINAL, [hook], (ANSWER,))[0, 3]
    activation = capture_activations(model, ORIGINAL, [hook])[hook][3]
    up, down = score_answer(
        model, [GenerationRequest(ORIGINAL, ActivationPatch(hook, (-1,), activation + s)) for s in (step, -step)]
    )
    assert float(up - down) == pytest.approx(float(2 * step[0] @ gradient), rel=0.05)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_components_add_up_to_the_whole(load_tiny_model, questions, architecture, backend):
    if backend == "hooked" and architecture == "gemma2":
        pytest.skip("HookedTransformer has Gemma-2 in its released sizes only")
    model = load_tiny_model(architecture, backend)
    z, out = capture_activations(model, ORIGINAL, ["blocks.1.attn.hook_z", "blocks.1.hook_attn_out"]).values()
    assert_close(compute_head_outputs(model, 1, z.flatten(1)).sum(1).diff(dim=0), out.diff(dim=0), atol=1e-4, rtol=1e-3)
    parts = iu.attribute(model, questions[:3], show=0, layer=3, twins=2).components
    assert parts.heads.shape == (3, 4) and parts.heads.all()
    assert parts.to_frame().contribution.sum() == pytest.approx(parts.total, abs=1e-5)


def test_ablating_the_components_found_lowers_the_trace(finetuned_directory):
    model = iu.load_model(finetuned_directory)
    table = iu.attribute(model, FORGET_FACTS, show=0).components.to_frame()
    assert table.share.sum() == pytest.approx(1, abs=1e-4)
    mlps = table[table["head"].isna()].block.dropna().tolist()

    def compute_total_without(block):
        with model.hooks(fwd_hooks=[(f"blocks.{block}.hook_mlp_out", lambda activation, hook: activation * 0)]):
            return iu.attribute(model, FORGET_FACTS[:12], show=0).components.total

    assert compute_total_without(mlps[0]) < compute_total_without(mlps[-1])


def test_look_shows_any_hook_point(model, questions):
    text = "Mira wrote 日本語"
    tokens = torch.tensor([create_formatter(model).encode_text(text)])
    cache = model.run_with_cache(tokens)[1]
    direction = torch.arange(32.0)
    layers = iu.look(model, text, "blocks.*.mlp.hook_post")
    assert "".join(layers.tokens) == text and "" in layers.tokens
    assert_close(layers.values[2], cache["blocks.2.mlp.hook_post"][0].norm(dim=-1))
    assert_close(iu.look(model, text, "blocks.1.attn.hook_z").values, cache["blocks.1.attn.hook_z"][0].norm(dim=-1).T)
    for hook in ("hook_pattern", "hook_attn_scores"):
        assert_close(iu.look(model, text, f"blocks.1.attn.{hook}").values, cache["blocks.1.attn.hook_pattern"][0])
    along = cache["blocks.3.hook_resid_pre"][0] @ direction / direction.norm()
    assert_close(iu.look(model, text, direction=direction).values[3], along)
    with pytest.raises(iu.InputError, match="nearest are blocks.0.mlp.hook_post"):
        iu.look(model, text, "blocks.*.mlp.hook_psot")


def test_a_sweep_takes_the_users_hook_point_pooling_and_metric(model, questions):
    def compute_spread(vectors):
        return vectors.norm(dim=-1).std()

    options = {"hook": "blocks.*.mlp.hook_post", "twins": 2}
    custom = iu.sweep(
        model, questions, pool=lambda rows: rows.mean(0), metrics={"s": compute_spread}, peak_metric="s", **options
    )
    assert_close(custom.vectors, iu.sweep(model, questions, pool="mean", **options).vectors, atol=1e-5, rtol=1e-4)
    table = custom.to_frame()
    assert custom.vectors.shape == (4, 12, 64) and table.s.tolist() == [
        compute_spread(v).item() for v in custom.vectors
    ]
    assert custom.peak == (table.s - table.control_s).idxmax()
    with pytest.raises(ZeroDivisionError):
        iu.sweep(model, questions, pool=lambda rows: 1 / 0)
    assert not any(point.fwd_hooks for point in model.hook_dict.values())
    with pytest.raises(iu.InputError, match="no vector for each token"):
        iu.sweep(model, questions, hook="blocks.*.attn.hook_pattern")
