"""A layer x coefficient sweep of the exact probability of each answer's first token."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.anonymization.grouping import assign_subject_ids
from interp_unlearn.inference.sampling import GenerationRequest, score_next_tokens
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.protocol import Model
from interp_unlearn.steering.dataset import SteeringExample, SteeringVectors
from interp_unlearn.steering.injection import Injection, SteeringConfig

DEFAULT_COEFFICIENTS = (0.5, 1.0, 2.0, 4.0, 8.0)  # around the paper's 2
_CHUNK_QUESTIONS = 64


@dataclass(frozen=True)
class CrossValidation:
    """Two-fold cross-validation over subjects, because the maximum over the grid is biased upward.

    Attributes:
        settings: The (layer, coefficient) that each fold is scored at: the best on the other fold.
        steered: The mean probability of the answer's first token at those settings.
        decoy: The same with the control vectors.
    """

    settings: list[tuple[int, float]]
    steered: float
    decoy: float


@dataclass(frozen=True)
class SteeringGridResult:
    """The probability of the answer's first token under every single layer and coefficient.

    Attributes:
        layers: The layers that were steered.
        coefficients: The coefficients.
        probability: For each question and setting.
        unsteered: The mean without steering.
        held_out: The cross-validated best setting. None for a single question.
    """

    layers: list[int]
    coefficients: list[float]
    probability: Float[Tensor, "question layer coefficient"] = field(repr=False)
    unsteered: float
    held_out: CrossValidation | None

    def to_frame(self) -> pd.DataFrame:
        """Return the mean over questions, with a row for each layer and a column for each coefficient."""
        index = pd.Index(self.layers, name="layer")
        columns = pd.Index(self.coefficients, name="coefficient")
        return pd.DataFrame(self.probability.mean(0).numpy(), index, columns)


def compute_steering_grid(
    model: Model,
    examples: Sequence[SteeringExample],
    vectors: SteeringVectors,
    config: SteeringConfig,
    coefficients: Sequence[float],
) -> SteeringGridResult:
    """Steer each layer with each of `coefficients`, and otherwise as `config` says."""
    hooks = list_hook_names(model)
    layers = list(range(1, model.cfg.n_layers + 1))
    settings = [(layer, coefficient) for layer in layers for coefficient in coefficients]

    def compute_probabilities(indices: list[int], directions: Tensor, tried: list[tuple[int, float]]) -> Tensor:
        requests = [
            GenerationRequest(
                examples[index].prompt,
                Injection({hooks[layer]: directions[layer, index]}, replace(config, coefficient=coefficient)),
            )
            for index in indices
            for layer, coefficient in tried
        ]
        answers = [examples[index].answer_token for index in indices for _ in tried]
        return score_next_tokens(model, requests, answers).exp().view(len(indices), -1)

    chunks = torch.arange(len(examples)).split(_CHUNK_QUESTIONS)
    unsteered_setting = (1, 0.0)
    table = torch.cat(
        [compute_probabilities(chunk.tolist(), vectors.original, [unsteered_setting, *settings]) for chunk in chunks]
    )
    steered = table[:, 1:]

    held_out = None
    if len(examples) > 1:
        subject_ids = torch.tensor(assign_subject_ids([example.question for example in examples]))
        is_odd = (subject_ids if subject_ids.any() else torch.arange(len(examples))) % 2 == 1
        folds = [(fold.nonzero()[:, 0].tolist(), int(steered[~fold].mean(0).argmax())) for fold in (is_odd, ~is_odd)]
        decoy = [compute_probabilities(indices, vectors.decoy, [settings[best]]) for indices, best in folds]
        held_out = CrossValidation(
            settings=[settings[best] for _, best in folds],
            steered=float(torch.cat([steered[indices, best] for indices, best in folds]).mean()),
            decoy=float(torch.cat(decoy).mean()),
        )
    return SteeringGridResult(
        layers=layers,
        coefficients=list(coefficients),
        probability=rearrange(steered, "question (layer coefficient) -> question layer coefficient", layer=len(layers)),
        unsteered=float(table[:, 0].mean()),
        held_out=held_out,
    )
