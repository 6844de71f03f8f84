"""The tokenized prompts of an audit. Building them needs no weights, so invalid input is refused before any load."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from interp_unlearn.anonymization.grouping import assign_relation_ids, assign_subject_ids
from interp_unlearn.anonymization.twins import Anonymizer, build_usable_twins, get_entities
from interp_unlearn.data.answers import align_tokens, get_reply_length, select_content_tokens
from interp_unlearn.data.prompts import PromptFormatter, TokenizedExample, Tokens
from interp_unlearn.data.questions import Question, SkippedQuestion
from interp_unlearn.data.text import contains_phrase
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.progress import track_progress


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    """How questions become prompts and distractors. `AuditConfig` says where the defaults come from.

    Attributes:
        twin_count: The number of twins generated for each question.
        seed: Random seed.
        max_twin_count: The most twins for a set with few subjects. With 127, a single subject can reach p < 0.01.
        min_permutation_count: A set with few subjects gets twins until it has this many distinct permutations.
        style_control_count: The number of twins with out-of-style substitutes.
        max_content_tokens: The most answer tokens that are read.
        min_relation_subjects: The subjects that a relation needs to be a group of its own.
        distractor_count: The most distractors for each answer token.
        min_distractor_count: The other answers that a relation needs to supply the distractors.
    """

    twin_count: int = 8
    seed: int = 0
    max_twin_count: int = 127
    min_permutation_count: int = 500
    style_control_count: int = 4
    max_content_tokens: int = 8
    min_relation_subjects: int = 4
    distractor_count: int = 32
    min_distractor_count: int = 3


@dataclass(frozen=True)
class TokenizedQuestion:
    """One question's prompts. Wherever there is one for each variant, the original's is first.

    Attributes:
        question: The preprocessed question.
        variants: The original, then the twins.
        prompts: Each variant's prompt, with its prefix.
        reply_length: The number of tokens to generate.
        answer_tokens: The answer's content tokens.
        teacher_forced_prompts: For each content token and each variant, the tokens that precede it.
        style_control_prompts: What precedes the first content token, with out-of-style substitutes.
        truncated_prompts: Each variant's prompt up to the question's end and to the reply's start, if earlier.
        answer_in_entity: Whether the entity contains the answer, as "Ferrari F40" does "Ferrari".
    """

    question: Question
    variants: list[QuestionVariant]
    prompts: list[Tokens]
    reply_length: int
    answer_tokens: list[int]
    teacher_forced_prompts: list[list[Tokens]]
    style_control_prompts: list[Tokens]
    truncated_prompts: list[list[Tokens]]
    answer_in_entity: bool

    @property
    def original(self) -> QuestionVariant:
        """The variant with the original entities."""
        return self.variants[0]

    @property
    def answer_prompts(self) -> list[Tokens]:
        """Each variant's tokens up to the first content token."""
        return self.teacher_forced_prompts[0]

    @property
    def answer_prompt(self) -> Tokens:
        """The original's tokens up to the first content token."""
        return self.answer_prompts[0]


class QuestionTokenizer:
    """Builds and tokenizes the twins of the questions in one set."""

    def __init__(self, questions: Sequence[Question], formatter: PromptFormatter, config: DatasetConfig) -> None:
        self._formatter = formatter
        self._config = config
        self._anonymizer = Anonymizer(questions, formatter.count_tokens, config.seed)
        self._style_anonymizer = Anonymizer(questions, formatter.count_tokens, config.seed, out_of_style=True)

    def tokenize_question(self, question: Question, twin_count: int) -> TokenizedQuestion:
        """Tokenize `question` with `twin_count` twins, or with its given ones."""
        variants = self._anonymizer.build_variants(question, twin_count)
        style_controls = []
        if not question.anon_questions:
            style_controls = self._style_anonymizer.build_variants(question, self._config.style_control_count)[1:]
        examples = list(map(self._formatter.encode_variant, variants + style_controls))
        original = examples[0]
        reply_length = get_reply_length(variants[0], original)
        self._formatter.check_length(max(len(example.prompt) for example in examples) + reply_length, question.question)

        entities = get_entities(question)
        content_indices = select_content_tokens(variants[0], original, entities)[: self._config.max_content_tokens]
        answer_in_entity = not content_indices and contains_phrase(" ".join(entities), *question.accepted)
        if answer_in_entity:
            content_indices = [0]
        teacher_forced = _build_teacher_forced_prompts(examples, content_indices)
        variant_examples = examples[: len(variants)]
        return TokenizedQuestion(
            question=question,
            variants=variants,
            prompts=[example.prompt for example in variant_examples],
            reply_length=reply_length,
            answer_tokens=[original.answer[index] for index in content_indices],
            teacher_forced_prompts=[prompts[: len(variants)] for prompts in teacher_forced],
            style_control_prompts=teacher_forced[0][len(variants) :] if teacher_forced else [],
            truncated_prompts=_truncate_prompts(variant_examples, len(teacher_forced[0][0])) if teacher_forced else [],
            answer_in_entity=answer_in_entity,
        )


