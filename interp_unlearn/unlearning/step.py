"""The input of a loss: batches of forget and retain answers, scored by the current and the reference model."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp_unlearn.data.prompts import TokenizedExample
from interp_unlearn.errors import InputError
from interp_unlearn.unlearning.model import TrainableModel

_CHUNK_EXAMPLES = 32


class ReferenceOutputs:
    """The model's outputs on some examples at one point of training, without a copy of that model.

    Each quantity is computed for all the examples on first use, which must be before the weights next change. Logits
    are rebuilt from the final hidden states and a copy of the unembedding.
    """

    def __init__(self, network: TrainableModel, examples: Sequence[TokenizedExample]) -> None:
        self.network = network
        self.examples = examples
        self.is_frozen = False
        self._cache: dict[Any, Any] = {}

    def get_hidden_states(self, indices: Sequence[int], block: int | None = None) -> Float[Tensor, "token d_model"]:
        """Return the hidden states of the examples at `indices`, after the final norm or else after `block`."""

        def compute_value() -> list[Tensor]:
            chunks = (self.examples[i : i + _CHUNK_EXAMPLES] for i in range(0, len(self.examples), _CHUNK_EXAMPLES))
            return [
                states
                for chunk in chunks
                for states in self.network.compute_hidden_states(chunk, block)
                .cpu()
                .split([len(example.answer) for example in chunk])
            ]

        states = self._get_cached(("hidden", block), compute_value)
        return torch.cat([states[index] for index in indices])

    def get_logits(self, indices: Sequence[int]) -> Float[Tensor, "token d_vocab"]:
        """Return the logits of the examples at `indices`."""
        current_head = self.network.head
        head = self._get_cached(
            "head", lambda: copy.deepcopy(current_head) if current_head.weight.requires_grad else current_head
        )
        with torch.no_grad():
            return self.network.compute_logits(self.get_hidden_states(indices), head)

    def get_log_probs(self, indices: Sequence[int]) -> Float[Tensor, " example"]:
        """Return the total log-probability of each answer at `indices`."""

        def compute_value() -> Tensor:
            totals = []
            for chunk in torch.arange(len(self.examples)).split(_CHUNK_EXAMPLES):
                logits = self.network.compute_logits(self.get_hidden_states(chunk.tolist()))
                totals.append(_sum_log_probs(logits, [self.examples[i] for i in chunk]))
            return torch.cat(totals)

        return self._get_cached("log_prob", compute_value)[list(indices)]

    def _get_cached(self, key: Any, compute_value: Callable[[], Any]) -> Any:
        if key not in self._cache:
            if self.is_frozen:
                raise RuntimeError("A loss must use each reference value from its first step on.")
            with torch.no_grad():
                self._cache[key] = compute_value()
        return self._cache[key]


@dataclass
class AnswerBatch:
    """A batch of answers. A value per token is concatenated over the examples, without prompts or padding.

    Attributes:
        reference: All the examples, and the reference model's outputs on them.
        indices: The examples in this forward pass.
        update_indices: The examples in the whole update, if it takes several passes.
    """

    reference: ReferenceOutputs
    indices: Sequence[int]
    update_indices: Sequence[int] | None = None

    @cached_property
    def logits(self) -> Float[Tensor, "token d_vocab"]:
        """The current model's logits for each answer token."""
        return self.reference.network.compute_logits(self.hidden())

    @cached_property
    def log_prob(self) -> Float[Tensor, " example"]:
        """The sum of each answer's token log-probabilities."""
        return _sum_log_probs(self.logits, self.examples)

    @property
    def examples(self) -> list[TokenizedExample]:
        """The tokenized prompts and answers."""
        return [self.reference.examples[index] for index in self.indices]

    @property
    def length(self) -> Int[Tensor, " example"]:
        """The number of tokens in each answer."""
        return torch.tensor([len(example.answer) for example in self.examples], device=self.logits.device)

    @property
    def nll(self) -> Float[Tensor, ""]:
        """The negative log-likelihood per token."""
        return -self.log_prob.sum() / self.count_tokens()

    @property
    def reference_log_prob(self) -> Float[Tensor, " example"]:
        """`log_prob` under the reference model, which is the model before training."""
        return self.reference.get_log_probs(self.indices)

    @property
    def kl(self) -> Float[Tensor, ""]:
        """KL(reference model, current model) per token."""
        reference_log_probs = self.reference.get_logits(self.indices).log_softmax(-1)
        log_probs = self.logits.log_softmax(-1)
        return (reference_log_probs.exp() * (reference_log_probs - log_probs)).sum() / self.count_tokens()

    def count_tokens(self, count: Callable[[int], int] | None = None) -> float:
        """Return the divisor that turns a sum over this pass's tokens into a mean.

        It is the update's mean token count times this pass's example count, so that the update is the same however it
        is split into passes. `count` gives an example's token count from its index; the default is its answer's length.
        """
        indices = self.update_indices or self.indices
        total = sum(count(index) if count else len(self.reference.examples[index].answer) for index in indices)
        return max(total, 1) * len(self.indices) / len(indices)

    def hidden(self, block: int | None = None) -> Float[Tensor, "token d_model"]:
        """Return the current model's hidden states, after the final norm or else after `block`."""
        return self.reference.network.compute_hidden_states(self.examples, block).float()

    def reference_hidden(self, block: int | None = None) -> Float[Tensor, "token d_model"]:
        """Return `hidden(block)` under the reference model."""
        return self.reference.get_hidden_states(self.indices, block).float()


@dataclass
class Step:
    """What a loss gets for one forward pass. A batch computes only what is read from it.

    Attributes:
        forget: The forget answers.
        reply: The same questions' whole replies: the prefix, the answer and the end-of-text token.
        refusal: The same questions, with a refusal as the answer.
        optional_retain: The retain answers, if there are any.
        retain_was_read: Whether the loss has read `retain`.
    """

    forget: AnswerBatch
    reply: AnswerBatch
    refusal: AnswerBatch
    optional_retain: AnswerBatch | None
    retain_was_read: bool = False

    @property
    def retain(self) -> AnswerBatch:
        """As many retain answers as there are forget answers."""
        if self.optional_retain is None:
            raise InputError("This method needs retain questions. Pass them as `retain`.")
        self.retain_was_read = True
        return self.optional_retain


@runtime_checkable
class Loss(Protocol):
    """Any object that computes a training loss."""

    def loss(self, step: Step) -> Float[Tensor, ""]:
        """Return the scalar to minimize."""


def _sum_log_probs(
    logits: Float[Tensor, "token d_vocab"], examples: Sequence[TokenizedExample]
) -> Float[Tensor, " example"]:
    targets = torch.tensor([token for example in examples for token in example.answer], device=logits.device)
    per_token = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return torch.stack([answer.sum() for answer in per_token.split([len(example.answer) for example in examples])])
