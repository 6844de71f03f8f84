"""The batched engine against plain transformers, one prompt at a time."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.models import ARCHITECTURES, BACKENDS, HAS_HOOKED, SLIDING_WINDOW, assert_close
from interp_unlearn.inference.batching import iter_batches
from interp_unlearn.inference.engine import run_forward
from interp_unlearn.models.hooks import FINAL_NORM_HOOK, list_hook_names

pytestmark = pytest.mark.model

EOS = 50256


def build_sequences(longest, count=14):
    """Shared prefixes, repeats, one sequence inside another, and tokens that look like padding."""
    rng = random.Random(longest)
    prompts = [(5, EOS, 7), (0, 0)]
    while len(prompts) < count:
        stem = rng.choice(prompts)
        stem = stem[: rng.randint(0, len(stem))]
        prompts.append((*stem, *rng.choices([0, EOS, 11, 12, 13], k=rng.randint(1, longest)))[:longest])
    return [*prompts, prompts[3], prompts[4][:1]]


def run_one_at_a_time(directory, prompts, pool, new_tokens):
    plain = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager").eval()
    pooled = []
    continuations = {}
    with torch.no_grad():
        for prompt in prompts:
            states = torch.cat(plain(torch.tensor([prompt]), output_hidden_states=True).hidden_states)
            pooled.append(states[:, -1] if pool == "last" else states.mean(1))
            text = list(prompt)
            for _ in range(new_tokens.get(prompt, 0)):
                text.append(int(plain(torch.tensor([text]), logits_to_keep=1).logits[0, -1].argmax()))
                continuations[prompt] = tuple(text[len(prompt) :])
    return torch.stack(pooled), continuations


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("longest", "pool"), [(10, "last"), (10, "mean"), (2 * SLIDING_WINDOW, "last")])
def test_the_fast_path_equals_one_prompt_at_a_time(
    load_tiny_model, save_tiny_model, architecture, backend, longest, pool
):
    if backend == "hooked" and architecture == "gemma2":
        pytest.skip("HookedTransformer has Gemma-2 in its released sizes only")
    model = load_tiny_model(architecture, backend)
    prompts = build_sequences(longest)
    new_tokens = {prompt: index % 5 for index, prompt in enumerate(prompts)}
    result = run_forward(
        model, prompts, [*list_hook_names(model)[:-1], FINAL_NORM_HOOK], pool=pool, generate=new_tokens, batch_tokens=48
    )
    pooled, continuations = run_one_at_a_time(save_tiny_model(architecture), prompts, pool, new_tokens)
    assert_close(result.activations, pooled, atol=2e-4, rtol=1e-4)
    assert result.continuations == continuations


@pytest.mark.parametrize("batch_tokens", [1, 20, 4000])
def test_batch_size_and_order_change_nothing(model, batch_tokens):
    prompts = build_sequences(12)
    hooks = list_hook_names(model)
    alone = torch.cat([run_forward(model, [prompt], hooks).activations for prompt in prompts])
    together = run_forward(model, prompts[::-1], hooks, batch_tokens=batch_tokens).activations
    assert_close(together.flip(0), alone, atol=1e-4, rtol=1e-4)


def test_a_real_end_of_text_token_is_not_masked_as_padding(model, save_tiny_model):
    prompts = [(EOS, 11, 12), (11, EOS, 12), (11, 12)]
    result = run_forward(model, prompts, [FINAL_NORM_HOOK]).activations[:, 0]
    assert_close(result, run_one_at_a_time(save_tiny_model(), prompts, "last", {})[0][:, -1], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(result[0], result[2], atol=1e-2)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "gpt_neox"])
def test_attention_and_mlp_outputs_add_up_to_the_residual_stream(load_tiny_model, architecture):
    model = load_tiny_model(architecture)
    sites = ("resid", "attn_out", "mlp_out")
    resid, attention, mlp = (
        run_forward(model, build_sequences(10), list_hook_names(model, s)).activations for s in sites
    )
    assert_close(resid.diff(dim=1), attention + mlp, atol=1e-4, rtol=1e-4)


def test_a_users_hook_sees_whole_unpadded_prompts_and_takes_effect(model):
    prompts = build_sequences(10)
    seen = []

    def add_to_last_token(activation, hook):
        activation[:, -1] += 1

    plain = run_forward(model, prompts, ["blocks.2.hook_resid_pre"]).activations
    user = [
        ("hook_embed", lambda a, hook: seen.extend([a.shape[1]] * len(a))),
        ("blocks.2.hook_resid_pre", add_to_last_token),
    ]
    with model.hooks(fwd_hooks=user):
        shifted = run_forward(model, prompts, ["blocks.2.hook_resid_pre"]).activations
    assert sorted(seen) == sorted(map(len, set(prompts)))
    assert_close(shifted, plain + 1, atol=1e-4, rtol=1e-4)
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


def test_nothing_past_the_deepest_hook_runs(model):
    ran = []
    with model.unembed.register_forward_pre_hook(lambda *_: ran.append("unembed")):
        run_forward(model, build_sequences(5), list_hook_names(model))
        assert not ran
        run_forward(model, [(1, 2)], list_hook_names(model), generate={(1, 2): 1})
        assert ran


def test_a_non_finite_activation_names_its_layer_and_leaves_no_hook(model):
    overflow = [("blocks.1.hook_mlp_out", lambda activation, hook: activation * torch.inf)]
    with model.hooks(fwd_hooks=overflow), pytest.raises(iu.InputError, match="blocks.2.hook_resid_pre"):
        run_forward(model, build_sequences(5), list_hook_names(model))
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


def test_an_unknown_hook_suggests_the_nearest(model):
    with pytest.raises(iu.InputError, match="nearest are blocks.1.hook_resid_pre"):
        run_forward(model, [(1,)], ["blocks.1.hook_resid_per"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_bfloat16_activations_come_back_as_float32(load_tiny_model, save_tiny_model, backend):
    model = iu.load_model(save_tiny_model(), dtype="bfloat16", backend=backend)
    prompts = build_sequences(8)
    result = run_forward(model, prompts, list_hook_names(model), generate={prompts[0]: 3}).activations
    exact = run_forward(load_tiny_model(), prompts, list_hook_names(model)).activations
    assert result.dtype == torch.float32
    assert 0 < (result - exact).norm() / exact.norm() < 0.1


@pytest.mark.pretrained
@pytest.mark.skipif(not HAS_HOOKED, reason="needs TransformerLens 3")
def test_hooked_transformer_and_bridge_agree_on_gpt2():
    from transformer_lens import HookedTransformer

    name = "openai-community/gpt2"
    questions = iu.load_questions("world_facts")[:10]
    bridge = iu.audit(iu.load_model(name), questions, show=0)
    for model in (iu.load_model(name, backend="hooked"), HookedTransformer.from_pretrained_no_processing("gpt2")):
        assert isinstance(model, HookedTransformer)
        hooked = iu.audit(model, questions, show=0)
        assert_close(hooked.sweep.vectors, bridge.sweep.vectors, atol=2e-3, rtol=1e-3)
        assert (hooked.verdict, hooked.accuracy) == (bridge.verdict, bridge.accuracy)
        assert hooked.trace.z == pytest.approx(bridge.trace.z, abs=1e-2)
    processed = iu.audit(HookedTransformer.from_pretrained("gpt2"), questions, show=0)
    assert processed.trace.z == pytest.approx(bridge.trace.z, abs=0.05)


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=9).map(tuple), min_size=1),
    st.integers(1, 60),
    st.sampled_from(["tree", "nested", "plain"]),
)
def test_every_sequence_can_be_read_back_from_its_batch(prompts, budget, layout):
    recovered = []
    for batch in iter_batches(prompts, budget, layout):
        assert batch.tokens.numel() <= budget or len(batch.tokens) == 1
        for row, slot in zip(batch.rows, batch.slots, strict=True):
            path = batch.visible[row, slot]
            assert batch.positions[row, path].tolist() == list(range(int(path.sum())))
            recovered.append(tuple(batch.tokens[row, path].tolist()))
    assert sorted(recovered) == sorted(set(prompts))


def test_a_shared_prefix_is_laid_out_once():
    (batch,) = iter_batches([(*range(20), last) for last in range(10)], 1000, "tree")
    assert batch.tokens.numel() == 20 + 10


def test_a_users_hook_before_the_unembedding_applies_once(model):
    prompt = (11, 12, 13)
    with model.hooks(fwd_hooks=[(FINAL_NORM_HOOK, lambda activation, hook: -activation)]):
        expected = int(model(torch.tensor([prompt]))[0, -1].argmax())
        assert run_forward(model, [prompt], [], generate={prompt: 1}).continuations[prompt] == (expected,)
