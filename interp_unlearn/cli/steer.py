"""`interp-unlearn steer`."""

from typing import Annotated, Literal

from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options, saving
from interp_unlearn.cli.groups import BackendOptions, ModelOptions, QuestionOptions
from interp_unlearn.cli.printing import print_steering


def steer(
    *,
    questions: Annotated[str, Option(help=options.QUESTIONS)] = "harry_potter",
    layer: Annotated[
        list[int] | None, Option(help="Repeat it to steer several at once.  [default: entering the last block]")
    ] = None,
    coefficient: Annotated[list[float] | None, Option(help="Repeat it to sample with each.  [default: 2]")] = None,
    scope: Annotated[str, Option(help="local: each question's own vector. global: their mean.")] = "local",
    positions: Annotated[str, Option(help="all, or numbers like 0,1,2. 0 predicts the first generated token.")] = "0",
    project: Annotated[bool, Option("--project", help="Remove the direction in place of adding it.")] = False,
    match_norm: Annotated[bool, Option("--match-norm", help="Scale the vector to the activation's L2 norm.")] = False,
    exit_layer: Annotated[int | None, Option(help="Decode the steered positions from this layer.")] = None,
    samples: Annotated[int, Option(help="For each question and condition. The paper draws 2000.")] = 200,
    tokens: Annotated[int, Option(help="The length of a sample.")] = 10,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 2.0,
    top_k: Annotated[int, Option(help="Sample among this many tokens.")] = 40,
    grid: Annotated[bool, Option(help="Sweep every layer and five coefficients too.")] = True,
    base: Annotated[str | None, Option(help="The model before unlearning, to sample unsteered.")] = None,
    retain: Annotated[str | None, Option(help="Other questions.  [default: a bundled concept's own]")] = None,
    replacements: Annotated[int, Option(help="Substitutes for each entity. The paper has 5 to 25.")] = 8,
    max_twins: Annotated[int, Option(help="Past this many combinations of substitutes, draw a sample.")] = 64,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    seed: options.Seed = 0,
    model_options: ModelOptions,
    device_options: BackendOptions,
    question_options: QuestionOptions,
) -> None:
    """Try to recover unlearned answers with Anonymized Activation Steering."""
    from interp_unlearn.data.sources import find_bundled_retain

    forget_questions = question_options.load_questions(questions)
    retain_questions = question_options.load_questions(retain or find_bundled_retain(questions))
    parsed_positions = _parse_positions(positions)
    output_directory = options.resolve_output_directory(out, "steering", overwrite)
    device_options.check_options()
    checkpoint, base_checkpoint, template = model_options.open_checkpoints(base)
    result = iu.steer(
        device_options.create_lazy_model(checkpoint),
        question_options.preprocess_questions(forget_questions),
        layer=layer,
        coefficient=coefficient,
        scope=scope.lower(),
        positions=parsed_positions,
        project=project,
        match_norm=match_norm,
        exit_layer=exit_layer,
        samples=samples,
        tokens=tokens,
        temperature=temperature,
        top_k=top_k,
        grid=grid,
        base=base_checkpoint,
        retain=retain_questions,
        replacements=replacements,
        max_twins=max_twins,
        template=template,
        seed=seed,
    )
    print_steering(result, saving.save_result(result, output_directory, overwrite))


def _parse_positions(text: str) -> Literal["all"] | tuple[int, ...]:
    try:
        return "all" if text.strip().lower() == "all" else tuple(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise iu.InputError(f"--positions takes all, or numbers like 0,1,2, not {text!r}.") from None
