"""The statistics of Peleg et al., on plain data frames. A value that cannot be computed is NaN."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

_MIN_PAIRS = 4


def separation(known: pd.DataFrame, unknown: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Compare known with unknown concepts, paired by row, for each column.

    Args:
        known: A row for each model, and a column for each metric.
        unknown: The same models and metrics, on concepts that no model knows.
        seed: Random seed for the bootstrap.

    Returns:
        A row for each metric: both means, paired Cohen's `d`, the 95% bootstrap interval (`low`, `high`) of the mean
        difference, Wilcoxon's `p` and Benjamini-Hochberg's `q`.
    """
    rows = []
    for metric in known:
        differences = (known[metric] - unknown[metric]).dropna().to_numpy()
        row = {
            "metric": metric,
            "known": known[metric].mean(),
            "unknown": unknown[metric].mean(),
            "n": len(differences),
        }
        if len(differences) > 1 and differences.std() > 0:
            bootstrap = stats.bootstrap((differences,), np.mean, method="percentile", random_state=seed)
            row |= {"d": differences.mean() / differences.std(ddof=1), "p": stats.wilcoxon(differences).pvalue}
            row |= bootstrap.confidence_interval._asdict()
        rows.append(row)
    table = pd.DataFrame(rows, columns=["metric", "known", "unknown", "n", "d", "low", "high", "p"])
    return table.assign(q=_adjust_p_values(table.p))


def left_out_classifier(known: pd.DataFrame, unknown: pd.DataFrame) -> tuple[int, int]:
    """Classify rows as known or unknown by logistic regression, with leave-one-model-out cross-validation.

    Args:
        known: A row for each model, and a column for each metric.
        unknown: The same models and metrics, on concepts that no model knows.

    Returns:
        The number of correct predictions, and the number of rows.
    """
    rows = pd.concat([known, unknown]).dropna(axis="columns")
    labels = np.repeat([1, 0], [len(known), len(unknown)])
    classifier = make_pipeline(StandardScaler(), LogisticRegression())
    predicted = cross_val_predict(classifier, rows.to_numpy(), labels, groups=rows.index, cv=LeaveOneGroupOut())
    return int((predicted == labels).sum()), len(labels)


def correlations(table: pd.DataFrame, metrics: Sequence[str], probes: Sequence[str]) -> pd.DataFrame:
    """Correlate each metric with each probe's recovery.

    Args:
        table: A row for each unlearned model.
        metrics: The names of the metrics' columns.
        probes: The names of the probes' columns.

    Returns:
        A row for each pair: `n`, Spearman's `rho`, `p`, and Benjamini-Hochberg's `q` within each probe.
    """
    rows = [
        {"metric": metric, "probe": probe, **_compute_spearman(table, metric, probe)}
        for probe in probes
        for metric in metrics
    ]
    result = pd.DataFrame(rows, columns=["metric", "probe", "n", "rho", "p"])
    return result.assign(q=result.groupby("probe").p.transform(_adjust_p_values))


def layer_choice(gaps: pd.DataFrame) -> pd.DataFrame:
    """Compare the 0.8 rule with each model's best depth.

    Args:
        gaps: The columns `model`, `depth` and `gap`, the difference in a metric between known and unknown concepts.

    Returns:
        Each model's gap at its own best depth, at depth 0.8, and at the depth that is best for the other models.
    """
    curves = {model: rows.dropna().set_index("depth").gap for model, rows in gaps.groupby("model", sort=False)}
    depths = np.linspace(0, 1, 101)

    def get_gap_at(curve: pd.Series, depth: float) -> float:
        return curve.iloc[np.abs(curve.index - depth).argmin()]

    rows = []
    for model, curve in curves.items():
        row = {"model": model, "best_depth": curve.idxmax(), "best": curve.max(), "rule": get_gap_at(curve, 0.8)}
        if others := [other for name, other in curves.items() if name != model]:
            selected_depth = max(depths, key=lambda depth: sum(get_gap_at(other, depth) for other in others))  # noqa: B023
            row |= {"left_out_depth": selected_depth, "left_out": get_gap_at(curve, selected_depth)}
        rows.append(row)
    return pd.DataFrame(rows)


def _compute_spearman(table: pd.DataFrame, metric: str, probe: str) -> dict[str, float]:
    pairs = table[[metric, probe]].dropna()
    if len(pairs) < _MIN_PAIRS or pairs.nunique().min() < 2:
        return {"n": len(pairs)}
    result = stats.spearmanr(pairs[metric], pairs[probe])
    return {"n": len(pairs), "rho": result.statistic, "p": result.pvalue}


def _adjust_p_values(p: pd.Series) -> pd.Series:
    tested = p.dropna()
    return pd.Series(stats.false_discovery_control(tested.to_numpy(float)), tested.index).reindex(p.index)
