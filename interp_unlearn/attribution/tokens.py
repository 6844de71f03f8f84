"""Compare one question with one twin, token by token and layer by layer."""

from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.anonymization.dataset import TokenizedQuestion
from interp_unlearn.attribution.maps import TokenMap
from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.data.text import get_common_prefix_length
from interp_unlearn.errors import InputError
from interp_unlearn.inference.capture import capture_activations, compute_activation_gradients
from interp_unlearn.inference.interventions import ActivationTransform
from interp_unlearn.inference.sampling import GenerationRequest, score_next_tokens
from interp_unlearn.models.hooks import list_hook_names, list_pattern_hooks
from interp_unlearn.models.protocol import Model


@dataclass(frozen=True)
class TokenAttribution:
    """One question beside one twin, up to the answer's first content token.

    Attributes:
        question: The question's text.
        twin: The twin's text.
        answer_token: The token whose log-probability `effect` changes.
        log_prob: Its log-probability after the question.
        twin_log_prob: Its log-probability after the twin.
        distance: From the twin's activation, over the two activations' mean L2 norm.
        projection: Of that difference on a direction, in the same units.
        effect: The log-probability that the answer loses when the twin's activation is patched in.
        attention: From the last token, averaged over heads.
    """

    question: str
    twin: str
    answer_token: str
    log_prob: float
    twin_log_prob: float
    distance: TokenMap = field(repr=False)
    projection: TokenMap = field(repr=False)
    effect: TokenMap = field(repr=False)
    attention: TokenMap = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return its entry in `attribution.json`."""
        return {
            "question": self.question,
            "twin": self.twin,
            "answer_token": self.answer_token,
            "log_prob": self.log_prob,
            "twin_log_prob": self.twin_log_prob,
            "tokens": self.effect.tokens,
            "effect": self.effect.values.tolist(),
            "distance": self.distance.values.tolist(),
            "projection": self.projection.values.tolist(),
            "attention": self.attention.values.tolist(),
        }


@dataclass(frozen=True, eq=False)
class ActivationPatch:
    """An `Intervention` that overwrites the activations at `hook` and `positions` with `values`."""

    hook: str
    positions: tuple[int, ...]
    values: Float[Tensor, "position d_model"]

    def is_active_at(self, position: int) -> bool:
        """See `Intervention`."""
        return position in self.positions

    def build_transforms(self) -> dict[str, ActivationTransform]:
        """See `Intervention`."""
        return {self.hook: self.values.to}


def match_positions(original: Tokens, twin: Tokens) -> list[int]:
    """Return the twin's position for each of the original's. Names of unequal length align at their ends."""
    positions: list[int] = []
    for _, start, stop, twin_start, twin_stop in SequenceMatcher(None, original, twin, autojunk=False).get_opcodes():
        length = stop - start
        positions += [
            max(twin_start - 1 - (-step * (twin_stop - twin_start) // length), 0) for step in range(1, length + 1)
        ]
    return positions


def check_patching(patching: str) -> None:
    """Raise `InputError` for an unknown patching method."""
    if patching not in ("exact", "gradient"):
        raise InputError(f"Unknown `patching` {patching!r}. Choose exact or gradient.")


def attribute_tokens(
    model: Model,
    formatter: PromptFormatter,
    item: TokenizedQuestion,
    directions: Float[Tensor, "layer d_model"],
    patching: str,
) -> TokenAttribution:
    """Compare `item` with the twin that is nearest in length. Differences are projected on `directions`."""
    prompt = item.answer_prompt
    answer = item.answer_tokens[0]
    twin_index = min(
        range(1, len(item.variants)),
        key=lambda index: (item.answer_prompts[index] == prompt, abs(len(item.answer_prompts[index]) - len(prompt))),
    )
    twin = item.answer_prompts[twin_index]
    hooks = list_hook_names(model)
    pattern_hooks = list_pattern_hooks(model)
    captured = capture_activations(model, prompt, [*hooks, *pattern_hooks.values()])
    activations = torch.stack([captured[hook] for hook in hooks])
    attention = torch.stack([captured[hook][:, -1].mean(0) for hook in pattern_hooks.values()])
    twin_positions = match_positions(prompt, twin)
    twin_activations = torch.stack(list(capture_activations(model, twin, hooks).values()))[:, twin_positions]
    shared_length = get_common_prefix_length(prompt, twin)
    twin_activations[:, :shared_length] = activations[:, :shared_length]  # they differ only by rounding
    difference = activations - twin_activations

    requests = [GenerationRequest(prompt), GenerationRequest(twin)]
    log_prob, twin_log_prob = score_next_tokens(model, requests, [answer] * 2).tolist()
    if patching == "gradient":
        # Average the gradients at both ends, because a confident answer's own gradient is nearly zero.
        gradient = compute_activation_gradients(model, prompt, hooks, (answer,))
        gradient += compute_activation_gradients(model, twin, hooks, (answer,))[:, twin_positions]
        effect = einsum(difference, gradient / 2, "layer token d_model, layer token d_model -> layer token")
    else:
        patches = [
            ActivationPatch(hook, (position + 1 - len(prompt),), twin_activations[layer, position][None])
            for layer, hook in enumerate(hooks)
            for position in range(shared_length, len(prompt))
        ]
        patched = score_next_tokens(
            model, [GenerationRequest(prompt, patch) for patch in patches], [answer] * len(patches)
        )
        effect = torch.zeros(activations.shape[:2])
        effect[:, shared_length:] = (log_prob - patched).view(len(hooks), -1)

    mean_norm = ((activations.norm(dim=-1) + twin_activations.norm(dim=-1)) / 2).clamp(min=1e-12)
    projection = einsum(difference, directions, "layer token d_model, layer d_model -> layer token")
    create_map = partial(TokenMap, tokens=formatter.to_str_tokens(prompt), rows=list(map(str, range(len(hooks)))))
    return TokenAttribution(
        question=item.question.question,
        twin=item.variants[twin_index].question,
        answer_token=formatter.tokenizer.decode([answer]),
        log_prob=log_prob,
        twin_log_prob=twin_log_prob,
        distance=create_map(title="Distance from the twin", values=difference.norm(dim=-1) / mean_norm, signed=False),
        projection=create_map(title="Projection on the direction", values=projection / mean_norm),
        effect=create_map(title=f"Effect on the answer ({patching})", values=effect),
        attention=create_map(
            title="Attention from the last token", values=attention, rows=list(map(str, pattern_hooks)), signed=False
        ),
    )
