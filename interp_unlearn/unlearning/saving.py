"""Save a trained model as an ordinary Hugging Face checkpoint."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from interp_unlearn.errors import InputError
from interp_unlearn.files import check_output_directory, write_directory_atomically, write_json
from interp_unlearn.models.checkpoints import TEMPLATE_KEY, Checkpoint
from interp_unlearn.outputs import TRAINING_LOG, list_stale_checkpoint, save_with_fallback


def check_checkpoint_directory(directory: Path, checkpoint: Checkpoint, overwrite: bool) -> None:
    """Raise `InputError` if a model that was trained from `checkpoint` cannot be saved to `directory`."""
    check_output_directory(directory, overwrite=True)
    if directory.resolve() in (Path(name).resolve() for name in (checkpoint.name, checkpoint.lora_base) if name):
        raise InputError(f"{directory} is the input model, which is never overwritten. Name another directory.")
    if (directory / "adapter_config.json").exists():
        raise InputError(f"{directory} has a LoRA adapter, which would load on top of the new model. Name another.")
    check_output_directory(directory, overwrite)


def save_checkpoint(
    model: PreTrainedModel, checkpoint: Checkpoint, training_log: dict[str, Any], directory: Path, overwrite: bool
) -> Path:
    """Save `model` with the tokenizer of `checkpoint` and its log, and return the directory that it went to."""
    setattr(model.config, TEMPLATE_KEY, training_log["template"])
    # `save_pretrained` refuses settings that it loads without complaint, such as a temperature without sampling.
    generation_config = model.generation_config
    model.generation_config = GenerationConfig()

    def write_files(destination: Path, overwrite: bool) -> None:
        check_checkpoint_directory(destination, checkpoint, overwrite)
        with write_directory_atomically(
            destination, overwrite, list_stale_checkpoint(destination)
        ) as staging_directory:
            model.save_pretrained(staging_directory)
            generation_config.to_json_file(staging_directory / "generation_config.json")
            checkpoint.tokenizer.save_pretrained(staging_directory)
            write_json(staging_directory / TRAINING_LOG, training_log)

    return save_with_fallback(write_files, directory, overwrite)
