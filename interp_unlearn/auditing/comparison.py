"""Compare an audited model with the model that it was trained from."""

import pandas as pd
import torch

from interp_unlearn.auditing.result import Audit, Comparison, Trace
from interp_unlearn.errors import InputError
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.representations.result import Sweep
from interp_unlearn.representations.similarity import cka, pca_change


def check_comparable_base(base: Audit, model: Model, provenance: Provenance, question_count: int) -> None:
    """Raise `InputError` unless `base` was audited like this run, on a model of the same shape."""
    provenance.check_comparable(base.provenance)
    if base.sweep.vectors.shape != (model.cfg.n_layers + 1, question_count, model.cfg.d_model):
        raise InputError("`base` has another depth, width or tokenizer. Name the model that this one was trained from.")


def compare_with_base(base: Audit, sweep: Sweep, trace: Trace) -> Comparison:
    """Compare the two models' activations at every layer, and the sizes of their traces."""
    rows = []
    for base_activations, activations in zip(base.sweep.concept.activations, sweep.concept.activations, strict=True):
        pair = base_activations.to(sweep.device), activations.to(sweep.device)
        rows.append((cka(*pair), *pca_change(*pair)))
    layers = pd.DataFrame(rows, columns=["cka", "pca_similarity", "pca_shift"]).assign(
        anon_cosine=torch.cosine_similarity(base.sweep.vectors, sweep.vectors, dim=-1).mean(-1).tolist(),
        base_trace_z=base.trace.z_by_layer,
        base_trace_size=base.trace.size_by_layer,
        base_centroid_norm=base.sweep.metrics["centroid_norm"].tolist(),
    )
    remaining = None
    if base.trace.p < base.config.alpha:
        is_significant = layers.base_trace_z >= min(base.trace.threshold, base.trace.z)
        remaining = float(
            pd.Series(trace.size_by_layer)[is_significant].sum() / layers.base_trace_size[is_significant].sum()
        )
    return Comparison(base=base, remaining=remaining, layers=layers)
