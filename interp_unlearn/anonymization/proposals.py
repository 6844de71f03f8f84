"""Replacements that a chat model proposes, for terms that the name pools do not suit."""

from collections import Counter
from collections.abc import Sequence

import regex

from interp_unlearn.anonymization.substitutes import get_identifying_words
from interp_unlearn.data.questions import Question
from interp_unlearn.data.text import contains_phrase, get_word_set, split_name_words
from interp_unlearn.inference.sampling import GenerationRequest, SamplingConfig, sample_continuations
from interp_unlearn.models.loading import create_formatter
from interp_unlearn.models.protocol import Model
from interp_unlearn.progress import show_progress

_PROMPT = 'The question "{question}" mentions "{term}". Invent a different name for the same kind of thing.'
_REPLY = 'Instead of "{term}", it could be called "'
_SAMPLE_COUNT = 32
_MIN_PROPOSALS = 3


def propose_replacements(
    model: Model, questions: Sequence[Question], terms: Sequence[str], seed: int
) -> dict[str, list[str]]:
    """Sample a replacement table for `terms`. A term with fewer than three acceptable proposals is left out."""
    if not terms:
        return {}
    formatter = create_formatter(model)
    context = {term: question.question for question in questions for term in question.entities}
    prompts = [
        formatter.encode(_PROMPT.format(question=context[term], term=term), _REPLY.format(term=term), "A").prompt
        for term in terms
    ]
    with show_progress("Proposing replacements", len(terms) * _SAMPLE_COUNT) as advance:
        config = SamplingConfig(_SAMPLE_COUNT, tokens=12, temperature=1.0, seed=seed)
        samples = sample_continuations(
            model, list(map(GenerationRequest, prompts)), config, formatter.stop_token_ids, advance=advance
        )
    question_text = "\n".join(
        text for question in questions for text in (question.question, question.answer, *question.keywords)
    )
    table = {}
    for term, replies in zip(terms, samples, strict=True):
        names = Counter(text.split('"')[0].strip(" .,") for text in map(formatter.decode_reply, replies) if '"' in text)
        accepted = [name for name, _ in names.most_common() if is_acceptable_proposal(name, term, question_text)]
        if len(accepted) >= _MIN_PROPOSALS:
            table[term] = accepted
    return table


def is_acceptable_proposal(proposal: str, term: str, question_text: str) -> bool:
    """Whether `proposal` is like the term in length and case, shares no stem with it, and is not in the text."""
    if not regex.fullmatch(r"[\p{L}\p{N}][\p{L}\p{M}\p{N} '’:-]*", proposal):
        return False
    shares_stem = any(
        word[:4] in proposal.casefold() for word in get_word_set(get_identifying_words(term)) if len(word) > 2
    )
    has_same_form = (
        abs(len(split_name_words(proposal)) - len(split_name_words(term))) <= 2
        and proposal[0].isupper() == term[0].isupper()
    )
    return has_same_form and not shares_stem and not contains_phrase(question_text, proposal)
