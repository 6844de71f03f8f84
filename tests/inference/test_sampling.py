"""The sampler against exact probabilities and plain transformers."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.models import ARCHITECTURES, BACKENDS, SLIDING_WINDOW
from interp_unlearn.inference.prefix_cache import PrefixKVCache
from interp_unlearn.inference.sampling import GenerationRequest, SamplingConfig, sample_continuations

pytestmark = pytest.mark.model

PROMPT = (464, 3139, 286, 4881, 318)


def compute_probabilities(plain, prompt, tokens, temperature, top_k):
    """The probability of every continuation."""
    if not tokens:
        return {(): 1.0}
    with torch.no_grad():
        best = plain(torch.tensor([prompt]), logits_to_keep=1).logits[0, -1].topk(top_k)
    return {
        (token, *rest): first * probability
        for token, first in zip(best.indices.tolist(), (best.values / temperature).softmax(0).tolist(), strict=True)
        for rest, probability in compute_probabilities(plain, (*prompt, token), tokens - 1, temperature, top_k).items()
    }


def compute_fit_p(drawn, probabilities):
    scale = drawn.total() / sum(probabilities.values())
    return chisquare(
        [drawn[reply] for reply in probabilities], [scale * probability for probability in probabilities.values()]
    ).pvalue


def test_frequencies_agree_with_exact_probabilities(model, save_tiny_model):
    plain = AutoModelForCausalLM.from_pretrained(save_tiny_model())
    (drawn,) = sample_continuations(
        model, [GenerationRequest(PROMPT)], SamplingConfig(100_000, 3, temperature=0.7, top_k=4)
    )
    probabilities = compute_probabilities(plain, PROMPT, 3, 0.7, 4)
    assert set(drawn) == set(probabilities) and drawn.total() == 100_000
    assert (
        compute_fit_p(drawn, probabilities)
        > 0.01
        > compute_fit_p(drawn, compute_probabilities(plain, PROMPT, 3, 0.8, 4))
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("tokens", [5, SLIDING_WINDOW + 2])
def test_greedy_output_equals_transformers(load_tiny_model, save_tiny_model, architecture, backend, tokens):
    if backend == "hooked" and architecture == "gemma2":
        pytest.skip("HookedTransformer has Gemma-2 in its released sizes only")
    plain = AutoModelForCausalLM.from_pretrained(save_tiny_model(architecture), attn_implementation="eager")
    prompts = [PROMPT, PROMPT[:3], (11,)]
    result = sample_continuations(
        load_tiny_model(architecture, backend),
        list(map(GenerationRequest, prompts)),
        SamplingConfig(7, tokens, temperature=0),
    )
    for prompt, drawn in zip(prompts, result, strict=True):
        text = plain.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)
        assert drawn == {tuple(text[0, len(prompt) :].tolist()): 7}


def test_a_seed_repeats_whatever_the_batch_size_and_the_other_prompts(model):
    sampler = SamplingConfig(40, 4, top_k=5)
    (alone,) = sample_continuations(model, [GenerationRequest(PROMPT)], sampler)
    assert (
        sample_continuations(model, [GenerationRequest((1, 2)), GenerationRequest(PROMPT)], sampler, batch_tokens=20)[1]
        == alone
    )
    assert sample_continuations(model, [GenerationRequest(PROMPT)], SamplingConfig(40, 4, top_k=5, seed=1))[0] != alone


def test_the_prompt_and_equal_samples_run_once_and_finished_ones_stop(load_tiny_model):
    model = load_tiny_model()
    run = []
    (free,) = sample_continuations(model, [GenerationRequest(PROMPT)], SamplingConfig(1000, 3, top_k=2))
    stop = min(free)[0]
    with model.embed.register_forward_pre_hook(lambda _, inputs: run.append(inputs[0].numel())):
        (drawn,) = sample_continuations(
            model, [GenerationRequest(PROMPT)], SamplingConfig(1000, 3, top_k=2), stop_token_ids={stop}
        )
    assert run == [len(PROMPT) - 1, 1, 1, 2]
    assert drawn[(stop,)] == sum(count for reply, count in free.items() if reply[0] == stop)


def test_memory_does_not_grow_with_the_samples(load_tiny_model, monkeypatch):
    peak_sizes = Counter()
    push = PrefixKVCache._push_slots

    def record_push(tree, cache, width):
        push(tree, cache, width)
        peak_sizes[samples] = max(peak_sizes[samples], tree._size)

    monkeypatch.setattr(PrefixKVCache, "_push_slots", record_push)
    for samples in (60, 600):
        assert (
            len(
                sample_continuations(
                    load_tiny_model(), [GenerationRequest(PROMPT)], SamplingConfig(samples, 4), batch_tokens=96
                )[0]
            )
            > 0.9 * samples
        )
    assert peak_sizes[600] <= len(PROMPT) + 3 * 32 > peak_sizes[60]


@pytest.mark.parametrize("options", [{"samples": 0}, {"samples": 10**7}, {"tokens": 0}, {"temperature": -1}])
def test_impossible_settings_are_refused(options):
    with pytest.raises(iu.InputError, match=next(iter(options))):
        SamplingConfig(**options)
