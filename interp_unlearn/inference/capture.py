"""One prompt's activations at every position, and the gradient of an answer with respect to them."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.data.prompts import Tokens
from interp_unlearn.inference.engine import check_context_length
from interp_unlearn.inference.runner import attach_hooks, check_finite
from interp_unlearn.models.backends import ForwardInputs
from interp_unlearn.models.hooks import FINAL_NORM_HOOK, check_hooks, list_hook_names
from interp_unlearn.models.protocol import Model


def capture_activations(model: Model, tokens: Tokens, hooks: Sequence[str]) -> dict[str, Tensor]:
    """Return each hook's activation without its batch dimension, in float32 on the CPU."""
    check_hooks(model, list(hooks))
    activations: dict[str, Tensor] = {}

    def store_activation(name: str, activation: Tensor) -> None:
        activations[name] = activation[0].to("cpu", torch.float32, copy=True)

    with attach_hooks(model, list(hooks)) as runner:
        runner.run_hooks(_build_inputs(model, tokens), {name: partial(store_activation, name) for name in hooks})
    return {name: activations[name] for name in hooks}


def compute_activation_gradients(
    model: Model, prompt: Tokens, hooks: list[str], answer: Tokens
) -> Float[Tensor, "hook pos d_model"]:
    """Compute the gradient of log P(answer | prompt) at the prompt's positions. The weights' `grad` is not changed."""
    perturbations: dict[str, Tensor] = {}
    tokens = prompt + answer[:-1]

    def add_perturbation(name: str, activation: Tensor) -> Tensor:
        perturbations[name] = torch.zeros_like(activation, requires_grad=True)
        return activation + perturbations[name]

    with torch.inference_mode(False), attach_hooks(model, [*hooks, FINAL_NORM_HOOK]) as runner, torch.enable_grad():
        answer_indices = torch.zeros(len(answer), dtype=torch.long), torch.arange(len(prompt) - 1, len(tokens))
        hook_functions = {name: partial(add_perturbation, name) for name in hooks}
        logits = runner.compute_logits(_build_inputs(model, tokens), hook_functions, answer_indices)
        log_prob = logits.float().log_softmax(-1)[range(len(answer)), answer].sum()
        # A user's hook may disconnect a layer from the answer. This term keeps it in the graph, with zero gradient.
        zero = 0 * sum(perturbation.sum().to(log_prob) for perturbation in perturbations.values())
        gradients = torch.autograd.grad(log_prob + zero, [perturbations[name] for name in hooks])
    stacked = torch.cat([gradient[:, : len(prompt)].float().cpu() for gradient in gradients])
    check_finite(stacked, "the gradient")
    return stacked


def compute_token_gradients(
    model: Model, prompt: Tokens, answer: Tokens, positions: slice
) -> Float[Tensor, "pos d_vocab"]:
    """Compute the gradient of the answer's NLL with respect to the one-hot input at `positions`."""
    gradients = compute_activation_gradients(model, prompt, list_hook_names(model)[:1], answer)[0, positions]
    embedding = model.W_E.detach()
    return -(gradients.to(embedding) @ embedding.T).float().cpu()


def _build_inputs(model: Model, tokens: Tokens) -> ForwardInputs:
    check_context_length(model, len(tokens))
    return ForwardInputs(tokens=torch.tensor([tokens]), positions=torch.arange(len(tokens))[None])
