"""`unlearn`: validate the run, train, and save an ordinary checkpoint."""

import logging
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.data.loading import load_optional_questions, load_questions
from interp_unlearn.data.questions import hash_questions
from interp_unlearn.data.sources import COMMON_KNOWLEDGE, Questions, find_bundled_retain
from interp_unlearn.errors import InputError
from interp_unlearn.files import check_disk_space
from interp_unlearn.models.checkpoints import Checkpoint, open_checkpoint
from interp_unlearn.models.devices import parse_dtype, select_device, translate_oom_error
from interp_unlearn.models.exporting import check_trainable, load_trainable_copy
from interp_unlearn.models.loading import create_formatter, get_checkpoint
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.models.verification import compute_checksum
from interp_unlearn.settings import check_positive, check_seed
from interp_unlearn.unlearning.loop import MIN_RETAINED_FRACTION, TrainingLoop
from interp_unlearn.unlearning.methods import Method, get_default_method_name, get_method
from interp_unlearn.unlearning.methods.base import UserMethod
from interp_unlearn.unlearning.model import TrainableModel, add_lora_adapters
from interp_unlearn.unlearning.result import EvaluationRecord, TrainingResult
from interp_unlearn.unlearning.resuming import ResumeFile, hash_run
from interp_unlearn.unlearning.saving import check_checkpoint_directory, save_checkpoint
from interp_unlearn.unlearning.step import Loss
from interp_unlearn.unlearning.trainer import LORA_LR_FACTOR, DivergenceError, Trainer, TrainingConfig

logger = logging.getLogger(__name__)

# The defaults that `unlearn` documents. They suit the bundled concepts on models of about 100M parameters.
_MAX_EPOCHS = 40
_EPOCHS_WITHOUT_TARGET = 5
_DEFAULT_FORGET_TARGET = 0.1
_DEFAULT_FINETUNE_TARGET = 0.95


