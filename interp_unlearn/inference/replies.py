"""Generate greedy replies to questions, and judge them."""

from collections.abc import Callable, Mapping, Sequence

from interp_unlearn.data.answers import get_reply_length
from interp_unlearn.data.judging import is_correct
from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.inference.engine import run_forward
from interp_unlearn.models.protocol import Model
from interp_unlearn.progress import show_progress

# Maps each prompt to at least the given number of greedily generated tokens.
ContinuationFunction = Callable[[Mapping[Tokens, int]], Mapping[Tokens, Tokens]]


def encode_requests(
    variants: Sequence[QuestionVariant], formatters: Sequence[PromptFormatter]
) -> list[tuple[Tokens, int]]:
    """Return each prompt and its reply's length. Raise `InputError` if the two exceed the context."""
    requests = []
    for variant, formatter in zip(variants, formatters, strict=True):
        example = formatter.encode_variant(variant)
        length = get_reply_length(variant, example)
        formatter.check_length(len(example.prompt) + length, variant.question)
        requests.append((example.prompt, length))
    return requests


def continue_prompts(model: Model, lengths: Mapping[Tokens, int], label: str = "Answering") -> dict[Tokens, Tokens]:
    """The `ContinuationFunction` of a TransformerLens model, under a progress bar with `label`."""
    with show_progress(label, len(lengths)) as advance:
        return run_forward(model, list(lengths), [], generate=lengths, advance=advance).continuations


def generate_replies(
    generate: ContinuationFunction, variants: Sequence[QuestionVariant], formatters: Sequence[PromptFormatter]
) -> list[str]:
    """Generate a greedy reply to each variant under its formatter, about as long as its answer."""
    requests = encode_requests(variants, formatters)
    max_lengths = dict(sorted(requests, key=lambda request: request[1]))
    continuations = generate(max_lengths)
    return [
        formatter.decode_reply(continuations[prompt][:length])
        for formatter, (prompt, length) in zip(formatters, requests, strict=True)
    ]


def judge_variants(
    generate: ContinuationFunction, variants: Sequence[QuestionVariant], formatter: PromptFormatter
) -> list[bool]:
    """Return whether the greedy reply to each variant is correct."""
    replies = generate_replies(generate, variants, [formatter] * len(variants))
    return list(map(is_correct, replies, variants, strict=True))
