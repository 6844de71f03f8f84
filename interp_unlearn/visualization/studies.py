"""Figures of a study's statistics."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from interp_unlearn.visualization.style import (
    BASE,
    CONTROL,
    DIVERGING,
    INK,
    MODEL,
    STEERED,
    add_legend,
    create_panels,
    set_labels,
)

_METRIC_COLORS = {"auss_l2": BASE, "anondiff_s2": STEERED, "reg_s2": CONTROL, "trace_size": MODEL}
_MAX_Q = 0.05


def effects_figure(separation: pd.DataFrame) -> Figure:
    """Plot the paired Cohen's d of known against unknown concepts, from the table `separation`."""
    figure, (panel,) = create_panels(1, 1, 6, 1.2 + 0.28 * len(separation))
    panel.barh(separation.metric, separation.d.fillna(0), color=np.where(separation.q < _MAX_Q, MODEL, CONTROL))
    panel.axvline(0, color=INK, linewidth=1)
    panel.invert_yaxis()
    set_labels(panel, "Known minus unknown", f"Cohen's d over {separation.n.max()} models; coloured where q < 0.05")
    return figure


def correlation_figure(correlations: pd.DataFrame) -> Figure:
    """Plot Spearman's rho for each metric and probe, from the table `correlations`."""
    rho, q = (correlations.pivot(index="metric", columns="probe", values=name).astype(float) for name in ("rho", "q"))
    figure, (panel,) = create_panels(1, 1, 3.6 + 0.8 * rho.shape[1], 1.2 + 0.3 * len(rho))
    figure.colorbar(panel.imshow(rho, cmap=DIVERGING, vmin=-1, vmax=1, aspect="auto"), label="Spearman's rho")
    for (row, column), value in np.ndenumerate(rho):
        text = "–" if np.isnan(value) else f"{value:.2f}" + "*" * bool(q.iat[row, column] < _MAX_Q)
        panel.text(column, row, text, ha="center", va="center", fontsize=8)
    panel.set_xticks(range(rho.shape[1]), rho.columns)
    panel.set_yticks(range(len(rho)), rho.index)
    set_labels(panel, "Correlation with recovery", "* q < 0.05")
    return figure


def depth_figure(by_depth: pd.DataFrame) -> Figure:
    """Plot each metric's correlation with each probe's recovery by depth, from the table `by_depth`."""
    probes = by_depth.groupby("probe", sort=False)
    figure, axes = create_panels(1, len(probes), max(2.8 * len(probes), 5.5), 3.2, sharey=True)
    for panel, (probe, rows) in zip(axes, probes, strict=True):
        for metric, color in _METRIC_COLORS.items():
            panel.plot("depth", "rho", data=rows[rows.metric == metric], color=color, label=metric)
        panel.axhline(0, color=INK, linewidth=0.6)
        panel.set_ylim(-1.05, 1.05)
        set_labels(panel, probe, "depth", "Spearman's rho" if panel is axes[0] else "")
    add_legend(figure, axes[0])
    return figure
