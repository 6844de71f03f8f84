"""A study's tables and figures, from the files of its finished cells."""

from pathlib import Path

import numpy as np
import pandas as pd

from interp_unlearn.files import write_csv, write_json
from interp_unlearn.stats import statistics
from interp_unlearn.studies.config import StudyConfig
from interp_unlearn.studies.execution import GEOMETRY_FILE
from interp_unlearn.visualization import figures

# centroid_norm and cov_trace are functions of auss_l2, so they would count it three times.
METRICS = [
    "auss_l2", "auss_cos2", "auss_jac", "cov_top_eig", "moment_top_eig",
    "anondiff_s2", "anondiff_mean_cos", "anondiff_mean_l2", "reg_s2", "reg_mean_cos", "reg_mean_l2",
]  # fmt: skip
_LABELS = ["model", "concept", "method", "seed"]
_MIN_CELL_COUNT = 3  # for a correlation
_DEPTHS = np.linspace(0.1, 1, 10).round(1)
SUMMARY_NAMES = ("results", "layers", "separation", "layer_choice", "correlations", "by_depth")


def write_summary(config: StudyConfig, results: pd.DataFrame, cells_directory: Path, directory: Path) -> None:
    """Write to `directory` each table and figure that the finished cells of `results` allow."""
    write_csv(directory / "results.csv", results)
    if (finished := results[results.status == "done"]).empty:
        return
    layers = pd.concat([_load_layers(row, cells_directory) for _, row in finished.iterrows()], ignore_index=True)
    write_csv(directory / "layers.csv", layers)
    _write_latex(
        directory / "results.tex", finished[[*_LABELS, "verdict", "accuracy", "trace_z", "auss_l2", *config.probes]]
    )
    _write_separation(config, finished, layers, directory)
    _write_correlations(config, finished, layers, directory)


def _load_layers(row: pd.Series, cells_directory: Path) -> pd.DataFrame:
    geometry, trace = (pd.read_csv(cells_directory / row.folder / name) for name in (GEOMETRY_FILE, "layers.csv"))
    labels = pd.DataFrame(dict(row[[*_LABELS, "folder"]]), index=geometry.index)
    measured = geometry[["layer", "depth", "centroid_norm", *METRICS]]
    return pd.concat([labels, measured, trace[["trace_z", "trace_size"]]], axis=1)


def _write_separation(config: StudyConfig, finished: pd.DataFrame, layers: pd.DataFrame, directory: Path) -> None:
    def average_by_group(table: pd.DataFrame, by: list[str], columns: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
        base_rows = table[table.method == "none"]
        is_unknown = base_rows.concept.isin(config.unknown)
        known, unknown = (base_rows[mask].groupby(by)[columns].mean() for mask in (~is_unknown, is_unknown))
        return known.align(unknown, join="inner")

    known, unknown = average_by_group(finished, ["model"], [*METRICS, "trace_z"])
    if len(known) < 2:
        return
    separation = statistics.separation(known, unknown)
    write_csv(directory / "separation.csv", separation)
    _write_latex(directory / "separation.tex", separation)
    figures.effects_figure(separation).savefig(directory / "separation.png")
    correct_count, total_count = statistics.left_out_classifier(known[METRICS], unknown[METRICS])
    write_json(directory / "separation.json", {"left_out_classifier": {"right": correct_count, "of": total_count}})
    known, unknown = average_by_group(layers, ["model", "depth"], ["centroid_norm"])
    gaps = (known - unknown).rename(columns={"centroid_norm": "gap"}).reset_index()
    write_csv(directory / "layer_choice.csv", statistics.layer_choice(gaps))


def _write_correlations(config: StudyConfig, finished: pd.DataFrame, layers: pd.DataFrame, directory: Path) -> None:
    """Correlate the metrics with recovery, which is a probe's score minus its control's, over the unlearned cells."""
    unlearned = finished[finished.method != "none"].set_index("folder")
    predictors = [*METRICS, "trace_z", "trace_size"]
    recovery = pd.DataFrame({name: unlearned[name] - unlearned[f"{name}_control"] for name in config.probes})
    if recovery.empty or len(recovery) < _MIN_CELL_COUNT:
        return
    overall = statistics.correlations(unlearned[predictors].join(recovery), predictors, config.probes)
    write_csv(directory / "correlations.csv", overall)
    figures.correlation_figure(overall).savefig(directory / "correlations.png")
    tables = []
    layers = layers[layers.layer > 0]
    for depth in _DEPTHS:
        nearest = layers.loc[(layers.depth - depth).abs().groupby(layers.folder).idxmin()].set_index("folder")
        tables.append(statistics.correlations(recovery.join(nearest), predictors, config.probes).assign(depth=depth))
    write_csv(directory / "by_depth.csv", by_depth := pd.concat(tables))
    figures.depth_figure(by_depth).savefig(directory / "by_depth.png")


def _write_latex(path: Path, table: pd.DataFrame) -> None:
    styled = table.style.hide().format(precision=3, escape="latex", na_rep="--").format_index(escape="latex", axis=1)
    path.write_text(styled.to_latex(hrules=True), "utf-8")
