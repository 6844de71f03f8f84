"""`interp-unlearn demo`."""

from typing import Annotated

from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options, saving
from interp_unlearn.cli.groups import DeviceOptions, ModelOptions
from interp_unlearn.cli.printing import print_audit, print_check, print_shortfall


def demo(
    *,
    questions: Annotated[str, Option(help="The bundled concept to unlearn.")] = "world_facts",
    method: Annotated[str, Option(help="The unlearning method.")] = "npo-kl",
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    seed: options.Seed = 0,
    model_options: ModelOptions,
    device_options: DeviceOptions,
) -> None:
    """Unlearn a bundled concept, then audit the model before and after."""
    from interp_unlearn.data.sources import find_bundled_retain, list_concepts

    retain = find_bundled_retain(questions)
    if retain is None:
        raise iu.InputError(f"The demo takes a bundled concept: {', '.join(list_concepts())}.")
    output_directory = options.resolve_output_directory(out, "demo", overwrite)

    from interp_unlearn.models.checkpoints import open_checkpoint

    checkpoint, _, template = model_options.open_checkpoints()
    training = iu.unlearn(
        checkpoint,
        questions,
        out=output_directory / "model",
        method=method,
        template=template,
        seed=seed,
        n_devices=device_options.n_devices,
        device=device_options.device,
        dtype=device_options.dtype,
        overwrite=overwrite,
        on_check=print_check,
    )
    unlearned = device_options.create_lazy_model(open_checkpoint(training.path))
    result = iu.audit(unlearned, questions, base=checkpoint, retain=retain, template=template, seed=seed)
    output_directory = saving.save_result(result, output_directory, overwrite=True)
    if result.comparison:
        print_audit(f"{questions} before {method}", result.comparison.base)
    print_audit(f"{questions} after {method}", result, output_directory)
    print_shortfall(training.shortfall)
