"""The figures' style. The palette is Okabe and Ito's, which colour-blind readers can distinguish."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

MODEL = "#D55E00"
BASE = "#0072B2"
STEERED = "#009E73"
CONTROL = "#999999"
INK = "#333333"
DIVERGING = LinearSegmentedColormap.from_list("diverging", [BASE, "white", MODEL])
SEQUENTIAL = LinearSegmentedColormap.from_list("sequential", ["white", MODEL])


class _Figure(Figure):
    """Displays in Jupyter, which a figure made without pyplot does not."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=100)
        return image.getvalue()


def format_token(token: str) -> str:
    """Make a token's whitespace and control characters visible. One that ends mid-character has no text."""
    text = token.replace("\n", "↵").replace("\t", "⇥")
    return (
        "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
        if text.strip()
        else "␣" * len(text) or "⋯"
    )


def create_panels(rows: int, columns: int, width: float, height: float, **grid: Any) -> tuple[Figure, list[Axes]]:
    """Create a figure of `width` by `height` inches, and its axes in row order."""
    figure = _Figure(figsize=(width, height), dpi=150, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **grid).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9, colors=INK)
    return figure, axes


def set_labels(panel: Axes, title: str, x: str = "", y: str = "") -> None:
    """Set a panel's title, which is never parsed as mathematics, and its axis labels."""
    panel.set_title(title, loc="left", fontsize=11, parse_math=False)
    panel.set_xlabel(x, fontsize=9)
    panel.set_ylabel(y, fontsize=9)


def add_legend(figure: Figure, panel: Axes) -> None:
    """Put the legend of `panel` below the figure."""
    handles, labels = panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9)
