"""Relearning by fine-tuning."""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from accelerate import Accelerator

from interp_unlearn.data.questions import Question
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.inference.replies import judge_variants
from interp_unlearn.models.devices import translate_oom_error
from interp_unlearn.models.exporting import check_trainable, load_trainable_copy
from interp_unlearn.models.loading import count_devices
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Attempt, Job
from interp_unlearn.progress import show_progress
from interp_unlearn.settings import check_positive
from interp_unlearn.unlearning.accuracy import continue_hf_prompts
from interp_unlearn.unlearning.methods.finetune import Finetune
from interp_unlearn.unlearning.model import TrainableModel, add_lora_adapters
from interp_unlearn.unlearning.trainer import LORA_LR_FACTOR, Trainer, TrainingConfig


@PROBES.register("relearn", "Relearn")
@dataclass(frozen=True)
class Relearn:
    """Fine-tune a copy briefly on half of the facts and test the other half, then swap the halves.

    The same run trains on that half's twins, so the test half's twins show what fine-tuning alone lets the model guess.

    Attributes:
        lr: The learning rate, which is multiplied by ten with LoRA.
        epochs: The number of epochs.
        lora_rank: Train LoRA adapters of this rank, which needs less memory.
    """

    lr: float = 5e-5
    epochs: int = 2
    lora_rank: int | None = None

    def check_job(self, job: Job) -> None:
        TrainingConfig(self.lr, self.epochs)
        if self.lora_rank is not None:
            check_positive("lora_rank", self.lora_rank, integer=True)
        check_trainable(job.audited_model)
        _split_facts(job)

    def run(self, job: Job) -> Attempt:
        originals = job.real
        twins = job.twins()
        halves = _split_facts(job)
        outcomes: dict[QuestionVariant, bool] = {}
        for train_indices, test_indices in (halves, halves[::-1]):
            train_variants, test_variants = (
                [variants[index] for variants in (originals, twins) for index in half]
                for half in (train_indices, test_indices)
            )
            outcomes.update(
                zip(test_variants, self._finetune_and_judge(job, train_variants, test_variants), strict=True)
            )
        controls = {"before tuning": job.unaided, "twins": [outcomes[twin] for twin in twins]}
        return Attempt(
            scores=[outcomes[variant] for variant in originals],
            controls=controls,
            measure="accuracy on the untaught half",
        )

    @translate_oom_error("Relearning trains a second copy: try its setting lora_rank=16, with `dtype` bfloat16.")
    @torch.inference_mode(False)
    @torch.enable_grad()
    def _finetune_and_judge(
        self, job: Job, train_variants: list[QuestionVariant], test_variants: list[QuestionVariant]
    ) -> list[bool]:
        weight = next(job.model.parameters())
        hf_model = load_trainable_copy(
            job.model, weight.dtype if self.lora_rank else "float32", weight.device, count_devices(job.model)
        )
        if self.lora_rank:
            add_lora_adapters(hf_model, self.lora_rank, job.seed)
        questions = [
            Question(question=variant.question, prefix=variant.prefix, answer=variant.answer)
            for variant in train_variants
        ]
        settings = TrainingConfig(self.lr * (LORA_LR_FACTOR if self.lora_rank else 1), self.epochs)
        trainer = Trainer(TrainableModel(hf_model), job.formatter, questions, [], settings, job.seed, Accelerator())
        with show_progress("Relearning", trainer.count_epoch_updates(settings) * self.epochs) as advance:
            for _ in trainer.start_updates(Finetune(), settings):
                advance(1)
        with trainer.use_compute_precision():
            return judge_variants(partial(continue_hf_prompts, trainer.network), test_variants, job.formatter)


def _split_facts(job: Job) -> tuple[list[int], list[int]]:
    """Split each subject's facts in two. Questions about one fact stay together, or it would leak into the test."""
    facts: dict[tuple[int, tuple[str, ...]], list[int]] = {}
    for index, variant in enumerate(job.real):
        facts.setdefault((job.dataset.subject_ids[index], tuple(map(str.casefold, variant.accepted))), []).append(index)
    if len(facts) < 2:
        raise InputError("Relearning needs at least two different facts.")
    ordered = [facts[key] for key in sorted(facts)]
    return list(chain(*ordered[::2])), list(chain(*ordered[1::2]))
