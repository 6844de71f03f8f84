"""`interp-unlearn sweep`."""

from typing import Annotated

import typer
from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options, saving
from interp_unlearn.cli.groups import BackendOptions, ModelOptions, QuestionOptions
from interp_unlearn.cli.printing import print_skipped

_COLUMNS = ["layer", "depth", "auss_l2", "auss_cos2", "auss_jac", "centroid_norm"]


def sweep(
    *,
    questions: Annotated[str, Option(help=options.QUESTIONS)] = "harry_potter",
    control: Annotated[str | None, Option(help="Other questions to compare with.  [default: twins]")] = None,
    protocol: Annotated[str, Option(help="default, or paper for that of Peleg et al.")] = "default",
    hook: Annotated[str, Option(help="resid, attn_out, mlp_out, or a name like 'blocks.*.mlp.hook_post'.")] = "resid",
    peak_metric: Annotated[str, Option(help="The metric whose peak is reported.")] = "centroid_norm",
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    twins: Annotated[int | None, options.TWINS] = None,
    seed: options.Seed = 0,
    model_options: ModelOptions,
    device_options: BackendOptions,
    question_options: QuestionOptions,
) -> None:
    """Measure the AUSS metrics at every layer, beside a control."""
    concept_questions = question_options.load_questions(questions)
    control_questions = question_options.load_questions(control)
    output_directory = options.resolve_output_directory(out, "sweep", overwrite)
    device_options.check_options()
    checkpoint, _, template = model_options.open_checkpoints()
    is_paper = protocol == "paper"
    result = iu.sweep(
        device_options.create_lazy_model(checkpoint),
        question_options.preprocess_questions(concept_questions, infer_facts=not is_paper),
        control=question_options.preprocess_questions(control_questions, infer_facts=not is_paper),
        protocol=protocol,
        hook=hook,
        twins=twins,
        peak_metric=peak_metric,
        template=(model_options.template or model_options.system) if is_paper else template,
        seed=seed,
    )
    output_directory = saving.save_result(result, output_directory, overwrite)
    columns = list(dict.fromkeys([*_COLUMNS, peak_metric, f"control_{peak_metric}"]))
    typer.echo(result.to_frame()[columns].to_string(index=False, na_rep="", float_format="{:.3f}".format))
    typer.echo(f"\nMeasured peak of {peak_metric}: layer {result.peak}. The 0.8 rule: layer {result.rule}.")
    print_skipped(result.skipped)
    typer.echo(f"Every metric, and the figures: {output_directory}")
