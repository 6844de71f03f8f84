"""`look`: the activations at any hook point for one text, as a view."""

from collections.abc import Mapping
from functools import partial

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.attribution.maps import AttentionPatterns, TokenMap
from interp_unlearn.data.prompts import Tokens
from interp_unlearn.data.questions import Question
from interp_unlearn.errors import InputError
from interp_unlearn.inference.capture import capture_activations
from interp_unlearn.models.hooks import is_pattern, list_hook_names
from interp_unlearn.models.loading import create_formatter
from interp_unlearn.models.protocol import Model
from interp_unlearn.steering.vector import SteeringVector

Direction = Tensor | SteeringVector | Mapping[int, Tensor]
MAX_VIEW_TOKENS = 512


def look(
    model: Model,
    text: str | Question,
    hook: str = "resid",
    *,
    direction: Direction | None = None,
    template: str | None = None,
) -> TokenMap | AttentionPatterns:
    """Show each token's L2 norm at a hook point, or its projection on a direction.

    Args:
        model: The model.
        text: Plain text, or a `Question`, which is put in the template.
        hook: "resid", "attn_out", "mlp_out", a hook's name, or a name with `*` for the block.
        direction: One vector, one for each layer, a mapping from layers to vectors, or a `SteeringVector`.
        template: The prompt template for a `Question`. The default is the checkpoint's.

    Returns:
        A row for each layer; a row for each head, for one hook with heads; or each head's attention pattern.
    """
    formatter = create_formatter(model, template)
    if isinstance(text, Question):
        tokens = formatter.encode(text.question, text.prefix, text.fact).prompt
    else:
        tokens = formatter.encode_text(text)
    check_viewable(tokens)
    str_tokens = formatter.to_str_tokens(tokens)
    hooks = list_hook_names(model, hook)
    activations = list(capture_activations(model, tokens, hooks).values())
    if is_pattern(hooks[0]):
        return _build_pattern_view(hook, str_tokens, torch.stack(activations))
    if len(activations[0]) != len(tokens):
        raise InputError(f"{hooks[0]} has shape {tuple(activations[0].shape)}, which does not start with the tokens.")

    if len(hooks) == 1 and activations[0].ndim == 3:
        vectors = rearrange(activations[0], "token head d_head -> head token d_head")
        row_kind = "head"
    else:
        vectors = torch.stack([activation.reshape(len(tokens), -1) for activation in activations])
        row_kind = "hook" if len(hooks) == 1 else "layer"
    rows = hooks if row_kind == "hook" else list(map(str, range(len(vectors))))
    create_map = partial(TokenMap, tokens=str_tokens, rows=rows, row_kind=row_kind)
    if direction is None:
        return create_map(title=f"{hook}: L2 norm", values=vectors.norm(dim=-1), signed=False)
    if isinstance(direction, SteeringVector):
        direction.check_fits(model)
    first_block = int(hooks[0].split(".")[1]) if hooks[0].startswith("blocks.") else 0
    layers = [first_block] * len(vectors) if len(hooks) == 1 else list(range(len(vectors)))
    directions = resolve_directions(direction, layers, vectors.shape[-1])
    return create_map(
        title=f"{hook}: projection", values=einsum(vectors, directions, "row token d, row d -> row token")
    )


def _build_pattern_view(
    hook: str, str_tokens: list[str], values: Float[Tensor, "layer head query key"]
) -> TokenMap | AttentionPatterns:
    patterns = values.softmax(-1) if hook.endswith("scores") else values
    if len(patterns) == 1:
        heads = [f"head {head}" for head in range(patterns.shape[1])]
        return AttentionPatterns(title=hook, tokens=str_tokens, heads=heads, values=patterns[0])
    return TokenMap(
        title=f"{hook}: from the last token, over all heads",
        tokens=str_tokens,
        rows=list(map(str, range(len(patterns)))),
        values=patterns[:, :, -1].mean(1),
        signed=False,
    )


def resolve_directions(direction: Direction, layers: list[int], width: int) -> Float[Tensor, "layer width"]:
    """Return a unit direction for each of `layers`: that of the nearest layer for which `direction` has one."""
    by_layer = direction.layers if isinstance(direction, SteeringVector) else direction
    if isinstance(by_layer, Tensor):
        by_layer = dict(enumerate(torch.atleast_2d(by_layer)))
    if wrong_shapes := [tuple(vector.shape) for vector in by_layer.values() if vector.shape != (width,)]:
        raise InputError(f"The direction has shape {wrong_shapes[0]}, but these activations have width {width}.")
    nearest = [by_layer[min(by_layer, key=lambda candidate: abs(candidate - layer))] for layer in layers]
    return normalize(torch.stack([vector.detach().float().cpu() for vector in nearest]), dim=-1)


def check_viewable(tokens: Tokens) -> None:
    """Raise `InputError` if a view cannot show this many tokens."""
    if not 1 <= len(tokens) <= MAX_VIEW_TOKENS:
        raise InputError(f"A view shows 1 to {MAX_VIEW_TOKENS} tokens, and this text has {len(tokens):,}.")
