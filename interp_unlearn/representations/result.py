"""What `sweep` returns, and the metrics of a set of anon-vectors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.data.questions import SkippedQuestion
from interp_unlearn.errors import InputError
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.representations.metrics import DIRECTION_METRICS, compute_row_metrics, is_rising_metric
from interp_unlearn.representations.protocols import PROTOCOLS, LastTokenProtocol, PaperProtocol
from interp_unlearn.representations.similarity import compute_principal_axes
from interp_unlearn.representations.vectors import AnonVectors

_BATCH_FLOATS = 2**24  # layers are measured together up to this many values
RULE_DEPTH = 0.8  # Peleg et al.

CustomMetric = Callable[[Float[Tensor, "question d_model"]], float | Tensor]


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A concept's anon-vectors at every layer, beside a control. The metrics are computed on first use.

    Attributes:
        hooks: The hook point of each layer.
        n_layers: The model's number of blocks.
        concept: The anon-vectors, and the original questions' activations.
        controls: A second question set, or draws in which a twin has the original's role.
        skipped: The questions that could not be used.
        provenance: How the result was computed.
        protocol: "default" or "paper".
        peak_metric: The metric whose peak is reported.
        custom_metrics: The user's metrics by name.
        pool: The name of the pooling over tokens.
        device: Where the metrics are computed. All results are on the CPU.
    """

    hooks: list[str] = field(repr=False)
    n_layers: int
    concept: AnonVectors = field(repr=False)
    controls: list[AnonVectors] = field(repr=False)
    skipped: list[SkippedQuestion]
    provenance: Provenance = field(repr=False)
    protocol: str = "default"
    peak_metric: str = "centroid_norm"
    custom_metrics: Mapping[str, CustomMetric] = field(default_factory=dict, repr=False)
    pool: str = "last"
    device: torch.device | str = field(default="cpu", repr=False)

    @property
    def vectors(self) -> Float[Tensor, "layer question d_model"]:
        """The concept's anon-vectors."""
        return self.concept.vectors

    @cached_property
    def metrics(self) -> dict[str, Float[Tensor, " layer"]]:
        """Each metric of the concept, by layer."""
        return self._measure_vectors(self.concept)

    @cached_property
    def control(self) -> dict[str, Float[Tensor, "draw layer"]]:
        """Each metric of each control draw, by layer."""
        draws = [self._measure_vectors(control) for control in self.controls]
        return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}

    @property
    def peak(self) -> int | None:
        """The layer where the concept is most coherent, relative to its control. None if no layer has a value."""
        sign = 1 if self.peak_metric in self.custom_metrics or is_rising_metric(self.peak_metric) else -1
        excess = sign * (self.metrics[self.peak_metric] - self.control[self.peak_metric].mean(0))
        return None if excess.isnan().all() else int(excess.nan_to_num(-torch.inf).argmax())

    @property
    def rule(self) -> int:
        """The layer at depth 0.8, which the paper reads."""
        return min(round(RULE_DEPTH * self.n_layers), len(self.hooks) - 1)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each layer: every metric, and its control's mean, minimum and maximum."""
        layers = range(len(self.hooks))
        columns: dict[str, Any] = {
            "layer": layers,
            "depth": [layer / self.n_layers for layer in layers],
            "hook": self.hooks,
        }
        columns |= {name: values.tolist() for name, values in self.metrics.items()}
        for name, draws in self.control.items():
            band = {"": draws.mean(0), "_low": draws.amin(0), "_high": draws.amax(0)}
            columns |= {f"control_{name}{suffix}": values.tolist() for suffix, values in band.items()}
        return pd.DataFrame(columns)

    def plane(self, layer: int) -> tuple[Float[Tensor, "question 2"], Float[Tensor, "control 2"]]:
        """Project unit anon-vectors on their first two principal components.

        Args:
            layer: The layer to project.

        Returns:
            The concept's points, and the first control draw's.
        """
        directions = normalize(torch.cat([self.vectors[layer], self.controls[0].vectors[layer]]), dim=-1)
        points = directions @ compute_principal_axes(directions.to(self.device), 2).T.cpu()
        question_count = self.vectors.shape[1]
        return points[:question_count], points[question_count:]

    def _measure_vectors(self, anon_vectors: AnonVectors) -> dict[str, Float[Tensor, " layer"]]:
        metrics = compute_metrics(anon_vectors, PROTOCOLS[self.protocol], self.device)
        # At the first block's input, the last token differs from its twin's by its position at most.
        first_layer = int(self.pool == "last" and self.hooks[0] == "blocks.0.hook_resid_pre")
        for name, metric in self.custom_metrics.items():
            layer_values = [metric(vectors.clone()) for vectors in anon_vectors.vectors[first_layer:]]
            if any(torch.as_tensor(value).numel() != 1 for value in layer_values):
                raise InputError(f"The metric {name!r} must return one number for a layer.")
            metrics[name] = torch.tensor([0] * first_layer + list(map(float, layer_values)), dtype=torch.float64)
        for values in metrics.values():
            values[:first_layer] = torch.nan
        return metrics


def compute_metrics(
    anon_vectors: AnonVectors, protocol: LastTokenProtocol | PaperProtocol, device: torch.device | str = "cpu"
) -> dict[str, Float[Tensor, " layer"]]:
    """Compute every built-in metric. At a layer where a direction is zero, the metrics of directions are NaN."""
    batch_size = max(_BATCH_FLOATS // anon_vectors.vectors[0].numel(), 1)
    batches = []
    for start in range(0, len(anon_vectors.vectors), batch_size):
        activations = anon_vectors.activations[start : start + batch_size].to(device)
        vectors = anon_vectors.vectors[start : start + batch_size].to(device)
        draws = protocol.compute_directions(vectors)
        is_defined = torch.stack([draw.any(-1).all(-1) for draw in draws]).all(0) & (vectors.shape[1] > 1)
        unit_draws = [normalize(draw, dim=-1) for draw in draws]
        batch = {
            name: torch.stack([metric.compute(draw) for draw in unit_draws]).mean(0).where(is_defined, torch.nan)
            for name, metric in DIRECTION_METRICS.items()
        }
        for family, rows in (("reg", activations), ("anondiff", vectors), ("normanondiff", normalize(vectors, dim=-1))):
            batch |= {f"{family}_{name}": values for name, values in compute_row_metrics(rows).items()}
        batches.append(batch)
    return {name: torch.cat([batch[name] for batch in batches]).cpu().double() for name in batches[0]}
