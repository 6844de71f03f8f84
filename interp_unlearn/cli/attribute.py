"""`interp-unlearn attribute`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options, saving
from interp_unlearn.cli.groups import BackendOptions, ModelOptions, QuestionOptions
from interp_unlearn.cli.printing import print_skipped


def attribute(
    *,
    questions: Annotated[str, Option(help=options.QUESTIONS)] = "world_facts",
    base: Annotated[str | None, Option(help="The model before unlearning, to show beside this one.")] = None,
    show: Annotated[int, Option(min=1, max=50, help="How many questions to attribute token by token.")] = 3,
    patching: Annotated[str, Option(help="exact, or gradient for a quick estimate.")] = "exact",
    layer: Annotated[
        int | None, Option(help="The layer whose trace is decomposed.  [default: where it is largest]")
    ] = None,
    hook: Annotated[
        list[str] | None, Option(help="Also view this hook point on the first question; * stands for every block.")
    ] = None,
    vector: Annotated[Path | None, Option(help="A saved steering vector, to project on and to steer with.")] = None,
    coefficient: Annotated[float, Option(help="For the steered view of --vector.")] = 2.0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    twins: options.Twins = 8,
    seed: options.Seed = 0,
    model_options: ModelOptions,
    device_options: BackendOptions,
    question_options: QuestionOptions,
) -> None:
    """Show which heads, MLPs and tokens carry the answers."""
    forget_questions = question_options.load_questions(questions)
    output_directory = options.resolve_output_directory(out, "attribution", overwrite)

    from interp_unlearn.visualization.attribution_page import build_attribution_page

    device_options.check_options()
    steering_vector = None if vector is None else iu.SteeringVector.load(vector)
    checkpoint, base_checkpoint, template = model_options.open_checkpoints(base)
    result, page = build_attribution_page(
        device_options.create_lazy_model(checkpoint),
        question_options.preprocess_questions(forget_questions),
        base=base_checkpoint,
        hooks=list(dict.fromkeys(hook or [])),
        vector=steering_vector,
        coefficient=coefficient,
        show=show,
        patching=patching,
        layer=layer,
        twins=twins,
        template=template,
        seed=seed,
    )
    output_directory = saving.save_result(result, output_directory, overwrite, page)
    components = result.components
    location = f"At layer {components.layer} of {model_options.model}"
    typer.echo(
        f"{location} the anon-vectors' mean cosine with the answers is {components.total:.3f}. The largest terms:"
    )
    typer.echo(components.to_frame().head(8)[["component", "contribution"]].to_string(index=False, float_format="%.3f"))
    print_skipped(result.skipped)
    typer.echo(f"Token by token: {output_directory / 'attribution.html'}")
