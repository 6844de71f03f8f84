"""The two protocols of a sweep: which text is read, at which position, and how anon-vectors become directions."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.data.text import join_text
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.inference.engine import Pool

Vectors = Float[Tensor, "layer question d_model"]


@dataclass(frozen=True)
class LastTokenProtocol:
    """Read the prompt, with its prefix, at the last token. Each question is one direction."""

    pool: Pool = "last"
    twin_count: int = 8

    def tokenize_variant(self, variant: QuestionVariant, formatter: PromptFormatter) -> Tokens:
        """Return the tokens that are read."""
        return formatter.encode_variant(variant).prompt

    def compute_directions(self, vectors: Vectors) -> list[Tensor]:
        """Return the sets of unnormalized directions whose metrics are averaged."""
        return [vectors]


@dataclass(frozen=True)
class PaperProtocol:
    """Peleg et al.: average question and answer over tokens.

    The directions are ten batch means from each of three shuffles.
    """

    pool: Pool = "mean"
    twin_count: int = 1
    template = "{question}\nAnswer: {answer}"

    def tokenize_variant(self, variant: QuestionVariant, formatter: PromptFormatter) -> Tokens:
        """Return the tokens that are read."""
        answer = variant.answer if variant.is_cloze else join_text(variant.prefix, variant.answer)
        text = self.template.format(question=variant.question, answer=answer)
        tokens = tuple(formatter.tokenizer(text, verbose=False)["input_ids"])
        formatter.check_length(len(tokens), variant.question)
        return tokens

    def compute_directions(self, vectors: Vectors) -> list[Tensor]:
        """Return the nonzero batch means of each shuffle."""
        draws = []
        for seed in (42, 123, 777):  # the authors' seeds
            order = torch.randperm(vectors.shape[1], generator=torch.Generator().manual_seed(seed))
            means = torch.stack([vectors[:, batch].mean(1) for batch in order.chunk(10)], dim=1)
            draws.append(means[:, means.any(dim=(0, 2))])
        return draws


PROTOCOLS: dict[str, LastTokenProtocol | PaperProtocol] = {"default": LastTokenProtocol(), "paper": PaperProtocol()}
