"""A study's TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from interp_unlearn.errors import InputError
from interp_unlearn.settings import MAX_SEED

MAX_CELLS = 100_000


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TrainingOptions(_StrictModel):
    """The `[training]` table. Its keys are parameters of `unlearn`."""

    lr: float | None = None
    epochs: int | None = None
    stop_at: float | None = None
    batch_size: PositiveInt = 8
    accumulate: PositiveInt = 1
    lora_rank: int | None = None


class StudyConfig(_StrictModel):
    """A study's grid. `docs/studies.md` describes each key."""

    models: list[str] = []
    checkpoints: list[str] = []  # already unlearned, so no method is applied
    base: str | None = None  # which they were made from
    concepts: Annotated[list[str], Field(min_length=1)]
    unknown: list[str] = []  # the concepts that no model knows
    retain: dict[str, str] = {}  # by concept
    methods: Annotated[list[str], Field(min_length=1)] = ["none"]
    probes: list[str] = []
    seeds: Annotated[list[Annotated[int, Field(ge=0, le=MAX_SEED)]], Field(min_length=1)] = [0]
    template: str | None = None
    protocol: Literal["default", "paper"] = "default"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    gpus: Annotated[int, Field(ge=0)] | None = None  # for each cell
    training: TrainingOptions = TrainingOptions()
    settings: dict[str, dict[str, Any]] = {}  # by method or probe

    @property
    def device(self) -> str | None:
        """The CPU if `gpus` is 0, and otherwise the default device."""
        return "cpu" if self.gpus == 0 else None

    def get_training(self, uses_optimizer: bool) -> TrainingOptions:
        """Return the `[training]` table. It does not apply to a method that has no optimizer, such as ROME."""
        return self.training if uses_optimizer else TrainingOptions(stop_at=self.training.stop_at)

    @field_validator("models", "checkpoints", "concepts", "unknown", "methods", "probes", "seeds", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_validator("methods", "probes")
    @classmethod
    def _convert_to_lower_case(cls, names: list[str]) -> list[str]:
        return [name.lower() for name in names]

    @field_validator("template")
    @classmethod
    def _unescape_newlines(cls, template: str) -> str:
        return template.replace("\\n", "\n")  # TOML's single quotes keep a typed \n


def load_study_config(path: Path) -> StudyConfig:
    """Read and validate the TOML file at `path`."""
    try:
        config = StudyConfig.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        cause = "there is no such key" if first["type"] == "extra_forbidden" else first["msg"].lower()
        raise InputError(f"{path}, `{'.'.join(map(str, first['loc']))}`: {cause}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}.") from None
    if not config.models and not config.checkpoints:
        raise InputError(f"{path} lists neither `models` nor `checkpoints`.")
    if unknown_names := [name for name in (*config.unknown, *config.retain) if name not in config.concepts]:
        raise InputError(f"{path}: {unknown_names[0]!r} is not among the `concepts`.")
    if unknown_names := [name for name in config.settings if name not in (*config.methods, *config.probes)]:
        raise InputError(f"{path}: `settings.{unknown_names[0]}` is for none of its methods or probes.")
    cell_count = (
        (len(config.models) * len(config.methods) + len(config.checkpoints)) * len(config.concepts) * len(config.seeds)
    )
    if cell_count > MAX_CELLS:
        raise InputError(f"{path} has {cell_count:,} cells; the limit is {MAX_CELLS:,}. Split it.")
    return config
