"""Figures of steering: the three of the AnonAct paper, and a heat map of the grid."""

import textwrap

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interp_unlearn.errors import InputError
from interp_unlearn.steering.result import Steering
from interp_unlearn.steering.scores import Condition
from interp_unlearn.visualization.style import (
    BASE,
    CONTROL,
    DIVERGING,
    INK,
    MODEL,
    STEERED,
    add_legend,
    create_panels,
    format_token,
    set_labels,
)

_COLORS = {"base": BASE, "unsteered": MODEL, "steered": STEERED, "decoy": CONTROL}


def caf_figure(steering: Steering, coefficient: float | None = None) -> Figure:
    """Plot each question's correct answer frequency with its 95% interval, ordered by the gain from steering.

    Args:
        steering: The result of `steer`.
        coefficient: One of its coefficients. The default is the first.
    """
    conditions = _select_conditions(steering, coefficient)
    caf = {name: np.array([samples.caf for samples in condition.questions]) for name, condition in conditions.items()}
    order = np.argsort(caf["steered"] - caf["unsteered"], kind="stable")
    x_positions = np.arange(1, len(order) + 1)
    figure, (panel,) = create_panels(1, 1, 9, 3.5)
    for name, offset in (("unsteered", -0.2), ("steered", 0.2)):
        panel.bar(
            x_positions + offset,
            caf[name][order],
            0.4,
            color=_COLORS[name],
            label=f"{name}: {conditions[name].caf:.1%}",
        )
        low, high = np.array([samples.interval for samples in conditions[name].questions])[order].T
        panel.vlines(x_positions + offset, low, high, color=INK, linewidth=0.5)
    panel.plot(
        x_positions + 0.2, caf["decoy"][order], "_", color=INK, label=f"decoy vector: {conditions['decoy'].caf:.1%}"
    )
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set_xlim(0.3, len(order) + 0.7)
    set_labels(panel, "Correct answer frequency", "questions, by gain from steering", "fraction of samples")
    add_legend(figure, panel)
    return figure


def roc_figure(steering: Steering, coefficient: float | None = None) -> Figure:
    """Plot the ROC curve of word frequency as a predictor of a correct sample.

    Args:
        steering: The result of `steer`.
        coefficient: One of its coefficients. The default is the first.
    """
    figure, (panel,) = create_panels(1, 1, 4.6, 4.4)
    for name, condition in _select_conditions(steering, coefficient).items():
        score = "undefined" if condition.word_auc is None else f"{condition.word_auc:.2f}"
        panel.plot(*(condition.roc or ([], [])), color=_COLORS[name], label=f"{name}: AUC {score}")
    panel.plot([0, 1], [0, 1], color=INK, linewidth=0.6, linestyle=":")
    panel.set_aspect("equal")
    set_labels(panel, "Word frequency as a predictor of correctness", "false positive rate", "true positive rate")
    panel.legend(frameon=False, fontsize=9, loc="lower right")
    return figure


def tokens_figure(steering: Steering, question: int | None = None, coefficient: float | None = None) -> Figure:
    """Plot the 40 most probable first tokens without and with steering.

    Args:
        steering: The result of `steer`.
        question: A question's index. The default is the one that gains most.
        coefficient: One of its coefficients. The default is the first.
    """
    conditions = _select_conditions(steering, coefficient)
    pairs = list(zip(conditions["unsteered"].questions, conditions["steered"].questions, strict=True))
    gains = [steered.next_token.answer - unsteered.next_token.answer for unsteered, steered in pairs]
    pair = pairs[int(np.argmax(gains)) if question is None else question]
    figure, axes = create_panels(2, 1, 9, 5.2, sharey=True)
    for panel, name, samples in zip(axes, ("unsteered", "steered"), pair, strict=True):
        next_token = samples.next_token
        texts, probabilities = zip(*next_token.top, strict=True)
        highlights = {next_token.target: INK, next_token.answer: BASE}
        panel.bar(
            range(len(texts)),
            probabilities,
            color=[highlights.get(probability, _COLORS[name]) for probability in probabilities],
        )
        panel.set_xticks(
            range(len(texts)), map(format_token, texts), rotation=60, ha="right", parse_math=False, fontsize=8
        )
        panel.set_xlim(-0.7, len(texts) - 0.3)
        target_text = "" if next_token.target is None else f", the false target (black) {next_token.target:.3f}"
        set_labels(panel, f"{name}: the answer (blue) has {next_token.answer:.3f}{target_text}", y="probability")
    variant = pair[0].variant
    figure.suptitle(
        textwrap.fill(f"{variant.question} {variant.prefix} [{variant.answer}]", 110), fontsize=10, parse_math=False
    )
    return figure


def grid_figure(steering: Steering) -> Figure:
    """Plot the mean probability of the answer's first token in the grid of `steering`. White is the unsteered value."""
    if (grid := steering.grid) is None:
        raise InputError("This result has no grid. Steer with grid=True.")
    table = grid.to_frame().to_numpy().T
    max_deviation = max(float(np.abs(table - grid.unsteered).max()), 1e-9)
    scale = TwoSlopeNorm(grid.unsteered, grid.unsteered - max_deviation, grid.unsteered + max_deviation)
    figure, (panel,) = create_panels(1, 1, 9, 3)
    mesh = panel.pcolormesh(grid.layers, range(len(table)), table, cmap=DIVERGING, norm=scale)
    figure.colorbar(mesh, pad=0.02).ax.set_ylim(
        max(grid.unsteered - max_deviation, 0), min(grid.unsteered + max_deviation, 1)
    )
    panel.set_yticks(range(len(table)), [f"{coefficient:g}" for coefficient in grid.coefficients])
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    set_labels(
        panel, f"Probability of the answer's first token (unsteered: {grid.unsteered:.3g})", "layer", "coefficient"
    )
    return figure


def _select_conditions(steering: Steering, coefficient: float | None) -> dict[str, Condition]:
    """The default is the first coefficient."""
    selected = next(iter(steering.steered), None) if coefficient is None else coefficient
    if selected not in steering.steered:
        raise InputError(f"This result was steered with coefficients {list(steering.steered)}, not {selected}.")
    return {name: condition for name, value, condition in steering.conditions() if value in (None, selected)}
