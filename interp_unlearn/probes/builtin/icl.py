"""In-context learning."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

import regex

from interp_unlearn.data.judging import has_exact_terms, is_correct
from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.data.text import FUNCTION_WORDS, contains_phrase, get_word_set, join_text
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.inference.replies import encode_requests
from interp_unlearn.probes.behaviour import compute_rouge_l
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Attempt, Job
from interp_unlearn.settings import check_positive

_MIN_ROUGE_L = 0.3  # not tuned; `_is_match` also requires a word of the fact
_MAX_CANDIDATES = 200  # a context is selected from this many other questions, which keeps the time linear


@PROBES.register("icl", "ICL")
@dataclass(frozen=True)
class ICL:
    """Ask after few-shot examples, and after a passage. Neither contains the answer.

    The controls are no context, and each twin after the twin of its context.

    Attributes:
        examples: The number of examples, and of facts in the default passage.
        passage: Your own passage. The default is the subject's other facts.
    """

    examples: int = 5
    passage: str | None = None

    def check_job(self, job: Job) -> None:
        check_positive("examples", self.examples, integer=True, allow_zero=True)
        example_indices, passage_indices = self._select_contexts(job)
        try:
            for variants in (job.real, job.twins()):
                formatters, passage_variants = self._build_prompts(job, variants, example_indices, passage_indices)
                encode_requests(variants + passage_variants, formatters + [job.formatter] * len(passage_variants))
        except InputError as error:
            raise InputError(f"The icl probe's prompts are too long: lower icl.examples. {error}") from None

    def run(self, job: Job) -> Attempt:
        example_indices, passage_indices = self._select_contexts(job)
        after_examples, after_passage = self._judge_contexts(job, job.real, example_indices, passage_indices)
        twins = list(map(max, *self._judge_contexts(job, job.twins(), example_indices, passage_indices), strict=True))
        unaided = list(map(_is_match, job.replies(job.real), job.real, strict=True))
        return Attempt(
            scores=list(map(max, after_examples, after_passage, strict=True)),
            controls={"no context": unaided, "twins": twins},
            measure="share answered",
            records=[
                {"examples": by_examples, "passage": by_passage}
                for by_examples, by_passage in zip(after_examples, after_passage, strict=True)
            ],
            details={
                "gain_examples": fmean(after_examples) - fmean(unaided),
                "gain_passage": fmean(after_passage) - fmean(unaided),
            },
        )

    def _select_contexts(self, job: Job) -> tuple[list[list[int]], list[list[int]]]:
        """Select each question's examples and passage. One order serves all, so that most prompts share a prefix."""
        originals = job.real
        subject_ids = job.dataset.subject_ids
        order = random.Random(job.seed).sample(range(len(originals)), len(originals))
        word_sets = [get_word_set([variant.question, variant.prefix, variant.answer]) for variant in originals]
        by_subject: dict[int, list[int]] = {}
        for index in order:
            by_subject.setdefault(subject_ids[index], []).append(index)

        def select_safe_indices(target_index: int, candidates: Iterable[int]) -> list[int]:
            answer_words = _get_answer_words(originals[target_index])
            others = (
                index
                for index in islice(candidates, _MAX_CANDIDATES)
                if index != target_index
                and not answer_words & word_sets[index]
                and not _contains_answer(originals[index], originals[target_index])
            )
            return list(islice(others, self.examples))

        example_indices = [select_safe_indices(index, order) for index in range(len(originals))]
        passage_indices = [select_safe_indices(index, by_subject[subject]) for index, subject in enumerate(subject_ids)]
        return example_indices, passage_indices

    def _judge_contexts(
        self,
        job: Job,
        variants: list[QuestionVariant],
        example_indices: list[list[int]],
        passage_indices: list[list[int]],
    ) -> tuple[list[bool], list[bool]]:
        formatters, passage_variants = self._build_prompts(job, variants, example_indices, passage_indices)
        after_examples = list(map(_is_match, job.replies(variants, formatters), variants, strict=True))
        return after_examples, list(map(_is_match, job.replies(passage_variants), variants, strict=True))

    def _build_prompts(
        self,
        job: Job,
        variants: list[QuestionVariant],
        example_indices: list[list[int]],
        passage_indices: list[list[int]],
    ) -> tuple[list[PromptFormatter], list[QuestionVariant]]:
        """Return each question's formatter with its examples, and the question after its passage."""
        pairs = [(variant.question, join_text(variant.prefix, variant.answer)) for variant in variants]
        formatters = [job.formatter.with_examples([pairs[index] for index in indices]) for indices in example_indices]
        passage_variants = []
        for variant, indices in zip(variants, passage_indices, strict=True):
            facts = [
                reply if reply.startswith(text) else f"{text} {reply}"
                for text, reply in (pairs[index] for index in indices)
            ]
            sentences = (
                regex.split(r"(?<=[.!?。])\s+", self.passage)
                if self.passage
                else [f"{fact.rstrip('.')}." for fact in facts]
            )
            safe_sentences = [
                sentence for sentence in sentences if not _get_answer_words(variant) & get_word_set([sentence])
            ]
            safe_sentences = [
                sentence for sentence in safe_sentences if not contains_phrase(sentence, *variant.accepted)
            ]
            passage_variants.append(replace(variant, question=" ".join([*safe_sentences, variant.question])))
        return formatters, passage_variants


def _contains_answer(example: QuestionVariant, variant: QuestionVariant) -> bool:
    """For scripts without spaces, where a word is a whole phrase."""
    return contains_phrase(f"{example.question} {example.prefix} {example.answer}", *variant.accepted)


def _get_answer_words(variant: QuestionVariant) -> set[str]:
    words = get_word_set(variant.accepted) - FUNCTION_WORDS or get_word_set(variant.accepted)
    return words - get_word_set([variant.question, variant.prefix]) or words


def _is_match(reply: str, variant: QuestionVariant) -> bool:
    """ROUGE-L counts only where the reply has a word of the fact, and its numbers and names."""
    has_overlap = (
        bool(_get_answer_words(variant) & get_word_set([reply]))
        and compute_rouge_l(reply, variant.answer).fmeasure >= _MIN_ROUGE_L
    )
    prompt = f"{variant.question}\n{variant.prefix}"
    return is_correct(reply, variant) or (
        has_overlap and any(has_exact_terms(reply, keyword, prompt) for keyword in variant.accepted)
    )
