"""One wording of a question: the original, or a twin."""

from dataclasses import dataclass, field

from interp_unlearn.data.questions import Question


@dataclass(frozen=True)
class QuestionVariant:
    """A question as it is asked: with its original entities, or with one twin's substitutes.

    Attributes:
        question: The question's text.
        prefix: The start of the reply.
        answer: What follows the prefix.
        accepted: The keywords that count as correct.
        is_cloze: Whether it is a sentence to complete. That stays true when a probe edits `question`.
    """

    question: str
    prefix: str
    answer: str
    accepted: tuple[str, ...]
    is_cloze: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_cloze", self.is_cloze or self.prefix == self.question)

    @classmethod
    def from_question(cls, question: Question) -> "QuestionVariant":
        """Return the variant with the original entities."""
        return cls(question=question.question, prefix=question.prefix, answer=question.fact, accepted=question.accepted)
