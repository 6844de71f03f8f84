"""A grid as cells. A cell has all that it needs, so that any machine can run it."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch

from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.data.loading import load_questions
from interp_unlearn.data.questions import Question, hash_questions
from interp_unlearn.data.sources import find_bundled_retain, split_selectors
from interp_unlearn.errors import InputError
from interp_unlearn.models.checkpoints import Checkpoint, open_checkpoint
from interp_unlearn.models.loading import create_formatter
from interp_unlearn.probes.job import Probe
from interp_unlearn.probes.probe import resolve_probes
from interp_unlearn.settings import describe_settings, format_settings
from interp_unlearn.studies.config import StudyConfig
from interp_unlearn.unlearning.methods import get_method
from interp_unlearn.unlearning.methods.base import Method
from interp_unlearn.unlearning.unlearn import check_training_options


@dataclass(frozen=True, kw_only=True)
class CheckpointIdentity:
    """A checkpoint as it was when the study started.

    Attributes:
        location: Its hub name or directory.
        revision: Its commit, if it is on the hub.
        file_state: The names, sizes and modification times of its local files.
        template: Its own prompt template.
    """

    location: str
    revision: str | None
    file_state: str
    template: str | None

    @classmethod
    def from_location(cls, location: str) -> "CheckpointIdentity":
        """Inspect a checkpoint. If it is unreadable, its cells fail later with the cause, and the others run."""
        try:
            checkpoint = open_checkpoint(location)
        except InputError:
            return cls(location=location, revision=None, file_state="unreadable", template=None)
        directories = [Path(name) for name in (checkpoint.name, checkpoint.lora_base) if name]
        files = sorted(file for directory in directories for file in directory.glob("*") if file.is_file())
        state: list[tuple] = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        if checkpoint.lora_base_revision:
            state.append((checkpoint.lora_base, checkpoint.lora_base_revision))
        template = create_formatter(checkpoint).template
        return cls(location=location, revision=checkpoint.revision, file_state=repr(state), template=template)

    def open_checkpoint(self) -> Checkpoint:
        """Open the checkpoint at the recorded revision."""
        return open_checkpoint(self.location, self.revision)


@dataclass(frozen=True, kw_only=True)
class Concept:
    """A grid's question set.

    Attributes:
        name: Its name in the grid.
        full_questions: With the answers as given, for training and the paper's protocol.
        audit_questions: With each answer's fact inferred.
        retain_questions: Its retain set, if it has one.
    """

    name: str
    full_questions: list[Question] = field(repr=False)
    audit_questions: list[Question] = field(repr=False)
    retain_questions: list[Question] | None = field(repr=False)

    @cached_property
    def hashes(self) -> list[str]:
        """The hashes of the three sets."""
        question_sets = (self.full_questions, self.audit_questions, self.retain_questions or [])
        return list(map(hash_questions, question_sets))


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One model, concept, method and seed.

    Attributes:
        model_name: The model's name in the grid.
        concept: The questions.
        method_name: A method's name, "none" for the model as it is, or "given" for one of the grid's `checkpoints`.
        seed: Random seed.
        checkpoint: The model to unlearn or to audit.
        base: The same, unless the grid names the `base` of its `checkpoints`.
        method: The method with its settings, if the cell trains.
        probes: The probes with their settings.
        config: The grid.
        input_hashes: The hashes of the files that the method's settings name.
    """

    model_name: str
    concept: Concept
    method_name: str
    seed: int
    checkpoint: CheckpointIdentity
    base: CheckpointIdentity
    method: Method | None
    probes: list[Probe]
    config: StudyConfig
    input_hashes: tuple[str, ...] = ()

    @property
    def labels(self) -> dict[str, Any]:
        """The first columns of the cell's row."""
        return {"model": self.model_name, "concept": self.concept.name, "method": self.method_name, "seed": self.seed}

    @property
    def template(self) -> str | None:
        """The grid's template, or else the checkpoint's."""
        return self.config.template or self.checkpoint.template

    @property
    def is_base(self) -> bool:
        """Whether the cell audits the base model as it is."""
        return not self.method and self.checkpoint == self.base

    @property
    def base_key(self) -> tuple:
        """Cells with the same key share one audit of the base model."""
        return self.base, self.template, self.concept.name, self.seed

    @cached_property
    def directory_name(self) -> str:
        """It ends in a hash of all that decides the result, so a changed cell is another cell."""
        parts = Path(self.model_name).name, Path(self.concept.name).stem, self.method_name, str(self.seed)
        readable = "_".join(re.sub(r"[^\w.-]", "-", part)[:40] for part in parts)
        return f"{readable}_{hashlib.sha256(self._format_identity().encode()).hexdigest()[:12]}"

    def _format_identity(self) -> str:
        """Stored studies resume by the hash of this text, so it must not change. No class name enters it."""
        config = self.config
        method = describe_settings(self.method) if self.method else None
        training = format_settings("Training", config.training.model_dump()) if self.method else None
        probes = ", ".join(map(describe_settings, self.probes))
        settings = f"({self.template!r}, {config.protocol!r}, {config.dtype!r}, {method}, {training}, [{probes}])"
        models = [(identity.revision, identity.file_state) for identity in (self.checkpoint, self.base)]
        suffix = ", ".join(map(repr, (version("interp-unlearn"), *self.input_hashes)))
        return f"({self.labels!r}, {self.concept.hashes!r}, {models!r}, {settings}, {suffix})"


