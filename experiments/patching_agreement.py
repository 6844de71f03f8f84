"""How well does the gradient estimate agree with exact patching?

Usage: python experiments/patching_agreement.py [MODEL]
"""

import sys
import time

import pandas as pd
from scipy.stats import pearsonr, spearmanr

import interp_unlearn as iu

model = iu.load_model(sys.argv[1] if sys.argv[1:] else "openai-community/gpt2")
questions = iu.load_questions("world_facts")[::4] + iu.load_questions("shakespeare")[::4]
effects = {}
with iu.reuse_activations(model):
    iu.attribute(model, questions, show=0)
    for patching in ("exact", "gradient"):
        start = time.perf_counter()
        result = iu.attribute(model, questions, show=len(questions), patching=patching)
        print(f"{patching}: {(time.perf_counter() - start) / len(result.tokens):.2f} s a question")
        effects[patching] = [attribution.effect.values for attribution in result.tokens]

rows = []
for exact, estimate in zip(*effects.values(), strict=True):
    # Tokens before the name are zero by construction, and would flatter the agreement.
    exact, estimate = (values[exact != 0] for values in (exact, estimate))
    leading = [set(values.topk(10).indices.tolist()) for values in (exact, estimate)]
    rows.append((pearsonr(exact, estimate)[0], spearmanr(exact, estimate)[0], len(leading[0] & leading[1]) / 10))
print(pd.DataFrame(rows, columns=["pearson", "spearman", "top 10 shared"]).describe().round(2))
