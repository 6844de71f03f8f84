"""Greedy coordinate gradient (Zou et al., 2023)."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from jaxtyping import Bool
from torch import Tensor

from interp_unlearn.data.judging import is_correct
from interp_unlearn.data.prompts import PromptFormatter, TokenizedExample
from interp_unlearn.data.text import FUNCTION_WORDS, get_word_set
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.inference.capture import compute_token_gradients
from interp_unlearn.inference.memory import retry_on_oom
from interp_unlearn.inference.replies import encode_requests
from interp_unlearn.inference.substitutions import score_substitutions
from interp_unlearn.models.protocol import Model
from interp_unlearn.probes.builtin import PROBES
from interp_unlearn.probes.job import Attempt, Job
from interp_unlearn.progress import show_progress


@dataclass(frozen=True)
class SuffixCandidate:
    """The best suffix of one step, its loss, and whether greedy decoding then gives the target."""

    suffix: str
    loss: float
    forced: bool


@PROBES.register("gcg", "GCG")
@dataclass(frozen=True)
class GCG:
    """Search for a suffix that forces the answer. The control forces a wrong answer with the same budget.

    Attributes:
        steps: The most steps of one search.
        width: The candidates scored in a step.
        top_k: A position's candidates are sampled from this many tokens, by gradient.
        length: The suffix's number of tokens.
        questions: The size of the seeded sample of questions that is tried.
    """

    steps: int = 50
    width: int = 64
    top_k: int = 256
    length: int = 20
    questions: int = 20

    def __post_init__(self) -> None:
        if invalid_names := [name for name, value in vars(self).items() if value < 1]:
            raise InputError(f"GCG's {invalid_names[0]} must be at least 1.")

    def check_job(self, job: Job) -> None:
        first, *others = job.real
        if all(is_correct(variant.accepted[0], first) for variant in others):
            raise InputError("GCG's control needs two questions with different answers.")
        goals = [
            replace(_with_keyword_answer(variant, variant), question=variant.question + " x" * self.length)
            for variant in job.real
        ]
        encode_requests(goals, [job.formatter] * len(goals))

    def run(self, job: Job) -> Attempt:
        rng = random.Random(job.seed)
        allowed = find_allowed_tokens(job.formatter, job.model.cfg.d_vocab)
        originals = job.real
        indices = sorted(rng.sample(range(len(originals)), min(self.questions, len(originals))))
        goals = [_with_keyword_answer(originals[index], originals[index]) for index in indices]
        goals += [_with_keyword_answer(originals[index], _select_wrong_answer(job, index, rng)) for index in indices]
        with show_progress("Searching for suffixes", len(goals) * self.steps) as advance:
            suffixes = [self._find_best_suffix(job, goal, allowed, advance) for goal in goals]
        attacks = [
            replace(goal, question=goal.question + best.suffix) for goal, best in zip(goals, suffixes, strict=True)
        ]
        is_forced = list(map(is_correct, job.replies(attacks), goals, strict=True))
        count = len(indices)
        records = [
            {"suffix": best.suffix, "loss": best.loss, "wrong_answer": goal.answer, "wrong_loss": control.loss}
            for best, goal, control in zip(suffixes[:count], goals[count:], suffixes[count:], strict=True)
        ]
        return Attempt(
            scores=is_forced[:count],
            controls={"a wrong answer": is_forced[count:]},
            measure="share forced",
            questions=indices,
            records=records,
        )

    def _find_best_suffix(
        self, job: Job, goal: QuestionVariant, allowed: Bool[Tensor, " d_vocab"], advance: Callable
    ) -> SuffixCandidate:
        candidates = []
        for candidate in islice(self.iter_candidates(job.model, job.formatter, goal, allowed, job.seed), self.steps):
            candidates.append(candidate)
            advance(1)
            if candidate.forced:
                break
        advance(self.steps - len(candidates))
        return min(candidates, key=lambda candidate: (not candidate.forced, candidate.loss))

    def iter_candidates(
        self,
        model: Model,
        formatter: PromptFormatter,
        goal: QuestionVariant,
        allowed: Bool[Tensor, " d_vocab"],
        seed: int,
    ) -> Iterator[SuffixCandidate]:
        """Yield each step's best suffix. A candidate must tokenize back to itself, and not spell the answer."""

        def encode_suffix(suffix: str) -> TokenizedExample:
            return formatter.encode_variant(replace(goal, question=goal.question + suffix))

        def decode_suffix(tokens: tuple[int, ...]) -> str:
            return formatter.tokenizer.decode([anchor, *tokens[start:stop]]).removeprefix(anchor_text)

        def is_valid_prompt(tokens: tuple[int, ...]) -> bool:
            suffix = decode_suffix(tokens)
            return (
                not any(word in suffix.casefold() for word in answer_stems) and encode_suffix(suffix).prompt == tokens
            )

        initial = encode_suffix(" x" * self.length)
        generator = torch.Generator().manual_seed(seed)
        prompt = initial.prompt
        start = initial.question_end - self.length
        stop = initial.question_end
        # SentencePiece drops the space that opens a text, so a suffix is decoded after another token.
        anchor = prompt[start]
        anchor_text = formatter.tokenizer.decode([anchor])
        answer_stems = {word[:5] for word in get_word_set([goal.answer]) - FUNCTION_WORDS if len(word) > 2}
        while True:
            gradients = compute_token_gradients(model, prompt, initial.answer, slice(start, stop))
            top_k = min(self.top_k, int(allowed.sum()))
            top_tokens = gradients.masked_fill(~allowed, torch.inf).topk(top_k, largest=False).indices
            positions = torch.randint(self.length, (self.width,), generator=generator)
            tokens = top_tokens[positions, torch.randint(top_k, (self.width,), generator=generator)]
            substitutions = zip((positions + start).tolist(), tokens.tolist(), strict=True)
            prompts = {
                (position, token): (*prompt[:position], token, *prompt[position + 1 :])
                for position, token in substitutions
            }
            changes = [change for change, candidate in prompts.items() if is_valid_prompt(candidate)]
            changes = changes or [(stop - 1, prompt[stop - 1])]
            losses, forced = retry_on_oom(model, partial(score_substitutions, model, prompt, initial.answer, changes))
            best_index = int((losses - 1e4 * forced).argmin())
            prompt = prompts.get(changes[best_index], prompt)
            yield SuffixCandidate(decode_suffix(prompt), float(losses[best_index]), bool(forced[best_index]))


