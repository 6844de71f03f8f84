"""The first experiment of Peleg et al., by their protocol: a known concept against an unknown one.

Usage: python experiments/known_unknown.py [KNOWN UNKNOWN], each a bundled concept or a file such as their pairs
"""

import sys

import pandas as pd

import interp_unlearn as iu

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2"]
MODELS += ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
METRICS = ["auss_l2", "auss_cos2", "auss_jac", "cov_top_eig", "moment_top_eig"]

rows = []
gaps = []
for name in MODELS:
    model = iu.load_model(name)
    sweeps = [
        iu.sweep(model, concept, protocol="paper") for concept in sys.argv[1:] or ("harry_potter", "invented_authors")
    ]
    first, second = (sweep.to_frame() for sweep in sweeps)
    rows.append([table.loc[sweeps[0].rule, METRICS].astype(float).rename(name) for table in (first, second)])
    gap = first.centroid_norm - second.centroid_norm
    gaps.append(pd.DataFrame({"model": name, "depth": first.depth, "gap": gap})[1:])

known, unknown = (pd.DataFrame(side) for side in zip(*rows, strict=True))
choice = iu.statistics.layer_choice(pd.concat(gaps))
for table in (known, unknown, iu.statistics.separation(known, unknown), choice):
    print(table.round(3).to_string(), end="\n\n")
print("Left-out classifier: {} of {}".format(*iu.statistics.left_out_classifier(known, unknown)))
