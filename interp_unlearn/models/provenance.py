"""What every stored result records about how it was made."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version

import torch

from interp_unlearn.data.questions import Question, hash_questions
from interp_unlearn.errors import InputError
from interp_unlearn.models.checkpoints import Checkpoint
from interp_unlearn.models.hooks import list_user_hooks
from interp_unlearn.models.loading import get_checkpoint
from interp_unlearn.models.protocol import Model

FORMAT_VERSION = 1
_PACKAGES = ("interp-unlearn", "transformer-lens", "transformers", "torch", "faker")
_get_version = cache(version)


@dataclass(frozen=True)
class Provenance:
    """How a result was computed. Every stored JSON file has these keys.

    Attributes:
        format_version: The version of the stored format.
        model: The hub name or the directory.
        revision: The commit of a hub model.
        dtype: The weights' dtype.
        template: The prompt template.
        seed: Random seed.
        questions_sha256: A hash of the preprocessed questions.
        versions: The versions of the packages that affect a result.
        user_hooks: The hook points at which the user's hooks were attached.
    """

    format_version: int
    model: str
    revision: str | None
    dtype: str
    template: str
    seed: int
    questions_sha256: str
    versions: dict[str, str]
    user_hooks: list[str] = field(default_factory=list)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, dtype: torch.dtype, template: str, seed: int, questions: Sequence[Question]
    ) -> "Provenance":
        """Describe a run on a checkpoint that is loaded in `dtype`."""
        return cls(
            format_version=FORMAT_VERSION,
            model=checkpoint.name,
            revision=checkpoint.revision,
            dtype=str(dtype).removeprefix("torch."),
            template=template,
            seed=seed,
            questions_sha256=hash_questions(questions),
            versions={package: _get_version(package) for package in _PACKAGES},
        )

    @classmethod
    def from_model(cls, model: Model, template: str, seed: int, questions: Sequence[Question]) -> "Provenance":
        """Describe a run on a loaded model, with the hooks that are attached to it now."""
        provenance = cls.from_checkpoint(
            get_checkpoint(model), next(model.parameters()).dtype, template, seed, questions
        )
        return replace(provenance, user_hooks=list_user_hooks(model))

    def check_comparable(self, base: "Provenance") -> None:
        """Raise `InputError` unless `base` was computed with the same questions, template and seed."""
        if base.questions_sha256 != self.questions_sha256:
            raise InputError("`base` was computed on other questions. Use the same questions.")
        for name, expected, actual in (("template", base.template, self.template), ("seed", base.seed, self.seed)):
            if expected != actual:
                raise InputError(f"`base` was computed with {name}={expected!r}, but this run has {name}={actual!r}.")