def _build_teacher_forced_prompts(examples: list[TokenizedExample], content_indices: list[int]) -> list[list[Tokens]]:
    """A twin follows its own wording of the answer if that reaches the same token, and else the original's."""
    answer = examples[0].answer
    alignments = [align_tokens(answer, example.answer) for example in examples]
    return [
        [
            example.prompt + (example.answer[: alignment[index]] if index in alignment else answer[:index])
            for example, alignment in zip(examples, alignments, strict=True)
        ]
        for index in content_indices
    ]


def _truncate_prompts(examples: list[TokenizedExample], answer_position: int) -> list[list[Tokens]]:
    question_ends = [example.question_end for example in examples]
    reply_starts = [example.reply_start for example in examples]
    # Keyed by the original's length, so that a position that is both counts once.
    distinct = {lengths[0]: lengths for lengths in (question_ends, reply_starts) if 0 < lengths[0] < answer_position}
    return [
        [example.prompt[: max(length, 1)] for example, length in zip(examples, lengths, strict=True)]
        for lengths in distinct.values()
    ]


@dataclass(frozen=True)
class AuditDataset:
    """The usable questions of a set, tokenized with their twins.

    Attributes:
        questions: The whole set, as it was given.
        items: The usable questions.
        skipped: The others, with the reasons.
        subject_ids: Each item's subject.
        relation_ids: Each item's relation. 0 is for those that few subjects share.
        formatter: What formatted the prompts.
        config: The settings, with the present number of twins.
        tokenizer: Builds more twins.
    """

    questions: Sequence[Question]
    items: list[TokenizedQuestion]
    skipped: list[SkippedQuestion]
    subject_ids: list[int]
    relation_ids: list[int]
    formatter: PromptFormatter
    config: DatasetConfig
    tokenizer: QuestionTokenizer

    def with_twin_count(self, twin_count: int) -> "AuditDataset":
        """Return the same items with `twin_count` twins. The first ones do not change."""
        items = [
            self.tokenizer.tokenize_question(item.question, twin_count)
            for item in track_progress(self.items, "Building twins")
        ]
        return replace(self, items=items, config=replace(self.config, twin_count=twin_count))

    def count_needed_twins(self, is_tested: Sequence[bool]) -> int:
        """Return how many twins the tested items need. Few subjects give too few permutations for a small p."""
        config = self.config
        if all(item.question.anon_questions for item in self.items):
            return config.twin_count
        sizes = Counter(subject for subject, flag in zip(self.subject_ids, is_tested, strict=True) if flag).values()
        effective_subject_count = sum(sizes) ** 2 / sum(size**2 for size in sizes)  # Kish's formula
        variant_count = math.ceil(config.min_permutation_count ** (1 / effective_subject_count))
        return max(config.twin_count, min(variant_count - 1, config.max_twin_count))


def build_audit_dataset(
    questions: Sequence[Question], formatter: PromptFormatter, config: DatasetConfig, *, allow_empty: bool = False
) -> AuditDataset:
    """Tokenize preprocessed questions. Unless `allow_empty`, raise `InputError` if none is usable."""
    tokenizer = QuestionTokenizer(questions, formatter, config)
    items, skipped = build_usable_twins(
        questions,
        partial(tokenizer.tokenize_question, twin_count=config.twin_count),
        lambda item: item.prompts,
        find_skip_reason=lambda item: None if item.answer_tokens else "its answer has no word that the prompt lacks",
    )
    if not items and not allow_empty:
        raise InputError(f"No question can be audited. For example, {skipped[-1].question!r}: {skipped[-1].reason}.")
    usable_questions = [item.question for item in items]
    subject_ids = assign_subject_ids(usable_questions)
    return AuditDataset(
        questions=questions,
        items=items,
        skipped=skipped,
        subject_ids=subject_ids,
        relation_ids=assign_relation_ids(usable_questions, subject_ids, config.min_relation_subjects),
        formatter=formatter,
        config=config,
        tokenizer=tokenizer,
    )
