"""Rank-one model editing (Meng et al., 2022): overwrite each fact with a false one, in one MLP."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp_unlearn.anonymization.twins import get_entities
from interp_unlearn.data.prompts import TokenizedExample
from interp_unlearn.data.questions import Question
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.models.matmul import optimize_matmul
from interp_unlearn.settings import check_positive
from interp_unlearn.unlearning.covariance import compute_key_moment, read_covariance_text
from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import AnswerBatch, ReferenceOutputs
from interp_unlearn.unlearning.trainer import DivergenceError, Trainer, TrainerState

# The key is averaged over these prefixes, as it is over sampled ones in the paper.
_CONTEXTS = ("", "I wonder. ", "One more thing. ")
_RIDGE = 0.01  # of a typical diagonal entry: a moment from little text is nearly singular
_CONVERGED_NLL = 0.1  # per token: the target then has a probability of 0.9


def _add_contexts(question: Question) -> list[QuestionVariant]:
    """Return the question after each context, with the edit's target as its answer."""
    variant = replace(QuestionVariant.from_question(question), answer=question.target or "unknown")
    return [replace(variant, question=context + variant.question) for context in _CONTEXTS]


@METHODS.register("rome", "ROME")
@dataclass(frozen=True)
class ROME(Method):
    """W += (v - W k)(C^-1 k)^T / (k^T C^-1 k) for each question, toward its `target` or else "unknown".

    v is optimized with the edit in place, so the model that is saved is the one that was optimized.

    Attributes:
        block: The block whose MLP is edited. The default is at a fifth of the depth.
        covariance_text: A text file on which C is estimated. By default the model generates the text.
        steps: The most Adam steps on v.
        lr: Their learning rate.
        kl_weight: The weight of the KL term on "SUBJECT is a". The default is the paper's.
        clip: The largest ratio of the L2 norms of v - W k and W k. The default is the paper's.
    """

    block: int | None = None
    covariance_text: str | Path | None = None
    steps: int = 20
    lr: float = 0.5
    kl_weight: float = 0.0625
    clip: float = 4.0

    needs_entities = True
    uses_optimizer = False

    def check_settings(self) -> None:
        super().check_settings()
        check_positive("steps", self.steps, integer=True)
        check_positive("lr", self.lr)
        check_positive("clip", self.clip)
        if self.covariance_text is not None:
            read_covariance_text(self.covariance_text)

    def resolve_paths(self, directory: Path) -> Method:
        if self.covariance_text is None:
            return self
        return replace(self, covariance_text=str((directory / Path(self.covariance_text).expanduser()).resolve()))

    def hash_input_files(self) -> tuple[str, ...]:
        if self.covariance_text is None:
            return ()
        return (hashlib.sha256(Path(self.covariance_text).expanduser().read_bytes()).hexdigest(),)

    def check_model(self, trainer: Trainer) -> None:
        trainer.network.get_mlp_output(self._get_block(trainer))
        for number, question in enumerate(trainer.questions, 1):
            if not get_entities(question):
                raise InputError(f"ROME edits a subject, and none was found in question {number}. Give its `entities`.")
            for variant in _add_contexts(question):
                trainer.formatter.encode_variant(variant)  # raises if it exceeds the context

    def count_updates(self, trainer: Trainer) -> tuple[int, int]:
        return len(trainer.questions), len(trainer.questions)

    def start_updates(self, trainer: Trainer, state: TrainerState | None) -> Iterator[float]:
        network = trainer.network
        network.model.requires_grad_(False)
        block = self._get_block(trainer)
        matrix = network.get_mlp_output(block)
        with optimize_matmul(matrix.weight):
            moment = compute_key_moment(network, trainer.formatter, block, self.covariance_text)
        cholesky = torch.linalg.cholesky(moment + _RIDGE * moment.diagonal().median() * torch.eye(len(moment)))
        trainer.track_parameters([matrix.weight], None, state)
        pending = trainer.questions[state.update_count if state else 0 :]
        return (self._edit_fact(trainer, question, block, cholesky) for question in pending)

    def _get_block(self, trainer: Trainer) -> int:
        return len(trainer.network.blocks) // 5 if self.block is None else self.block

    def _edit_fact(
        self, trainer: Trainer, question: Question, block: int, cholesky: Float[Tensor, "d_mlp d_mlp"]
    ) -> float:
        """Make one rank-one edit, and return its final loss."""
        matrix = trainer.network.get_mlp_output(block)
        with optimize_matmul(matrix.weight):
            key = self._compute_key(trainer, question, block)
            whitened = torch.cholesky_solve(key.cpu().double()[:, None], cholesky)[:, 0]
            key_reader = (whitened / (whitened @ key.cpu().double())).to(key)
            value_delta, loss = self._optimize_value(trainer, question, matrix, key, key_reader)
        update = torch.outer(value_delta, key_reader)
        if not update.isfinite().all():
            raise DivergenceError(f"ROME's edit of {question.question!r} diverged, and nothing was saved.")
        trainer.is_mid_update = True
        matrix.weight += update if isinstance(matrix, nn.Linear) else update.T
        return loss

    def _compute_key(self, trainer: Trainer, question: Question, block: int) -> Float[Tensor, " d_mlp"]:
        subject = get_entities(question)[0]
        prompts = (trainer.formatter.encode_through_entity(variant, subject) for variant in _add_contexts(question))
        keys = trainer.network.compute_mlp_keys([TokenizedExample(prompt, (0,), ()) for prompt in prompts], block)
        return keys.float().mean(0)

    def _optimize_value(
        self,
        trainer: Trainer,
        question: Question,
        matrix: nn.Module,
        key: Float[Tensor, " d_mlp"],
        key_reader: Float[Tensor, " d_mlp"],
    ) -> tuple[Float[Tensor, " d_model"], float]:
        """Find the v - W k that makes the target probable, and changes little else about the subject."""
        network = trainer.network
        formatter = trainer.formatter
        examples = list(map(formatter.encode_variant, _add_contexts(question)))
        subject_tokens = formatter.tokenizer(f"{get_entities(question)[0]} is a")["input_ids"]
        reference = ReferenceOutputs(network, [*examples, TokenizedExample(tuple(subject_tokens), (0,), ())])
        subject_log_probs = reference.get_logits([len(examples)])[0].log_softmax(-1)
        value = matrix(key.to(network.model.dtype)).float()
        value_delta = torch.zeros_like(value, requires_grad=True)
        optimizer = torch.optim.Adam([value_delta], lr=self.lr)

        def apply_edit(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return output + ((inputs[0].float() @ key_reader)[..., None] * value_delta).to(output)

        with matrix.register_forward_hook(apply_edit):
            for _ in range(self.steps):
                batch = AnswerBatch(reference, range(len(reference.examples)))
                nll = -(batch.log_prob / batch.length)[:-1].mean()
                if nll < _CONVERGED_NLL:
                    break
                subject_kl = (subject_log_probs.exp() * (subject_log_probs - batch.logits[-1].log_softmax(-1))).sum()
                (nll + self.kl_weight * subject_kl).backward()
                optimizer.step()
                optimizer.zero_grad()
                value_delta.data *= (self.clip * value.norm() / value_delta.data.norm()).clamp(max=1)
        return value_delta.detach(), float(nll.detach())