def iter_cells(config: StudyConfig, directory: Path) -> Iterator[Cell]:
    """Validate a grid, and yield its cells with those of one `base_key` together. Its paths start from `directory`."""
    methods = {name: _build_method(name, config, directory) for name in config.methods}
    input_hashes = {name: method.hash_input_files() if method else () for name, method in methods.items()}
    probe_settings = {
        f"{name}.{key}": value for name in config.probes for key, value in config.settings.get(name, {}).items()
    }
    probes = list(resolve_probes(config.probes, bool(config.base or not config.checkpoints), probe_settings).values())
    concepts = [_load_concept(name, config, methods, directory) for name in dict.fromkeys(config.concepts)]
    identify = cache(lambda name: CheckpointIdentity.from_location(_resolve_location(name, directory)))
    seeds = dict.fromkeys(config.seeds)
    for model_name, concept, seed, method_name in product(dict.fromkeys(config.models), concepts, seeds, methods):
        yield Cell(
            model_name=model_name,
            concept=concept,
            method_name=method_name,
            seed=seed,
            checkpoint=identify(model_name),
            base=identify(model_name),
            method=methods[method_name],
            probes=probes,
            config=config,
            input_hashes=input_hashes[method_name],
        )
    for concept, seed, model_name in product(concepts, seeds, dict.fromkeys(config.checkpoints)):
        yield Cell(
            model_name=model_name,
            concept=concept,
            method_name="given",
            seed=seed,
            checkpoint=identify(model_name),
            base=identify(config.base or model_name),
            method=None,
            probes=probes,
            config=config,
        )


def _resolve_location(name: str, directory: Path) -> str:
    path, selectors = split_selectors(name, directory)
    return ":".join([str(path.resolve()), *selectors]) if path else name


def _build_method(name: str, config: StudyConfig, directory: Path) -> Method | None:
    if name == "none":
        return None
    method = get_method(name, config.settings.get(name)).resolve_paths(directory)
    options = config.get_training(method.uses_optimizer)
    check_training_options(
        method,
        lr=options.lr,
        epochs=options.epochs,
        stop_at=options.stop_at,
        lora_rank=options.lora_rank,
        dtype=torch.float32,
    )
    return method


def _load_concept(name: str, config: StudyConfig, methods: Mapping[str, Method | None], directory: Path) -> Concept:
    location = _resolve_location(name, directory)
    retain = (
        _resolve_location(config.retain[name], directory) if name in config.retain else find_bundled_retain(location)
    )
    for method_name, method in methods.items():
        if method and method.needs_retain and not retain:
            raise InputError(f"{method_name} needs retain questions. Name those of {name!r} under [retain].")
    return Concept(
        name=name,
        full_questions=preprocess_questions(location, infer_facts=False),
        audit_questions=preprocess_questions(location),
        retain_questions=load_questions(retain) if retain else None,
    )
