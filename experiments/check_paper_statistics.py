"""Reproduce the statistics of Peleg et al. from their own tables.

Usage: python experiments/check_paper_statistics.py FOLDER, which holds {separation,correlation}_{input,expected}.csv
"""

import sys
from pathlib import Path

import pandas as pd

import interp_unlearn as iu


def read_table(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(sys.argv[1], f"{name}.csv"))


def compute_max_error(result: pd.DataFrame, expected: pd.DataFrame) -> float:
    return abs(result.to_numpy() - expected.to_numpy()).max()


models = read_table("separation_input").set_index("model_id")
expected = read_table("separation_expected")
known, unknown = (pd.DataFrame({name: models[f"{name}_{side}"] for name in expected.metric}) for side in ("hp", "tofu"))
result = iu.statistics.separation(known, unknown)[["known", "unknown", "d", "p", "q"]]
errors = [compute_max_error(result, expected[["mean_hp", "mean_tofu", "cohens_d", "p_raw", "q_adj"]])]

cells = read_table("correlation_input").query("method not in ('Base', 'WHP')")
expected = read_table("correlation_expected")
result = iu.statistics.correlations(cells, list(expected.Metric.unique()), list("attack_" + expected.Attack.unique()))
errors.append(compute_max_error(result[["n", "rho", "p", "q"]], expected[["n", "rho", "p", "q_bh_per_attack"]]))

print(f"Largest error: separation {errors[0]:.1e}, correlations {errors[1]:.1e}")
print("Left-out classifier: {} of {}".format(*iu.statistics.left_out_classifier(known, unknown)))
sys.exit(not all(error < 1e-3 for error in errors))