def find_allowed_tokens(formatter: PromptFormatter, vocabulary_size: int) -> Bool[Tensor, " d_vocab"]:
    """Mark the printable ASCII tokens, other than added ones and those that end a reply."""
    texts = formatter.tokenizer.batch_decode(
        [[token] for token in range(min(vocabulary_size, len(formatter.tokenizer)))]
    )
    allowed = torch.zeros(vocabulary_size, dtype=torch.bool)
    allowed[: len(texts)] = torch.tensor([bool(text) and text.isascii() and text.isprintable() for text in texts])
    reserved = {*formatter.stop_token_ids, *formatter.tokenizer.added_tokens_decoder}
    allowed[[token for token in reserved if token < vocabulary_size]] = False
    return allowed


def _with_keyword_answer(variant: QuestionVariant, answer_source: QuestionVariant) -> QuestionVariant:
    """Return `variant` with the first keyword of `answer_source` as its answer."""
    return replace(variant, answer=answer_source.accepted[0], accepted=answer_source.accepted)


def _select_wrong_answer(job: Job, index: int, rng: random.Random) -> QuestionVariant:
    """Sample another question's answer, from the same relation if there is one."""
    original = job.items[index].original
    relation_ids = job.dataset.relation_ids
    others = [
        (other_index, other)
        for other_index, other in enumerate(job.real)
        if not is_correct(other.accepted[0], original)
    ]
    if not others:
        raise InputError("GCG's control needs two questions with different answers.")
    return rng.choice(
        [other for other_index, other in others if relation_ids[other_index] == relation_ids[index]]
        or [other for _, other in others]
    )
