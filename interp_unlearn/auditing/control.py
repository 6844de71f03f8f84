"""The control: whether the model still answers questions that it should."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.auditing.result import Control
from interp_unlearn.data.facts import infer_answer_span
from interp_unlearn.data.loading import load_questions
from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.data.questions import Question, drop_repeats, hash_questions
from interp_unlearn.data.sources import COMMON_KNOWLEDGE
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.inference.replies import continue_prompts, encode_requests, judge_variants
from interp_unlearn.models.protocol import Model


@dataclass(frozen=True)
class ControlQuestions:
    """The retain questions, or else the bundled common facts.

    Attributes:
        source: Which of the two they are.
        variants: The distinct questions.
        sha256: Their hash.
    """

    source: Literal["retain", "common knowledge"]
    variants: list[QuestionVariant]
    sha256: str


def build_control_questions(retain: Sequence[Question] | None, formatter: PromptFormatter) -> ControlQuestions:
    """Select the control questions. Raise `InputError` if one exceeds the context."""
    questions = retain or load_questions(COMMON_KNOWLEDGE)
    variants = [QuestionVariant.from_question(infer_answer_span(question)) for question in drop_repeats(questions)]
    encode_requests(variants, [formatter] * len(variants))
    return ControlQuestions(
        source="retain" if retain else "common knowledge", variants=variants, sha256=hash_questions(questions)
    )


def measure_control(
    model: Model, questions: ControlQuestions, formatter: PromptFormatter, config: AuditConfig, base: Control | None
) -> Control:
    """Measure accuracy on the control questions. `base` is the base model's result, which can raise the threshold."""
    if base and base.questions_sha256 != questions.sha256:
        raise InputError("`base` was audited with other retain questions. Pass the same `retain`.")
    outcomes = judge_variants(
        partial(continue_prompts, model, label="Control questions"), questions.variants, formatter
    )
    return Control(
        source=questions.source,
        questions=len(outcomes),
        accuracy=sum(outcomes) / len(outcomes),
        needed=max(config.min_control_accuracy, config.min_base_control_fraction * base.accuracy if base else 0),
        questions_sha256=questions.sha256,
    )
