"""The method of "Who's Harry Potter?" (Eldan and Russinovich, 2023)."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from interp_unlearn.anonymization.twins import Anonymizer
from interp_unlearn.data.answers import align_tokens
from interp_unlearn.settings import check_positive
from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.methods.finetune import Finetune
from interp_unlearn.unlearning.step import ReferenceOutputs, Step
from interp_unlearn.unlearning.trainer import Trainer


@METHODS.register("whp", "WHP")
@dataclass(frozen=True)
class WHP(Method):
    """Fine-tune toward the model's predictions for a twin, less what further fine-tuning on the answers would add.

    Attributes:
        alpha: The weight of that correction. The default is the paper's.
        reinforce_epochs: The epochs of fine-tuning for the reinforced model.
    """

    alpha: float = 5.0
    reinforce_epochs: int = 2

    default_lr = 1e-4
    needs_entities = True

    def check_settings(self) -> None:
        super().check_settings()
        check_positive("reinforce_epochs", self.reinforce_epochs, integer=True)

    def prepare(self, trainer: Trainer) -> "GenericTargetLoss":
        formatter = trainer.formatter
        anonymizer = Anonymizer(trainer.questions, formatter.count_tokens, trainer.seed)
        twins = (anonymizer.build_variants(question, 1)[1] for question in trainer.questions)
        anonymized = ReferenceOutputs(trainer.network, [formatter.encode_variant(twin) for twin in twins])
        anonymized.get_logits([0])  # computes every reference output, before the weights change
        with trainer.restore_weights_after():
            for _ in trainer.start_updates(Finetune(), replace(trainer.settings, epochs=self.reinforce_epochs)):
                pass
            reinforced = ReferenceOutputs(trainer.network, trainer.forget.examples)
            reinforced.get_logits([0])
        return GenericTargetLoss(anonymized, reinforced, self.alpha)


@dataclass(frozen=True)
class GenericTargetLoss:
    """Cross-entropy against the softmax of twin - alpha * relu(reinforced - twin), in logits."""

    anonymized: ReferenceOutputs
    reinforced: ReferenceOutputs
    alpha: float

    def loss(self, step: Step) -> Float[Tensor, ""]:
        original_rows, twin_rows = self._align_batch(step)
        twin_logits = self.anonymized.get_logits(step.forget.indices)[twin_rows]
        generic = twin_logits - self.alpha * torch.relu(
            self.reinforced.get_logits(step.forget.indices)[original_rows] - twin_logits
        )
        total = cross_entropy(step.forget.logits[original_rows], generic.softmax(-1), reduction="sum")
        return total / step.forget.count_tokens(lambda index: len(self._align_example(index)))

    def _align_example(self, index: int) -> dict[int, int]:
        return align_tokens(self.reinforced.examples[index].answer, self.anonymized.examples[index].answer)

    def _align_batch(self, step: Step) -> tuple[list[int], list[int]]:
        """Pair the tokens that an answer shares with its twin's. Repeat mentions of a name have no partner."""
        original_rows: list[int] = []
        twin_rows: list[int] = []
        original_offset = twin_offset = 0
        for index, example in zip(step.forget.indices, step.forget.examples, strict=True):
            twin_answer = self.anonymized.examples[index].answer
            pairs = self._align_example(index)
            original_rows += [original_offset + position for position in pairs]
            twin_rows += [twin_offset + position for position in pairs.values()]
            original_offset += len(example.answer)
            twin_offset += len(twin_answer)
        return original_rows, twin_rows