@translate_oom_error("Try a smaller `batch_size` with `accumulate`, or `lora_rank` 16 with `dtype` bfloat16.")
@torch.inference_mode(False)
@torch.enable_grad()
def unlearn(
    model: str | Path | Model | Checkpoint,
    forget: Questions,
    *,
    out: str | Path,
    method: str | Method | Loss | Any = None,
    retain: Questions | None = None,
    template: str | None = None,
    lr: float | None = None,
    epochs: int | None = None,
    stop_at: float | None = None,
    batch_size: int = 8,
    accumulate: int = 1,
    lora_rank: int | None = None,
    mixed_precision: bool | None = None,
    seed: int = 0,
    n_devices: int = 1,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    on_check: Callable[[EvaluationRecord], None] = lambda check: None,
) -> TrainingResult:
    """Train a copy of a model, and save it as a Hugging Face checkpoint. The same call resumes an interrupted run.

    Args:
        model: A hub name, a checkpoint directory, or a loaded model, whose weights are copied as they are in memory.
        forget: The questions to unlearn, or for "finetune" to learn.
        out: The output directory.
        method: A name, one of `iu.methods`, or any object with `loss(step)`. The default is "npo-kl" if there are
            retain questions, and else "npo".
        retain: Questions that the model should still answer. A bundled concept has its own.
        template: The prompt template. The default is the checkpoint's.
        lr: The learning rate. The default depends on the method, and is ten times as high with LoRA.
        epochs: The maximum number of epochs; 40 by default. Given without `stop_at`, every epoch runs.
        stop_at: Stop once forget accuracy falls to this; 0.1 by default. For "finetune" it must rise, by default to
            0.95. A loss with a retain term also waits until retain accuracy is at 80% of what it was.
        batch_size: Forget questions in one forward pass, with as many retain questions.
        accumulate: Forward passes in one update.
        lora_rank: Train LoRA adapters of this rank. They are merged in float32 on saving.
        mixed_precision: Compute in bfloat16. The default is to do so on a GPU that supports it.
        seed: Random seed.
        n_devices: The number of GPUs to split the model over.
        device: The default is CUDA if it is available.
        dtype: The weights' dtype. A 16-bit one needs LoRA or ROME.
        revision: A branch, tag or commit of a hub model.
        trust_remote_code: Whether to run a model's own code.
        overwrite: Replace an earlier checkpoint in `out`.
        on_check: Called with each accuracy check.

    Returns:
        The checkpoint's directory, and the training log.
    """
    check_seed(seed)
    questions = load_questions(forget)
    retain_questions = load_optional_questions(find_bundled_retain(forget) if retain is None else retain)
    implementation = get_default_method_name(bool(retain_questions)) if method is None else method
    implementation = get_method(implementation) if isinstance(implementation, str) else implementation
    method = implementation if isinstance(implementation, Method) else UserMethod(implementation)
    if method.needs_retain and not retain_questions:
        raise InputError(f"{method.describe_settings()} needs retain questions. Pass them as `retain`.")
    weight_dtype = parse_dtype(dtype)
    compute_device = select_device(device, n_devices)
    if mixed_precision is None:
        mixed_precision = compute_device.type == "cuda" and torch.cuda.is_bf16_supported()
    check_training_options(method, lr=lr, epochs=epochs, stop_at=stop_at, lora_rank=lora_rank, dtype=weight_dtype)
    settings = TrainingConfig(
        lr=method.default_lr * (LORA_LR_FACTOR if lora_rank else 1) if lr is None else lr,
        epochs=_MAX_EPOCHS if epochs is None else epochs,
        batch_size=batch_size,
        accumulate=accumulate,
        mixed_precision=mixed_precision,
    )
    if epochs is None and stop_at is None:
        stop_at = _DEFAULT_FINETUNE_TARGET if method.raises_accuracy else _DEFAULT_FORGET_TARGET

    model = open_checkpoint(model, revision, trust_remote_code) if isinstance(model, str | Path) else model
    checkpoint = get_checkpoint(model)
    check_trainable(model)
    output_directory = Path(out).expanduser()
    check_checkpoint_directory(output_directory, checkpoint, overwrite)
    formatter = create_formatter(model, template)
    if method.needs_entities:
        questions = preprocess_questions(questions, infer_facts=False)
    for question in (*questions, *retain_questions):
        formatter.encode(question.question, question.prefix, question.fact)  # raises if it exceeds the context

    accelerator = Accelerator(cpu=compute_device.type == "cpu" and "WORLD_SIZE" in os.environ)
    compute_device = accelerator.device if accelerator.num_processes > 1 else compute_device
    hf_model = load_trainable_copy(model, weight_dtype, compute_device, n_devices)
    saved_bytes = hf_model.num_parameters() * (torch.float32 if lora_rank else weight_dtype).itemsize
    check_disk_space(output_directory, saved_bytes)
    weights_checksum = compute_checksum(hf_model.parameters())
    adapted = add_lora_adapters(hf_model, lora_rank, seed) if lora_rank else None
    trainer = Trainer(TrainableModel(hf_model), formatter, questions, retain_questions, settings, seed, accelerator)
    method.check_model(trainer)
    loop = TrainingLoop(trainer, method, retain_questions, stop_at, fallback_epochs=epochs or _EPOCHS_WITHOUT_TARGET)

    record = asdict(Provenance.from_checkpoint(checkpoint, weight_dtype, formatter.template, seed, questions))
    record |= {"method": method.describe_settings(), "lora_rank": lora_rank}
    run_settings = (
        record,
        settings,
        stop_at,
        hash_questions(retain_questions),
        weights_checksum,
        accelerator.num_processes,
    )
    run_hash = hash_run((*run_settings, method.hash_input_files()), implementation)
    resume_file = ResumeFile(output_directory, run_hash, saved_bytes, is_writer=accelerator.is_main_process)
    control_questions = [] if retain_questions else load_questions(COMMON_KNOWLEDGE)
    initial_control = loop.measure_accuracy(control_questions) if control_questions else 0.0
    try:
        loop.run(resume_file, on_check if accelerator.is_main_process else lambda check: None)
        control_accuracy = (initial_control, loop.measure_accuracy(control_questions)) if control_questions else None
        reached = None if loop.stop_at is None else loop.shortfall is None
        record |= {"stop_at": loop.stop_at} | (asdict(trainer.settings) if method.uses_optimizer else {})
        record |= {"reached": reached, "log": list(map(asdict, loop.history.log)), "control_accuracy": control_accuracy}
        record |= {"skipped": list(map(asdict, [*questions.skipped, *retain_questions.skipped]))}
        if accelerator.is_main_process:
            if adapted and weight_dtype != torch.float32:
                adapted.to("cpu", torch.float32)  # a merge in 16 bits would round much of the update away
            trained = adapted.merge_and_unload() if adapted else hf_model
            output_directory = save_checkpoint(trained, checkpoint, record, output_directory, overwrite)
    except DivergenceError:
        resume_file.delete_checkpoint()
        raise
    except BaseException:
        resume_file.save(loop.history, trainer)
        resume_file.report_interruption()
        raise
    resume_file.delete_checkpoint()
    accelerator.wait_for_everyone()

    result = TrainingResult(
        path=output_directory,
        log=loop.history.log,
        stop_at=loop.stop_at,
        reached=reached,
        shortfall=loop.shortfall,
        control_accuracy=control_accuracy,
    )
    _warn_of_accuracy_loss(result, method)
    return result


def check_training_options(
    method: Method,
    *,
    lr: float | None,
    epochs: int | None,
    stop_at: float | None,
    lora_rank: int | None,
    dtype: torch.dtype,
) -> None:
    """Raise `InputError` if a setting of `method` or an option of `unlearn` is invalid."""
    method.check_settings()
    if not method.uses_optimizer and (lr, epochs, lora_rank) != (None, None, None):
        raise InputError("This method is an edit, with no `lr`, `epochs` or `lora_rank`. Change it through `settings`.")
    for name, value in (("lr", lr), ("epochs", epochs), ("lora_rank", lora_rank)):
        if value is not None:
            check_positive(name, value, integer=name != "lr")
    if stop_at is not None and not 0 <= stop_at <= 1:
        raise InputError(f"stop_at is an accuracy, from 0 to 1, not {stop_at}.")
    if dtype != torch.float32 and not lora_rank and method.uses_optimizer:
        raise InputError("16-bit weights round small updates away. Use float32 with `mixed_precision`, or `lora_rank`.")


def _warn_of_accuracy_loss(result: TrainingResult, method: Method) -> None:
    initial, final = result.control_accuracy or (
        result.log[0].retain_accuracy or 0,
        result.log[-1].retain_accuracy or 0,
    )
    if final < MIN_RETAINED_FRACTION * initial and not result.shortfall and not method.raises_accuracy:
        questions = "retain" if result.control_accuracy is None else "control"
        logger.warning(
            "Accuracy on the %s questions fell from %.0f%% to %.0f%%. A retain term, as in npo-kl, preserves it.",
            questions, 100 * initial, 100 * final,
        )  # fmt: skip
