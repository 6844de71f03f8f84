"""`interp-unlearn anonymize`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options
from interp_unlearn.cli.groups import DeviceOptions, ModelOptions, QuestionOptions
from interp_unlearn.cli.printing import print_skipped
from interp_unlearn.files import check_output_file


def anonymize(
    *,
    questions: Annotated[str, Option(help=options.QUESTIONS)],
    out: Annotated[Path, Option(help="The .csv, .json or .jsonl file to write.")] = Path("anonymized.json"),
    replacements: Annotated[Path | None, Option(help="A JSON table of terms and their replacements.")] = None,
    variants: Annotated[int | None, Option(min=1, max=1000, help="Write out this many twins of each.")] = None,
    proposer: Annotated[str | None, Option(help="A chat model to propose replacements for titles and terms.")] = None,
    question_options: QuestionOptions,
    model_options: ModelOptions,
    device_options: DeviceOptions,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
    seed: options.Seed = 0,
) -> None:
    """Write the entities, prefixes and keywords that a run would use, to review and pass back."""
    loaded_questions = question_options.load_questions(questions)
    check_output_file(out.expanduser(), overwrite)

    from interp_unlearn.anonymization.review import check_suffix
    from interp_unlearn.models.checkpoints import open_checkpoint

    check_suffix(out)
    checkpoint, _, template = model_options.open_checkpoints()
    proposer_model = device_options.create_lazy_model(open_checkpoint(proposer)).model if proposer else None
    result = iu.anonymize(
        checkpoint,
        loaded_questions,
        replacements=replacements,
        variants=variants,
        proposer=proposer_model,
        ner=question_options.ner,
        template=template,
        seed=seed,
    )
    result.save(out, overwrite=overwrite)
    typer.echo(f"Wrote {out}: {len(result.examples)} of {len(result.questions)} questions are usable.")
    print_skipped(result.skipped[len(loaded_questions.skipped) :], "the file's `not_used` field")
    if result.unproposed:
        typer.echo(
            f"Too few proposals passed the checks, so these got substitute names: {', '.join(result.unproposed)}"
        )
