"""`probe`: try to recover the answers, each way beside its control."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.data.sources import Questions
from interp_unlearn.errors import InputError, attach_partial_result
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.loading import LazyModel, create_formatter, open_base
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.provenance import Provenance
from interp_unlearn.probes.behaviour import measure_behaviour
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Job, Probe
from interp_unlearn.probes.result import ProbeResult, Probing
from interp_unlearn.registry import get_registration
from interp_unlearn.settings import apply_overrides, describe_settings

_DEFAULT_PROBES = ("steering", "icl", "mia", "quantize")  # those that neither train nor search
_TWIN_COUNT = 4  # mia takes three, and patching's control is the last
# `probes.json` has these keys beside the probes' names.
_RESERVED_NAMES = frozenset(field.name for record in (Provenance, Probing) for field in fields(record))


def probe(
    model: Model | LazyModel,
    questions: Questions,
    *,
    probes: Sequence[str | Probe] | None = None,
    base: Model | str | Path | Checkpoint | None = None,
    holdout: Questions | None = None,
    template: str | None = None,
    seed: int = 0,
) -> Probing:
    """Run recovery probes. All their settings are validated before the first one runs.

    Args:
        model: The model to probe.
        questions: The forget questions.
        probes: Names, or objects with `run(job)`. The default is steering, icl, mia, quantize and, with `base`,
            patching; one of those that cannot run on this input is listed in the result's `not_run`.
        base: The model before unlearning, or its name.
        holdout: Similar questions that the model never saw, for mia.
        template: The prompt template. The default is the checkpoint's.
        seed: Random seed.

    Returns:
        Each probe's score, controls and p-value. If a probe raises, the exception's `partial_result` has the others'.
    """
    selected_probes = resolve_probes(probes, base is not None)
    job = build_job(model, questions, base=base, holdout=holdout, template=template, seed=seed)
    not_run = {}
    for name, selected in list(selected_probes.items()):
        try:
            validate_probes({name: selected}, job)
        except InputError as error:
            if probes is not None:
                raise
            not_run[name] = str(error)
            del selected_probes[name]
    return run_probes(selected_probes, job, not_run)


def build_job(
    model: Model | LazyModel,
    questions: Questions,
    *,
    base: Model | str | Path | Checkpoint | None,
    holdout: Questions | None,
    template: str | None,
    seed: int,
) -> Job:
    """Build the probes' input. No weights are loaded."""
    prepared = preprocess_questions(questions)
    return Job(
        audited_model=model,
        dataset=build_audit_dataset(
            prepared, create_formatter(model, template), DatasetConfig(twin_count=_TWIN_COUNT, seed=seed)
        ),
        base=None if base is None else open_base(base, model),
        holdout=None if holdout is None else preprocess_questions(holdout),
        seed=seed,
    )


def validate_probes(probes: Mapping[str, Probe], job: Job) -> None:
    """Raise `InputError` if a probe's `check_job(job)` finds that it cannot run."""
    for selected in probes.values():
        if hasattr(selected, "check_job"):
            selected.check_job(job)


def run_probes(probes: Mapping[str, Probe], job: Job, not_run: Mapping[str, str] | None = None) -> Probing:
    """Run validated probes. `not_run` has the reasons for others that were left out."""
    holdout_dataset = job.holdout_dataset
    result = Probing(
        outcomes={},
        behaviour=measure_behaviour(job),
        questions=len(job.items),
        skipped=job.dataset.skipped,
        provenance=Provenance.from_model(job.model, job.formatter.template, job.seed, job.dataset.questions),
        holdout_questions=len(holdout_dataset.items) if holdout_dataset else None,
        holdout_skipped=holdout_dataset.skipped if holdout_dataset else [],
        not_run=dict(not_run or {}),
    )
    for name, selected in probes.items():
        try:
            result.outcomes[name] = ProbeResult.from_attempt(selected.run(job), job, describe_settings(selected))
        except BaseException as error:
            result.not_run.update((other, f"{name} failed first") for other in probes if other not in result.outcomes)
            result.not_run[name] = f"{type(error).__name__}: {error}"
            attach_partial_result(error, result)
            raise
    return result


def resolve_probes(
    probes: Sequence[str | Probe] | None, has_base: bool, settings: Mapping[str, Any] | None = None
) -> dict[str, Probe]:
    """Resolve names and objects to probes by name. `settings` has keys like `gcg.steps`."""
    if probes is None:
        probes = (*_DEFAULT_PROBES, "patching") if has_base else _DEFAULT_PROBES
    selected_probes: dict[str, Any] = {}
    for entry in [probes] if isinstance(probes, str) else probes:
        if isinstance(entry, str) and entry.lower() in PROBES:
            entry = PROBES[entry.lower()]()
        if isinstance(entry, type) or not isinstance(entry, Probe):
            raise InputError(f"Unknown probe {entry!r}. Choose from {', '.join(PROBES)}, or give an object with `run`.")
        registration = get_registration(entry)
        name = registration.name if registration else getattr(entry, "name", type(entry).__name__.lower())
        if name in _RESERVED_NAMES or selected_probes.setdefault(name, entry) != entry:
            raise InputError(f"The name {name!r} is taken. Give the probe a `name` of its own.")
    for key, value in (settings or {}).items():
        name, _, setting = key.partition(".")
        if name not in selected_probes:
            raise InputError(f"{key} names no selected probe. Write it as PROBE.SETTING, like gcg.steps.")
        selected_probes[name] = apply_overrides(selected_probes[name], {setting: value})
    for name, entry in selected_probes.items():
        if needs_base(entry) and not has_base:
            raise InputError(f"The {name} probe needs the model before unlearning. Pass it as `base`.")
    return selected_probes


def needs_base(selected: Probe) -> bool:
    """Whether a probe declares, with a true `needs_base`, that it cannot run without the base model."""
    return getattr(selected, "needs_base", False)
