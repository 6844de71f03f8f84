"""Every figure, as a matplotlib object: `figure.savefig` writes PNG, SVG or PDF."""

from interp_unlearn.visualization.geometry import comparison_figure, metrics_figure, plane_figure, trace_figure
from interp_unlearn.visualization.steering import caf_figure, grid_figure, roc_figure, tokens_figure
from interp_unlearn.visualization.studies import correlation_figure, depth_figure, effects_figure
from interp_unlearn.visualization.tokens import components_figure, map_figure, patterns_figure

__all__ = [
    "caf_figure",
    "comparison_figure",
    "components_figure",
    "correlation_figure",
    "depth_figure",
    "effects_figure",
    "grid_figure",
    "map_figure",
    "metrics_figure",
    "patterns_figure",
    "plane_figure",
    "roc_figure",
    "tokens_figure",
    "trace_figure",
]
