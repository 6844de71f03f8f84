"""Options that several commands take together, declared once as a dataclass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import wraps
from typing import Annotated, Any

import typer
from typer import Option

import interp_unlearn as iu
from interp_unlearn.cli import options
from interp_unlearn.errors import InputError
from interp_unlearn.registry import list_plugin_names

_PROBE_NAMES = ", ".join(list_plugin_names("interp_unlearn.probes.builtin"))


@dataclass(frozen=True)
class ModelOptions:
    """Which model, and how to prompt it."""

    model: Annotated[str, Option(help="A hub name, a checkpoint directory or a LoRA adapter.")] = options.DEFAULT_MODEL
    template: options.Template = None
    system: Annotated[str | None, Option(help="A system prompt for the chat template.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[str | None, Option(help="Take the tokenizer from this model.")] = None
    lora_base: Annotated[str | None, Option(help="Where a LoRA adapter's base model is, if it has moved.")] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run a model's own code.")] = False

    def open_checkpoints(self, base: str | None = None) -> tuple[Any, Any, str]:
        """Return the checkpoint, that of `base` if it is named, and the prompt template. No weights are loaded."""
        from interp_unlearn.models.checkpoints import check_same_shape, open_checkpoint
        from interp_unlearn.models.loading import create_formatter

        if self.system and self.template not in (None, "chat"):
            raise InputError("--system is for the chat template. Write the system prompt into --template.")
        checkpoint = open_checkpoint(
            self.model, self.revision, self.trust_remote_code, tokenizer=self.tokenizer, lora_base=self.lora_base
        )
        base_checkpoint = None
        if base is not None:
            base_checkpoint = open_checkpoint(base, None, self.trust_remote_code, tokenizer=self.tokenizer)
            check_same_shape(checkpoint, base_checkpoint)
        template = create_formatter(checkpoint, f"chat: {self.system}" if self.system else self.template).template
        if checkpoint.template not in (None, template):
            typer.echo(f"Using {template!r}, though the model was trained with {checkpoint.template!r}.", err=True)
        return checkpoint, base_checkpoint, template


@dataclass(frozen=True)
class DeviceOptions:
    """Where the model runs."""

    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps.  [default: cuda if there is one]")] = None
    n_devices: Annotated[int, Option(help="GPUs to split the model over.")] = 1
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32"

    def check_options(self) -> None:
        """Raise `InputError` if the device or the dtype is invalid."""
        from interp_unlearn.models.devices import parse_dtype, select_device

        select_device(self.device, self.n_devices)
        parse_dtype(self.dtype)

    def create_lazy_model(self, checkpoint: Any) -> Any:
        """Return a `LazyModel` with these options."""
        from interp_unlearn.models.loading import LazyModel

        return LazyModel(checkpoint, device=self.device, n_devices=self.n_devices, dtype=self.dtype)


@dataclass(frozen=True)
class BackendOptions(DeviceOptions):
    """Where the model runs, and in which TransformerLens class."""

    backend: Annotated[str, Option(help="bridge, or hooked for a HookedTransformer.")] = "bridge"

    def create_lazy_model(self, checkpoint: Any) -> Any:
        return replace(super().create_lazy_model(checkpoint), backend=self.backend)


@dataclass(frozen=True)
class QuestionOptions:
    """How to read question files."""

    column: Annotated[list[str] | None, Option(help="Your name for a field, like question=prompt.")] = None
    ner: Annotated[str | None, Option(help="The named-entity tagger.  [default: dslim/bert-base-NER]")] = None

    def load_questions(self, location: str | None) -> Any:
        """Load the questions at `location`, if there is one."""
        if location is None:
            return None
        return iu.load_questions(location, columns=options.parse_assignments("--column", self.column))

    def preprocess_questions(self, questions: Any, infer_facts: bool = True) -> Any:
        """Infer the missing fields of `questions`, if there are any, with the tagger of --ner."""
        from interp_unlearn.anonymization.preprocessing import preprocess_questions

        return None if questions is None else preprocess_questions(questions, self.ner, infer_facts)


@dataclass(frozen=True)
class ProbeOptions:
    """Which probes run."""

    probe: Annotated[list[str] | None, Option(help=f"One of {_PROBE_NAMES}. Repeat it for several.")] = None
    settings: Annotated[list[str] | None, Option("--set", help="A probe's setting, like gcg.steps=500.")] = None
    holdout: Annotated[str | None, Option(help="Similar questions that the model never saw, for mia.")] = None

    def resolve_probes(self, has_base: bool, default: list[str] | None = None) -> list[Any]:
        """Return the probes of --probe, or else `default`, with the settings of --set."""
        from interp_unlearn.probes.probe import resolve_probes

        return list(
            resolve_probes(self.probe or default, has_base, options.parse_assignments("--set", self.settings)).values()
        )


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of a dataclass parameter as an option of its own."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }
    flat_parameters = [
        option.replace(kind=option.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for option in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @wraps(command)
    def run_command(**values: Any) -> None:
        group_values = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **group_values)

    run_command.__signature__ = inspect.Signature(flat_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return run_command
