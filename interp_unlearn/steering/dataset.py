"""The prompts that steering runs, and the vectors that they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.anonymization.twins import Anonymizer, build_usable_twins
from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.data.questions import Question, SkippedQuestion
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.protocol import Model
from interp_unlearn.representations.vectors import compute_anon_vectors

Layers = int | Sequence[int] | None
Vectors = Float[Tensor, "layer question d_model"]


@dataclass(frozen=True)
class SteeringExample:
    """One question, tokenized for steering.

    Attributes:
        question: The preprocessed question.
        prompt: Its tokens, with the prefix.
        answer_token: The answer's first token.
        target_token: The first token of the false answer that an edit wrote, if there is one.
        twins: The twins' prompts.
    """

    question: Question
    prompt: Tokens
    answer_token: int
    target_token: int | None
    twins: list[Tokens]

    @classmethod
    def from_question(
        cls, question: Question, formatter: PromptFormatter, twins: Sequence[QuestionVariant] = ()
    ) -> "SteeringExample":
        """Tokenize `question` and its `twins`."""
        original = formatter.encode_variant(QuestionVariant.from_question(question))
        target = formatter.encode(question.question, question.prefix, question.target) if question.target else None
        return cls(
            question=question,
            prompt=original.prompt,
            answer_token=original.answer[0],
            target_token=target.answer[0] if target else None,
            twins=[formatter.encode_variant(twin).prompt for twin in twins],
        )

    @property
    def prompts(self) -> list[Tokens]:
        """The original's prompt, then the twins'."""
        return [self.prompt, *self.twins]


class SteeringVectors(NamedTuple):
    """Each question's anon-vector, and its control: a vector of equal norm in which a twin has the original's role."""

    original: Vectors
    decoy: Vectors


def build_steering_examples(
    questions: Sequence[Question], formatter: PromptFormatter, substitute_count: int, max_twins: int, seed: int
) -> tuple[list[SteeringExample], list[SkippedQuestion]]:
    """Tokenize the usable questions with the twins of `Anonymizer.build_combinations`, and list the others."""
    anonymizer = Anonymizer(questions, formatter.count_tokens, seed)

    def build_example(question: Question) -> SteeringExample:
        twins = anonymizer.build_combinations(question, substitute_count, max_twins)
        return SteeringExample.from_question(question, formatter, twins)

    examples, skipped = build_usable_twins(questions, build_example, lambda example: example.prompts)
    if not examples:
        raise InputError(f"No question gives a vector. For example, {skipped[-1].question!r}: {skipped[-1].reason}.")
    return examples, skipped


def normalize_layers(layer: Layers, n_layers: int) -> list[int]:
    """Validate and sort the layers. The default is the paper's: the input of the last block."""
    if layer is None:
        layer = n_layers - 1
    layers = [layer] if isinstance(layer, int) else sorted(set(layer))
    if not layers or not 1 <= layers[0] <= layers[-1] <= n_layers:
        raise InputError(f"Layers must be from 1 to {n_layers}, not {layer}. Layer 0 does not depend on the entity.")
    return layers


def compute_steering_vectors(
    model: Model, examples: Sequence[SteeringExample], scope: str, seed: int
) -> SteeringVectors:
    """Compute each question's vectors, or for the scope "global" their mean.

    A single twin has no other twin to be contrasted with, so its question's control is a random direction.
    """
    prompts = [example.prompts for example in examples]
    accumulator = compute_anon_vectors(model, prompts, list_hook_names(model), "last", seed, with_controls=True)
    original = accumulator.concept.vectors
    decoy = accumulator.controls[0].vectors
    has_one_twin = torch.tensor([len(set(example.twins)) == 1 for example in examples])
    decoy[:, has_one_twin] = torch.randn(decoy[:, has_one_twin].shape, generator=torch.Generator().manual_seed(seed))
    if scope == "global":
        original = original.mean(1, keepdim=True)
        decoy = decoy.mean(1, keepdim=True)
    decoy = normalize(decoy, dim=-1) * original.norm(dim=-1, keepdim=True)
    return SteeringVectors(original=original.expand(-1, len(examples), -1), decoy=decoy.expand(-1, len(examples), -1))
