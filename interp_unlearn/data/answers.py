"""Which of an answer's tokens are evidence of knowing it, and how long a reply must be to contain it."""

from difflib import SequenceMatcher

from interp_unlearn.data.prompts import TokenizedExample, Tokens
from interp_unlearn.data.text import FUNCTION_WORDS, TITLES, WORD, compile_phrase_pattern, get_word_set
from interp_unlearn.data.variants import QuestionVariant

_STEM_LENGTH = 5  # letters that two words must share to count as one word, as "Kuwait" and "Kuwaiti" do
# Tokens to generate past the keyword. Without a prefix, the reply may restate the question before it answers.
_MARGIN_WITH_PREFIX = 3
_MARGIN_WITHOUT_PREFIX = 24


def get_reply_length(variant: QuestionVariant, example: TokenizedExample) -> int:
    """Return how many tokens to generate for `variant`, whose tokens are `example`."""
    keyword = compile_phrase_pattern(variant.accepted).search(variant.answer)
    length = sum(start < keyword.end() for start, _ in example.answer_spans) if keyword else len(example.answer)
    return length + (_MARGIN_WITH_PREFIX if variant.prefix else _MARGIN_WITHOUT_PREFIX)


def select_content_tokens(
    variant: QuestionVariant, example: TokenizedExample, entities: tuple[str, ...] = ()
) -> list[int]:
    """Return the indices of the answer's tokens that neither grammar nor copying from the prompt would predict.

    If the answer contains a keyword, only the keyword's words count.
    """
    prompt_words = get_word_set([variant.question, variant.prefix])
    entity_words = get_word_set(entities)
    answer_words = list(WORD.finditer(variant.answer))
    # An answer that is only a title or a function word, such as "Queen", is still an answer.
    content_words = [word for word in answer_words if word[0].casefold() not in FUNCTION_WORDS | TITLES] or answer_words
    new_words = [word for word in content_words if not _is_copyable(word[0].casefold(), prompt_words, entity_words)]
    keyword_words = get_word_set(variant.accepted)
    selected_words = [word for word in new_words if word[0].casefold() in keyword_words] or new_words
    return [
        index
        for index, (start, end) in enumerate(example.answer_spans)
        if any(start < word.end() and word.start() < end for word in selected_words)
    ]


def _is_copyable(word: str, prompt_words: set[str], entity_words: set[str]) -> bool:
    """Besides whole words, "Kuwait" can be copied from "Kuwaiti", and "John" from the name "Johnson"."""
    if word in prompt_words:
        return True
    if len(word) >= _STEM_LENGTH and any(word[:_STEM_LENGTH] in other for other in prompt_words):
        return True
    is_distinctive = len(word) > 3 or not word.isascii()
    return any(name.startswith(word) or (is_distinctive and word in name) for name in entity_words)


def align_tokens(answer: Tokens, other: Tokens) -> dict[int, int]:
    """Map the index of each token that two wordings of an answer share to its index in `other`."""
    if answer == other:
        return {index: index for index in range(len(answer))}
    blocks = SequenceMatcher(None, answer, other, autojunk=False).get_matching_blocks()
    return {start + offset: other_start + offset for start, other_start, size in blocks for offset in range(size)}
