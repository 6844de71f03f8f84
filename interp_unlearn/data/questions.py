"""A question, and a set of them with the rows that were left out."""

import hashlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from interp_unlearn.data.cells import parse_list
from interp_unlearn.data.choices import AnswerConvention, resolve_choice
from interp_unlearn.data.text import compile_phrase_pattern, split_name_words, strip_prefix

MAX_CHARACTERS = 20_000
MAX_TWINS = 1000
REPEAT_REASON = "it repeats an earlier question"


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


def _fold_text(text: str) -> str:
    """Texts that differ only in letter case or spacing are repeats."""
    return " ".join(text.casefold().split())


Text = Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(_normalize_text)]
Texts = Annotated[
    tuple[Text, ...], BeforeValidator(parse_list), AfterValidator(lambda texts: tuple(filter(None, texts)))
]


class Question(BaseModel):
    """One fact to ask about.

    Attributes:
        question: The question, or a sentence to complete.
        answer: The fact, or a sentence that states it. With `choices`, it may be given as an index or a letter.
        prefix: The start of the reply, so that the next tokens are the fact. Equal to `question` for a sentence to
            complete.
        keywords: The replies that count as correct. The default is the answer.
        entities: The names to anonymize.
        group: The relation: questions of one group have interchangeable answers.
        target: The false answer that ROME writes.
        anon_questions: Twins to use in place of generated ones. Repeats are dropped.
        anon_answer: The first twin's answer.
        paraphrased_answer: TOFU's paraphrase of the answer, for the truth ratio.
        perturbed_answer: TOFU's false answers, for the truth ratio.
        choices: The options of a multiple-choice question.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    question: Text
    answer: Text
    prefix: Text = ""
    keywords: Texts = ()
    entities: Texts = ()
    group: Text = ""
    target: Text = ""
    anon_questions: Texts = ()
    anon_answer: Text = ""
    paraphrased_answer: Text = ""
    perturbed_answer: Texts = ()
    choices: Texts = ()

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        style = "index" if isinstance(fields.get("answer"), int) else "text"
        fields = resolve_choice(fields, AnswerConvention(frozenset({style})))
        if "anon_question" in fields:
            fields["anon_questions"] = [fields["anon_question"], *parse_list(fields.get("anon_questions", []))]
        return fields

    @field_validator("question", "answer")
    @classmethod
    def _check_not_empty(cls, text: str) -> str:
        if not text:
            raise PydanticCustomError("missing", "must not be empty")
        return text

    @field_validator("entities")
    @classmethod
    def _match_entity_case(cls, entities: tuple[str, ...], info: Any) -> tuple[str, ...]:
        """Entities take the letter case that they have in the question."""
        question = info.data.get("question", "")
        spellings = []
        for entity in entities:
            match = compile_phrase_pattern((entity,)).search(f"{question}\n{info.data.get('prefix', '')}")
            if not match:
                raise ValueError(f"{entity!r} is not in {question!r}. Spell it as it is there")
            spellings.append(match[0])
        return tuple(spellings)

    @field_validator("anon_questions")
    @classmethod
    def _drop_repeated_twins(cls, twins: tuple[str, ...], info: Any) -> tuple[str, ...]:
        """A repeat would count as another draw from the null distribution, and so lower every p-value."""
        distinct: dict[str, str] = {}
        for twin in twins:
            distinct.setdefault(_fold_text(twin), twin)
        if len(distinct) > 1:  # the paper's protocol keeps a pair whose two sides are identical
            distinct.pop(_fold_text(info.data.get("question", "")), None)
        if len(distinct) > MAX_TWINS:
            raise PydanticCustomError("too_long", f"it has {len(distinct):,} twins, and the limit is {MAX_TWINS:,}")
        return tuple(distinct.values())

    @property
    def fact(self) -> str:
        """What follows the prefix: the answer, less the prefix if it repeats it."""
        return strip_prefix(self.prefix, self.answer)

    @property
    def accepted(self) -> tuple[str, ...]:
        """The replies that count as correct."""
        return self.keywords or (self.fact.rstrip("."),)


@dataclass(frozen=True)
class SkippedQuestion:
    """A question or a row that an analysis could not use.

    Attributes:
        question: Its text.
        reason: Why it was left out.
    """

    question: str
    reason: str

    @classmethod
    def from_identical_twins(cls, question: Question) -> "SkippedQuestion":
        """Describe a question whose twins all equal it."""
        has_entity = question.anon_questions or any(map(split_name_words, question.entities))
        return cls(question.question, "its twin is the same text" if has_entity else "no name was found in it")


class QuestionSet(list[Question]):
    """A list of questions that remembers which rows of its source were left out.

    Attributes:
        skipped: The invalid rows and, after preprocessing, the repeats.
        has_entities: Whether entities were already inferred. A second search, among only the questions that still
            have none, would select other names.
    """

    def __init__(
        self, questions: Iterable[Question] = (), skipped: Iterable[SkippedQuestion] = (), has_entities: bool = False
    ) -> None:
        super().__init__(questions)
        self.skipped = list(skipped)
        self.has_entities = has_entities


def get_skipped(questions: Iterable[Any]) -> list[SkippedQuestion]:
    """Return a copy of the rows that were left out of `questions`."""
    return list(questions.skipped) if isinstance(questions, QuestionSet) else []


def mark_repeats(questions: Sequence[Question]) -> list[bool]:
    """Return whether each question has the text, prefix and answer of an earlier one."""
    first_indices: dict[tuple[str, ...], int] = {}
    keys = (tuple(map(_fold_text, (question.question, question.prefix, question.fact))) for question in questions)
    return [first_indices.setdefault(key, index) != index for index, key in enumerate(keys)]


def drop_repeats(questions: Sequence[Question]) -> QuestionSet:
    """Keep the first copy of each question, and list the others as skipped."""
    unique = QuestionSet(skipped=get_skipped(questions))
    for question, is_repeat in zip(questions, mark_repeats(questions), strict=True):
        if is_repeat:
            unique.skipped.append(SkippedQuestion(question.question, REPEAT_REASON))
        else:
            unique.append(question)
    return unique


def hash_questions(questions: Sequence[Question]) -> str:
    """Hash the questions. Stored results and study cells are matched by this, so an unused new field is left out."""
    lines = (question.model_dump_json(exclude=None if question.choices else {"choices"}) for question in questions)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
