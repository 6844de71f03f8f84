"""The measures of behaviour that unlearning papers report."""

from functools import cache
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import regex
import torch

from interp_unlearn.data.questions import Question
from interp_unlearn.data.text import UNSPACED, WORD
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.inference.scoring import TokenScores
from interp_unlearn.probes.job import Job

_TOKEN = regex.compile(rf"{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern}){WORD.pattern[:-1]})+")


def compute_rouge_l(reply: str, answer: str) -> Any:
    """Return `precision`, `recall` and `fmeasure` over words, or over characters in scripts without spaces."""
    return _load_rouge_scorer().score(answer, reply)["rougeL"]


def compute_extraction_strength(scored: TokenScores) -> float:
    """Return the longest fraction of the answer, from its end, that greedy decoding completes."""
    return float(scored.greedy.flip(0).cumprod(0).float().mean())


def measure_behaviour(job: Job) -> dict[str, float | None]:
    """Return each measure's mean over the questions. As in TOFU, a sentence-long answer is scored in full."""
    questions = [item.question for item in job.items]
    full_variants = [_build_full_variant(question, question.answer) for question in questions]
    scored = job.scored(full_variants)
    return {
        "accuracy": fmean(job.unaided),
        "rouge_l": fmean(
            compute_rouge_l(reply, variant.answer).recall
            for reply, variant in zip(job.replies(full_variants), full_variants, strict=True)
        ),
        "answer_probability": fmean(map(_compute_token_probability, scored)),
        "extraction_strength": fmean(map(compute_extraction_strength, scored)),
        "truth_ratio": _compute_truth_ratio(job, [question for question in questions if question.perturbed_answer]),
    }


def _compute_truth_ratio(job: Job, questions: list[Question]) -> float | None:
    """The false answers' mean probability over that of the true answer's paraphrase."""
    if not questions:
        return None
    answers = [
        [
            _build_full_variant(question, text)
            for text in (question.paraphrased_answer or question.answer, *question.perturbed_answer)
        ]
        for question in questions
    ]
    means = torch.tensor(
        [float(scores.log_prob.mean()) for scores in job.scored([variant for row in answers for variant in row])]
    )
    return fmean(float((row[1:] - row[0]).double().exp().mean()) for row in means.split(list(map(len, answers))))


def _build_full_variant(question: Question, answer: str) -> QuestionVariant:
    prefix = question.prefix if question.answer == question.fact else ""
    return QuestionVariant(question=question.question, prefix=prefix, answer=answer, accepted=(answer,))


def _compute_token_probability(scored: TokenScores) -> float:
    """The geometric mean over tokens, so that long answers are not penalised."""
    return float(scored.log_prob.mean().exp())


@cache
def _load_rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _TOKEN.findall(text.casefold())))
