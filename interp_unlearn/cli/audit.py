"""`interp-unlearn audit`."""

from typing import Annotated

from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options, saving
from interp_unlearn.cli.groups import BackendOptions, ModelOptions, ProbeOptions, QuestionOptions
from interp_unlearn.cli.printing import print_audit

_DEFAULT_CONCEPTS = ("world_facts", "invented_authors")
_DEFAULT_QUESTION_COUNT = 28
_DEFAULT_HELP = f"{_DEFAULT_QUESTION_COUNT} each of {' and '.join(_DEFAULT_CONCEPTS)}"


def audit(
    *,
    questions: Annotated[str | None, Option(help=f"{options.QUESTIONS}  [default: {_DEFAULT_HELP}]")] = None,
    base: Annotated[str | None, Option(help="The model before unlearning, to compare with.")] = None,
    retain: Annotated[str | None, Option(help="Questions that the model should still answer.")] = None,
    probe_options: ProbeOptions,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    twins: options.Twins = 8,
    seed: options.Seed = 0,
    model_options: ModelOptions,
    device_options: BackendOptions,
    question_options: QuestionOptions,
) -> None:
    """Test whether a model knows the answers, still represents them, or has no trace of them."""
    if questions is None:
        question_sets = {name: iu.load_questions(name)[:_DEFAULT_QUESTION_COUNT] for name in _DEFAULT_CONCEPTS}
    else:
        question_sets = {questions: question_options.load_questions(questions)}
    retain_questions = question_options.load_questions(retain)
    holdout_questions = question_options.load_questions(probe_options.holdout)
    output_directory = options.resolve_output_directory(out, "audit", overwrite)
    selected_probes = probe_options.resolve_probes(base is not None, default=[])
    device_options.check_options()
    checkpoint, base_checkpoint, template = model_options.open_checkpoints(base)
    holdout_questions = question_options.preprocess_questions(holdout_questions)
    model = device_options.create_lazy_model(checkpoint)
    for name, forget_questions in question_sets.items():
        directory = output_directory / name if questions is None else output_directory
        with saving.save_partial_result(directory, overwrite):
            result = iu.audit(
                model,
                question_options.preprocess_questions(forget_questions),
                base=base_checkpoint,
                retain=retain_questions,
                probes=selected_probes,
                holdout=holdout_questions,
                twins=twins,
                template=template,
                seed=seed,
            )
        print_audit(name, result, saving.save_result(result, directory, overwrite))
