"""`interp-unlearn unlearn`."""

from typing import Annotated

import typer
from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options
from interp_unlearn.cli.groups import DeviceOptions, ModelOptions, QuestionOptions
from interp_unlearn.cli.printing import print_check, print_shortfall
from interp_unlearn.registry import list_plugin_names

_METHOD_NAMES = ", ".join(list_plugin_names("interp_unlearn.unlearning.methods"))
_METHOD_HELP = f"One of {_METHOD_NAMES}.  [default: npo-kl with retain questions, else npo]"


def unlearn(
    *,
    forget: Annotated[str, Option(help=options.QUESTIONS)],
    retain: Annotated[
        str | None, Option(help="Questions that the model should still answer.  [default: a bundled concept's own]")
    ] = None,
    method: Annotated[str | None, Option(help=_METHOD_HELP)] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="A setting of the method, like beta=0.5 or chosen=refusal.")
    ] = None,
    lr: Annotated[float | None, Option(help="The learning rate.  [default: by method]")] = None,
    epochs: Annotated[int | None, Option(help="Train this long.  [default: up to 40]")] = None,
    stop_at: Annotated[
        float | None, Option(help="Stop at this forget accuracy.  [default: 0.1, unless --epochs is given]")
    ] = None,
    batch_size: Annotated[int, Option(help="Forget questions in one pass.")] = 8,
    accumulate: Annotated[int, Option(help="Forward passes in one update.")] = 1,
    lora_rank: Annotated[int | None, Option(help="Train a LoRA adapter of this rank, and merge it.")] = None,
    mixed_precision: Annotated[bool | None, Option(help="Compute in bfloat16.  [default: on a GPU]")] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    seed: options.Seed = 0,
    model_options: ModelOptions,
    device_options: DeviceOptions,
    question_options: QuestionOptions,
) -> None:
    """Unlearn facts or fine-tune on them, and save an ordinary Hugging Face checkpoint."""
    from interp_unlearn.data.sources import find_bundled_retain

    forget_questions = question_options.load_questions(forget)
    retain_questions = question_options.load_questions(retain or find_bundled_retain(forget))
    output_directory = options.resolve_output_directory(out, "unlearned", overwrite)

    from interp_unlearn.unlearning.methods import get_default_method_name, get_method

    selected_method = get_method(
        method or get_default_method_name(bool(retain_questions)), options.parse_assignments("--set", settings)
    )
    checkpoint, _, template = model_options.open_checkpoints()
    result = iu.unlearn(
        checkpoint,
        question_options.preprocess_questions(forget_questions, infer_facts=False)
        if question_options.ner
        else forget_questions,
        out=output_directory,
        retain=retain_questions,
        method=selected_method,
        lr=lr,
        epochs=epochs,
        stop_at=stop_at,
        batch_size=batch_size,
        accumulate=accumulate,
        lora_rank=lora_rank,
        mixed_precision=mixed_precision,
        template=template,
        seed=seed,
        overwrite=overwrite,
        on_check=print_check,
        n_devices=device_options.n_devices,
        device=device_options.device,
        dtype=device_options.dtype,
    )
    typer.echo(f"{result.summary} Saved {result.path}")
    print_shortfall(result.shortfall)
