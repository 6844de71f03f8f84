"""Figures of sweeps and audits, as matplotlib objects."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from interp_unlearn.auditing.result import Audit
from interp_unlearn.representations.result import Sweep
from interp_unlearn.visualization.style import BASE, CONTROL, INK, MODEL, add_legend, create_panels, set_labels

_DEFAULT_METRICS = ("centroid_norm", "auss_cos2", "auss_jac", "moment_top_eig", "anondiff_s2", "reg_s2")
_SIMILARITY_TITLES = {
    "cka": "Linear CKA",
    "pca_similarity": "PCA similarity",
    "pca_shift": "PCA shift",
    "anon_cosine": "Anon-vector cosine",
}


def metrics_figure(sweep: Sweep) -> Figure:
    """Plot six of the metrics of `sweep` by depth, each with its control band, the peak and the 0.8 rule."""
    table = sweep.to_frame()
    figure, axes = create_panels(2, 3, 10, 5.4, sharex=True)
    metric_names = dict.fromkeys([sweep.peak_metric, *sweep.custom_metrics, *_DEFAULT_METRICS])
    for index, (panel, name) in enumerate(zip(axes, metric_names, strict=False)):
        panel.plot(table.depth, table[name], color=MODEL, label="concept")
        panel.plot(table.depth, table[f"control_{name}"], color=CONTROL, linewidth=1, label="control")
        low = table[f"control_{name}_low"]
        high = table[f"control_{name}_high"]
        panel.fill_between(table.depth, low, high, color=CONTROL, alpha=0.3, linewidth=0)
        if sweep.peak is not None:
            panel.axvline(table.depth[sweep.peak], color=INK, linewidth=1, label=f"peak: layer {sweep.peak}")
        panel.axvline(
            table.depth[sweep.rule], color=INK, linewidth=1, linestyle=":", label=f"0.8 rule: layer {sweep.rule}"
        )
        set_labels(panel, name, "depth" if index >= 3 else "")
    add_legend(figure, axes[0])
    return figure


def plane_figure(sweep: Sweep, layer: int | None = None) -> Figure:
    """Plot the unit anon-vectors of `sweep` in their PCA plane at `layer`, by default the peak.

    Coherent vectors lie to one side of the origin, which is marked by a cross.
    """
    if layer is None:
        layer = sweep.rule if sweep.peak is None else sweep.peak
    concept, control = sweep.plane(layer)
    figure, (panel,) = create_panels(1, 1, 5, 4.6)
    panel.scatter(concept[:, 0], concept[:, 1], s=22, color=MODEL, label="concept", zorder=2)
    panel.scatter(control[:, 0], control[:, 1], s=22, facecolors="none", edgecolors=CONTROL, label="control")
    panel.plot(0, 0, "+", color=INK, markersize=12)
    panel.set_aspect("equal", adjustable="datalim")
    set_labels(panel, f"Anon-vectors at layer {layer}", "first principal component", "second principal component")
    add_legend(figure, panel)
    return figure


def trace_figure(audit: Audit) -> Figure:
    """Plot the accuracy and the trace by layer of `audit`, and of its base if it has one."""
    series = [("this model", audit, MODEL)]
    if audit.comparison:
        series.insert(0, ("base model", audit.comparison.base, BASE))
    figure, (accuracy_panel, trace_panel) = create_panels(1, 2, 9, 3.5, width_ratios=(1, 2.2))
    names, accuracies, colors = zip(*((name, result.accuracy, color) for name, result, color in series), strict=True)
    bars = accuracy_panel.bar(
        [*names, "twins"], [*accuracies, audit.twin_accuracy], color=[*colors, CONTROL], width=0.6
    )
    accuracy_panel.bar_label(bars, fmt="{:.0%}", fontsize=9)
    accuracy_panel.set_ylim(0, 1.08)
    accuracy_panel.yaxis.set_major_formatter(PercentFormatter(1))
    set_labels(accuracy_panel, "Behaviour", y="accuracy")

    layers = range(1, len(audit.trace.z_by_layer))
    for name, result, color in series:
        trace_panel.plot(
            layers, result.trace.z_by_layer[1:], color=color, marker=".", label=f"{name}: {result.verdict}"
        )
    trace_panel.axhline(audit.trace.threshold, color=INK, linewidth=1, linestyle="--", label="p = 0.01")
    trace_panel.axhline(0, color=CONTROL, linewidth=0.6)
    trace_panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    set_labels(trace_panel, "Representation", "layer", "answer trace (z)")
    add_legend(figure, trace_panel)
    return figure


def comparison_figure(audit: Audit) -> Figure:
    """Plot each layer's similarity to the base model's. `audit` must have a base."""
    table = audit.to_frame()
    figure, axes = create_panels(1, len(_SIMILARITY_TITLES), 10, 2.6)
    for panel, (name, title) in zip(axes, _SIMILARITY_TITLES.items(), strict=True):
        panel.plot(table.layer, table[name], color=MODEL)
        if name != "pca_shift":
            panel.set_ylim(min(0, table[name].min()), 1.05)
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        set_labels(panel, title, "layer")
    return figure
