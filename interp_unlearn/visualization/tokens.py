"""Figures of tokens, heads and MLPs. The panels of one figure share a colour scale."""

import math
from collections.abc import Mapping, Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interp_unlearn.attribution.components import Components
from interp_unlearn.attribution.maps import AttentionPatterns, TokenMap
from interp_unlearn.visualization.style import DIVERGING, SEQUENTIAL, create_panels, format_token, set_labels

_LABELLED_TOKENS = 80
_PATTERN_COLUMNS = 3


def get_color_limit(maps: Sequence[TokenMap]) -> float:
    """Return the colour scale's limit. It ignores the first token, whose activation can be 100 times the others'."""
    values = torch.cat([token_map.values[:, min(1, len(token_map.tokens) - 1) :].flatten() for token_map in maps])
    return float(values.abs().max()) or 1.0


def map_figure(maps: TokenMap | Mapping[str, TokenMap]) -> Figure:
    """Plot `maps`, one or several by name, as layer by token heat maps from the first token that has a value."""
    named = {"": maps} if isinstance(maps, TokenMap) else maps
    token_maps = list(named.values())
    limit = get_color_limit(list(named.values()))
    start = min(max(int(token_map.values.any(0).int().argmax()) - 1, 0) for token_map in token_maps)
    width = min(max(0.2 * (len(token_maps[0].tokens) - start) + 1, 4), 10)
    fits_one_row = len(token_maps) * width <= 12
    rows, columns = (1, len(token_maps)) if fits_one_row else (len(token_maps), 1)
    figure, axes = create_panels(
        rows, columns, columns * width + 0.8, rows * min(2 + 0.15 * len(token_maps[0].rows), 3.8)
    )
    color_map, minimum = (DIVERGING, -limit) if token_maps[0].signed else (SEQUENTIAL, 0)
    for panel, (name, token_map) in zip(axes, named.items(), strict=True):
        image = panel.imshow(
            token_map.values[:, start:].numpy(),
            vmax=limit,
            aspect="auto",
            origin="lower",
            interpolation="none",
            cmap=color_map,
            vmin=minimum,
        )
        _set_token_labels(panel, token_map.tokens[start:], "x")
        step = math.ceil(len(token_map.rows) / 10)
        panel.set_yticks(range(0, len(token_map.rows), step), token_map.rows[::step])
        set_labels(panel, f"{name}: {token_map.title}" if name else token_map.title, y=token_map.row_kind)
    figure.colorbar(image, ax=axes, pad=0.02).ax.tick_params(labelsize=8)
    return figure


def patterns_figure(patterns: AttentionPatterns) -> Figure:
    """Plot each head of `patterns`, with the query token on the left and the key token below."""
    count = len(patterns.heads)
    side = min(max(0.11 * len(patterns.tokens), 2.4), 5)
    columns = min(count, _PATTERN_COLUMNS)
    rows = math.ceil(count / columns)
    figure, axes = create_panels(rows, columns, side * columns + 1.6, side * rows + 1.2, sharey=True)
    for panel, head, values in zip(axes, patterns.heads, patterns.values, strict=False):
        image = panel.imshow(values.numpy(), cmap=SEQUENTIAL, vmin=0, vmax=1, interpolation="none")
        for axis in "xy":
            _set_token_labels(panel, patterns.tokens, axis, size=7)
        set_labels(panel, head)
    for unused in axes[count:]:
        unused.set_axis_off()
    figure.colorbar(image, ax=axes, pad=0.02, shrink=0.7 / rows, label="attention").ax.tick_params(labelsize=8)
    figure.suptitle(patterns.title, fontsize=11, x=0.01, ha="left", parse_math=False)
    return figure


def components_figure(parts: Components | Mapping[str, Components]) -> Figure:
    """Plot each head's and MLP's contribution to the trace, for `parts`: one `Components`, or several by name."""
    named = {"": parts} if isinstance(parts, Components) else parts
    tables = [torch.cat([components.heads, components.mlps[:, None]], 1).T for components in named.values()]
    limit = max(float(table.abs().max()) for table in tables) or 1.0
    head_count = len(tables[0]) - 1
    figure, axes = create_panels(len(tables), 1, 9, len(tables) * min(1.4 + 0.17 * head_count, 4.5))
    for panel, (name, components), table in zip(axes, named.items(), tables, strict=True):
        image = panel.imshow(
            table.numpy(), cmap=DIVERGING, vmin=-limit, vmax=limit, aspect="auto", origin="lower", interpolation="none"
        )
        ticks = range(0, head_count - head_count // 16, math.ceil(head_count / 12))
        panel.set_yticks([*ticks, head_count], [*map(str, ticks), "MLP"])
        panel.axhline(head_count - 0.5, color="black", linewidth=0.5)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        title = f"Contributions to the trace at layer {components.layer} (total {components.total:.3f})"
        set_labels(panel, f"{name}: {title}" if name else title, "block", "head")
    figure.colorbar(image, ax=axes, pad=0.02, label="cosine with the answer").ax.tick_params(labelsize=8)
    return figure


def _set_token_labels(panel: Axes, tokens: list[str], axis: str, size: int = 8) -> None:
    step = math.ceil(len(tokens) / _LABELLED_TOKENS)
    set_ticks, rotation = (panel.set_xticks, 90) if axis == "x" else (panel.set_yticks, 0)
    set_ticks(
        range(0, len(tokens), step),
        list(map(format_token, tokens[::step])),
        rotation=rotation,
        fontsize=size,
        parse_math=False,
    )
