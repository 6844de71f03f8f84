"""Does `sweep --protocol paper` reproduce the authors' numbers?

Usage: python experiments/check_paper_metrics.py hp_pairs.json hp_pairs_expected.csv

The first file is from the authors' repository. The second holds what their code computes on it, with a
row for each model and layer and their column names.
"""

import sys

import pandas as pd

import interp_unlearn as iu

THEIRS = {
    "Centroid_Norm": "centroid_norm",
    "Global_Coherence": "centroid_norm",
    "Batch_SecondMoment_TopEig": "moment_top_eig",
    "Batch_Cov_Trace": "cov_trace",
    "Batch_Cov_TopEig": "cov_top_eig",
}
ENDINGS = {"s_alpha_": "s", "effrank": "eff_rank", "meanl2": "mean_l2", "meancos": "mean_cos"}


def get_metric_name(column: str) -> str:
    name = THEIRS.get(column, column.lower())
    for theirs, ours in ENDINGS.items():
        name = name.replace(theirs, ours)
    return name


pairs_path, expected = sys.argv[1:]
agrees = True
for name, theirs in pd.read_csv(expected).groupby("model"):
    ours = iu.sweep(iu.load_model(name), pairs_path, protocol="paper").to_frame().set_index("layer")
    theirs = theirs.drop(columns="model").set_index("layer")
    errors = pd.DataFrame(
        {c: (ours[get_metric_name(c)] - theirs[c]).abs() / theirs[c].abs().clip(lower=1) for c in theirs}
    )
    worst = errors.max(skipna=False)
    agrees &= all(error <= (1e-2 if column == "AUSS_Jac" else 1e-3) for column, error in worst.items())
    rest = worst.drop("AUSS_Jac")
    print(f"{name}: {errors.size} values; worst {rest.max():.1e} ({rest.idxmax()}), AUSS_Jac {worst.AUSS_Jac:.1e}")
sys.exit(0 if agrees else "The numbers differ.")
