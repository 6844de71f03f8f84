"""Jobs that try many edits of one prompt."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

import interp_unlearn as iu
from benchmarks.bench import Bench
from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.attribution.tokens import attribute_tokens, match_positions
from interp_unlearn.unlearning.model import TrainableModel


def build_steering_case(bench: Bench) -> tuple:
    """One question, its prompt, and its vectors by layer."""
    question = iu.load_questions("star_wars")[0]
    vectors = iu.steering_vector(bench.model, [question], layer=range(1, bench.model.cfg.n_layers + 1)).layers
    return question, bench.formatter.encode(question.question, question.prefix, question.answer), vectors


def add_steering_hook(block: nn.Module, step: Float[Tensor, " d_model"]) -> Any:
    """Add `step` to the last token of a prompt as it leaves a transformers block. Later tokens come one at a time."""

    def add_step(module, inputs, output):
        if output.shape[1] > 1:
            output[:, -1] += step.to(output.device)

    return block.register_forward_hook(add_step)


@torch.no_grad()
def time_grid(bench: Bench) -> None:
    """`steer`: a first-token probability at every layer and five coefficients, vectors and controls included."""
    question, encoded, vectors = build_steering_case(bench)
    ours, result = bench.time_job(lambda: iu.steer(bench.model, [question], coefficient=[], samples=1, tokens=1).grid)
    blocks = TrainableModel(bench.plain).blocks
    prompt = torch.tensor([encoded.prompt], device=bench.device)

    def compute_probability(layer, coefficient):
        with add_steering_hook(blocks[layer - 1], coefficient * vectors[layer]):
            return float(bench.plain(prompt, use_cache=False).logits[0, -1].float().softmax(0)[encoded.answer[0]])

    seconds, theirs = bench.time_job(
        lambda: [[compute_probability(at, c) for c in result.coefficients] for at in result.layers]
    )
    checked = bench.compare_tensors(result.probability[0], torch.tensor(theirs))
    bench.print_row(f"{result.probability.numel()} steering settings", ours, "A forward pass each", seconds, *checked)


@torch.no_grad()
def time_patching(bench: Bench) -> None:
    """`attribute`: exact patching of one prompt, at every layer and token."""
    model = bench.model
    plain = bench.plain
    formatter = bench.formatter
    (item,) = build_audit_dataset(
        iu.load_questions("star_wars")[:1], formatter, DatasetConfig(twin_count=8, seed=0)
    ).items
    directions = torch.zeros(model.cfg.n_layers + 1, model.cfg.d_model)
    ours, result = bench.time_job(lambda: attribute_tokens(model, formatter, item, directions, "exact"))
    original = item.answer_prompt
    twin = item.answer_prompts[[variant.question for variant in item.variants].index(result.twin)]
    blocks = TrainableModel(plain).blocks
    partner = match_positions(original, twin)
    states = plain(torch.tensor([twin], device=bench.device), output_hidden_states=True).hidden_states

    def log_prob(layer, token):
        def patch_activation(module, inputs):
            inputs[0][0, token] = states[layer][0, partner[token]]

        with blocks[layer].register_forward_pre_hook(patch_activation):
            logits = plain(torch.tensor([original], device=bench.device), use_cache=False, logits_to_keep=1).logits
        return float(logits[0, -1].float().log_softmax(0)[item.answer_tokens[0]])

    # Every such pass costs the same, so two layers stand for them all.
    layers = [1, len(blocks) // 2]
    effects = result.effect.values
    seconds, theirs = bench.time_job(
        lambda: [[log_prob(layer, token) for token in range(len(original))] for layer in layers]
    )
    checked = bench.compare_tensors(result.log_prob - effects[layers], torch.tensor(theirs))
    scaled = seconds * len(effects) / len(layers)
    bench.print_row(f"Patching {effects.numel()} cells", ours, "A forward pass each, from two layers", scaled, *checked)
