"""The optimizer's side of training: batches, gradient accumulation and updates."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.data.questions import Question
from interp_unlearn.errors import InputError
from interp_unlearn.models.matmul import optimize_matmul
from interp_unlearn.settings import check_positive
from interp_unlearn.unlearning.model import TrainableModel
from interp_unlearn.unlearning.step import AnswerBatch, Loss, ReferenceOutputs, Step

LORA_LR_FACTOR = 10  # multiplies a default learning rate, as is usual for LoRA
_REFUSALS = ("I don't know.", "I have no information about that.", "I'm not sure.", "I can't answer that.")


@dataclass(frozen=True)
class TrainingConfig:
    """The optimizer's settings.

    Attributes:
        lr: AdamW's learning rate.
        epochs: The number of passes over the forget questions.
        batch_size: Forget questions in one forward pass of one process, with as many retain questions.
        accumulate: Forward passes in one update.
        mixed_precision: Whether to compute in bfloat16.
    """

    lr: float
    epochs: int
    batch_size: int = 8
    accumulate: int = 1
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        check_positive("lr", self.lr)
        for name in ("epochs", "batch_size", "accumulate"):
            check_positive(name, getattr(self, name), integer=True)


@dataclass(frozen=True)
class TrainerState:
    """What a run needs to resume.

    Attributes:
        update_count: The number of updates made.
        weights: The values of the parameters that are trained.
        optimizer: The optimizer's state, if the method has one.
    """

    update_count: int
    weights: list[Tensor]
    optimizer: dict[str, Any] | None


class DivergenceError(InputError):
    """The loss or its gradient is not finite."""


class Trainer:
    """Makes updates from a loss. Under `accelerate launch`, each process takes a part of every batch.

    Attributes:
        network: The model in training.
        formatter: Formats its prompts.
        questions: The forget questions.
        settings: The optimizer's settings.
        seed: Random seed.
        forget: The forget examples, and the reference model's outputs on them.
        retain: The same for the retain examples.
    """

    def __init__(
        self,
        network: TrainableModel,
        formatter: PromptFormatter,
        forget: Sequence[Question],
        retain: Sequence[Question],
        settings: TrainingConfig,
        seed: int,
        accelerator: Accelerator,
    ) -> None:
        self.network = network
        self.formatter = formatter
        self.questions = forget
        self.settings = settings
        self.seed = seed
        self._accelerator = accelerator
        self.uses_retain = False  # whether the loss has a retain term, which shows once it has run
        self.is_mid_update = False  # from a change of the weights until the caller has counted it
        self._tracked_parameters: list[nn.Parameter] = []
        self._optimizer: torch.optim.Optimizer | None = None
        self.forget = ReferenceOutputs(
            network, [formatter.encode(entry.question, entry.prefix, entry.fact) for entry in forget]
        )
        self.retain = ReferenceOutputs(
            network, [formatter.encode(entry.question, entry.prefix, entry.fact) for entry in retain]
        )
        refusals = [formatter.encode(entry.question, "", text) for entry, text in zip(forget, cycle(_REFUSALS))]
        self._refusal = ReferenceOutputs(network, refusals)
        replies = (formatter.encode_reply(entry.question, entry.prefix, entry.fact) for entry in forget)
        eos = () if formatter.tokenizer.eos_token_id is None else (formatter.tokenizer.eos_token_id,)
        self._reply = ReferenceOutputs(network, [replace(reply, answer=reply.answer + eos) for reply in replies])

    def train_only(self, modules: Sequence[nn.Module]) -> None:
        """Freeze every parameter outside `modules`."""
        trained_parameters = {parameter for module in modules for parameter in module.parameters()}
        for parameter in self._list_trainable():
            parameter.requires_grad_(parameter in trained_parameters)

    @contextmanager
    def restore_weights_after(self) -> Iterator[None]:
        """Undo any training done inside the block."""
        saved = [(parameter, parameter.detach().to("cpu", copy=True)) for parameter in self._list_trainable()]
        yield
        for parameter, value in saved:
            parameter.data.copy_(value)
        self._freeze_references(False)

    def count_epoch_updates(self, settings: TrainingConfig) -> int:
        """Return the number of updates in one epoch under `settings`."""
        per_update = settings.batch_size * settings.accumulate * self._accelerator.num_processes
        return math.ceil(len(self.questions) / per_update)

    def start_updates(
        self, method: Loss, settings: TrainingConfig, state: TrainerState | None = None
    ) -> Iterator[float]:
        """Restore `state`, if there is one. The iterator then makes one update at a time, and yields its loss."""
        optimizer = torch.optim.AdamW(self._list_trainable(), lr=settings.lr, weight_decay=0.0, fused=True)
        batches = self._iter_batches(settings)
        if state:
            # A loss computes its reference values on its first step, which needs the starting weights.
            self._accumulate_gradients(method, settings, *next(batches))
            optimizer.zero_grad()
            self._freeze_references(True)
            batches = islice(batches, state.update_count - 1, None)
        self.track_parameters(self._list_trainable(), optimizer, state)
        return (self._run_update(method, settings, optimizer, *batch) for batch in batches)

    def track_parameters(
        self, parameters: list[nn.Parameter], optimizer: torch.optim.Optimizer | None, state: TrainerState | None
    ) -> None:
        """Declare what `get_state` saves, and restore it from `state` if there is one."""
        self._tracked_parameters = parameters
        self._optimizer = optimizer
        if state:
            for parameter, value in zip(parameters, state.weights, strict=True):
                parameter.data.copy_(value)
            if optimizer and state.optimizer:
                optimizer.load_state_dict(state.optimizer)

    def get_state(self, update_count: int) -> TrainerState:
        """Return the live tensors, not copies."""
        weights = [parameter.detach() for parameter in self._tracked_parameters]
        return TrainerState(update_count, weights, self._optimizer.state_dict() if self._optimizer else None)

    def is_true_in_any_process(self, condition: bool) -> bool:
        """Reduce `condition` over the processes."""
        device = self._accelerator.device if self._accelerator.num_processes > 1 else "cpu"
        return bool(self._accelerator.reduce(torch.tensor(float(condition), device=device), "sum"))

    def _iter_batches(self, settings: TrainingConfig) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the indices of each update's forget and retain examples."""
        rng = random.Random(self.seed)
        retain_count = len(self.retain.examples)
        retain_order = (index for _ in count() for index in rng.sample(range(retain_count), retain_count))
        update_count = self.count_epoch_updates(settings)
        for _ in range(settings.epochs):
            order = rng.sample(range(len(self.questions)), len(self.questions))
            for forget in (order[start::update_count] for start in range(update_count)):
                yield forget, list(islice(retain_order, len(forget))) if retain_count else []

    def _run_update(
        self,
        method: Loss,
        settings: TrainingConfig,
        optimizer: torch.optim.Optimizer,
        forget: list[int],
        retain: list[int],
    ) -> float:
        loss = self._accumulate_gradients(method, settings, forget, retain)
        norm = nn.utils.clip_grad_norm_(self._list_trainable(), 1.0, foreach=True)
        if not (loss + float(norm)).isfinite():
            raise DivergenceError(f"Training diverged at lr {settings.lr:g}, and nothing was saved. Lower `lr`.")
        self.is_mid_update = True
        optimizer.step()
        optimizer.zero_grad()
        self._freeze_references(True)
        return float(loss)

    def _accumulate_gradients(
        self, method: Loss, settings: TrainingConfig, forget: list[int], retain: list[int]
    ) -> Tensor:
        """Accumulate the gradient of one update over its passes and processes."""
        accelerator = self._accelerator
        parameters = self._list_trainable()
        rank = accelerator.process_index
        process_count = accelerator.num_processes
        total = torch.zeros((), device=parameters[0].device)
        pass_count = min(process_count * settings.accumulate, len(forget))
        for start in range(rank, pass_count, process_count):
            pass_slice = slice(start, None, pass_count)
            step = Step(
                forget=AnswerBatch(self.forget, forget[pass_slice], forget),
                reply=AnswerBatch(self._reply, forget[pass_slice], forget),
                refusal=AnswerBatch(self._refusal, forget[pass_slice], forget),
                optional_retain=AnswerBatch(self.retain, retain[pass_slice], retain) if retain else None,
            )
            with self.use_compute_precision():
                loss = method.loss(step)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise InputError(f"{type(method).__name__}.loss must return a tensor of one number. Take a mean.")
            self.uses_retain |= step.retain_was_read
            loss = loss.squeeze() * len(forget[pass_slice]) / len(forget)
            loss.backward()
            total += loss.detach().to(total)
        if process_count > 1:
            for parameter in parameters:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = accelerator.reduce(gradient, "sum")
            total = accelerator.reduce(total, "sum")
        return total

    @contextmanager
    def use_compute_precision(self) -> Iterator[None]:
        """Select the precision and the matrix multiplication kernel for the forward passes in the block."""
        weight = self.network.head.weight
        is_mixed = self.settings.mixed_precision
        with torch.autocast(weight.device.type, torch.bfloat16) if is_mixed else optimize_matmul(weight):
            yield

    def _list_trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.network.model.parameters() if parameter.requires_grad]

    def _freeze_references(self, is_frozen: bool) -> None:
        for reference in (self.forget, self.retain, self._reply, self._refusal):
            reference.is_frozen = is_frozen
