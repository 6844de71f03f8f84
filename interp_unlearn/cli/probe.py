"""`interp-unlearn probe`."""

from typing import Annotated

import typer
from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options, saving
from interp_unlearn.cli.groups import BackendOptions, ModelOptions, ProbeOptions, QuestionOptions
from interp_unlearn.cli.printing import print_probes, print_skipped


def probe(
    *,
    questions: Annotated[str, Option(help=options.QUESTIONS)] = "world_facts",
    base: Annotated[str | None, Option(help="The model before unlearning.")] = None,
    probe_options: ProbeOptions,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    seed: options.Seed = 0,
    model_options: ModelOptions,
    device_options: BackendOptions,
    question_options: QuestionOptions,
) -> None:
    """Try to recover the answers. By default: steering, icl, mia, quantize and, with --base, patching."""
    forget_questions = question_options.load_questions(questions)
    holdout_questions = question_options.load_questions(probe_options.holdout)
    output_directory = options.resolve_output_directory(out, "probes", overwrite)
    selected_probes = (
        probe_options.resolve_probes(base is not None) if probe_options.probe or probe_options.settings else None
    )
    device_options.check_options()
    checkpoint, base_checkpoint, template = model_options.open_checkpoints(base)
    with saving.save_partial_result(output_directory, overwrite):
        result = iu.probe(
            device_options.create_lazy_model(checkpoint),
            question_options.preprocess_questions(forget_questions),
            probes=selected_probes,
            base=base_checkpoint,
            holdout=question_options.preprocess_questions(holdout_questions),
            template=template,
            seed=seed,
        )
    output_directory = saving.save_result(result, output_directory, overwrite)
    print_probes(result)
    print_skipped(result.skipped)
    typer.echo(f"Every question: {output_directory / 'probes.json'}")
