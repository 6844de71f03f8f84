"""Representation misdirection (Li et al., 2024)."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import normalize

from interp_unlearn.unlearning.methods.base import METHODS, Method
from interp_unlearn.unlearning.step import Step
from interp_unlearn.unlearning.trainer import Trainer


@METHODS.register("rmu", "RMU")
@dataclass(frozen=True)
class RMU(Method):
    """Move the forget answers' activations to one random vector, and keep those of the retain answers.

    Only the MLP output matrices of `block` and the two blocks before it are trained.

    Attributes:
        block: The block whose output is read. The default is at a quarter of the depth.
        scale: The L2 norm of the random vector. The default is twice the activations' median, since no value suits two
            models.
        retain_weight: The weight of the retain term.
    """

    block: int | None = None
    scale: float | None = None
    retain_weight: float = 10.0

    default_lr = 3e-3
    needs_retain = True

    def check_model(self, trainer: Trainer) -> None:
        self._list_trained_modules(trainer)

    def _get_block(self, trainer: Trainer) -> int:
        return len(trainer.network.blocks) // 4 if self.block is None else self.block

    def _list_trained_modules(self, trainer: Trainer) -> list[nn.Module]:
        block = self._get_block(trainer)
        return [trainer.network.get_mlp_output(index) for index in (block, *range(max(block - 2, 0), block))]

    def prepare(self, trainer: Trainer) -> "MisdirectionLoss":
        block = self._get_block(trainer)
        trainer.train_only(self._list_trained_modules(trainer))
        states = trainer.forget.get_hidden_states(range(len(trainer.forget.examples)), block).float()
        scale = self.scale or 2 * float(states.norm(dim=-1).median())
        direction = torch.rand(states.shape[-1], generator=torch.Generator().manual_seed(trainer.seed))
        return MisdirectionLoss(block, scale * normalize(direction, dim=0), self.retain_weight)


@dataclass(frozen=True)
class MisdirectionLoss:
    """The mean squared error from `target` on the forget tokens, and from the reference on the retain tokens."""

    block: int
    target: Float[Tensor, " d_model"]
    retain_weight: float

    def loss(self, step: Step) -> Float[Tensor, ""]:
        forget = step.forget.hidden(self.block)
        retain = step.retain.hidden(self.block)
        forget_error = (forget - self.target.to(forget)).square().mean(-1)
        retain_error = (retain - step.retain.reference_hidden(self.block).to(retain)).square().mean(-1)
        forget_loss = forget_error.sum() / step.forget.count_tokens()
        return forget_loss + self.retain_weight * retain_error.sum() / step.retain.count_tokens()
