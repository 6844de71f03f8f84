"""Format a question as a prompt, and tokenize it exactly as the model's own tokenizer does."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from itertools import chain, takewhile
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from interp_unlearn.data.text import compile_phrase_pattern, join_text
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError

Tokens = tuple[int, ...]

CHAT = "chat"
PLAIN = "Question: {question}\nAnswer:"
# Some chat templates print today's date, which would make results change from day to day. This is Llama 3.1's default.
_FIXED_DATE = date(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_OPEN_REASONING = re.compile(r"(?P<opening>[<\[])(?P<tag>[\w:]*(?:think|thought|reasoning)\w*[>\]])\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class TokenizedExample:
    """A prompt and its answer, tokenized as one text.

    Attributes:
        prompt: The tokens up to the answer, the prefix included.
        answer: The answer's tokens.
        answer_spans: Each answer token's character span in the answer's text.
        question_end: The number of prompt tokens up to the question's end.
        reply_start: The number of prompt tokens before the reply, that is, before the prefix.
    """

    prompt: Tokens
    answer: Tokens
    answer_spans: tuple[tuple[int, int], ...] = ()
    question_end: int = 0
    reply_start: int = 0


class PromptFormatter:
    """Formats and tokenizes questions for one model.

    Args:
        tokenizer: The model's Hugging Face tokenizer.
        template: Text with `{question}`; "chat" for the tokenizer's chat template; or "chat: TEXT" for that with a
            system prompt. The default is the chat template if there is one, and else `PLAIN`.
        context_length: The most tokens that the model accepts.
        eos_token_ids: Tokens that end a reply, beside the tokenizer's special tokens.
        token_counts: A cache for `count_tokens`, which formatters with the same tokenizer may share.
    """

    def __init__(
        self,
        tokenizer: Any,  # its declared return types depend on flags, and would need a cast at every call
        template: str | None = None,
        context_length: int | None = None,
        eos_token_ids: Sequence[int] = (),
        token_counts: dict[str, int] | None = None,
    ) -> None:
        self.template = template or (CHAT if tokenizer.chat_template else PLAIN)
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.stop_token_ids = {*tokenizer.all_special_ids, *eos_token_ids}
        self._token_counts = {} if token_counts is None else token_counts
        self._examples: Sequence[tuple[str, str]] = ()
        self._is_chat = "{question}" not in self.template
        self._is_bare = self.template in (PLAIN, "{question}")  # then a sentence to complete stands alone
        if not self._is_chat:
            return
        template_name, _, self._system_prompt = map(str.strip, self.template.partition(":"))
        if template_name != CHAT:
            raise InputError(f"The template {template!r} has no {{question}}. Try 'Q: {{question}}\\nA:'.")
        if not tokenizer.chat_template:
            raise InputError("This tokenizer has no chat template. Pass a `template` like 'Q: {question}\\nA:'.")
        self._chat_template = _DATE_CALL.sub(
            lambda call: repr(_FIXED_DATE.strftime(call[2])), tokenizer.get_chat_template()
        )
        conversation = self._format_chat("Q", "Reply")
        self.stop_token_ids |= self._find_end_of_turn(conversation.rpartition("Reply")[2])
        # Some templates, Llama 2's among them, put a space before the reply that the generation prompt lacks.
        self._reply_separator = " " if conversation.startswith(self._format_chat("Q") + " Reply") else ""

    def with_examples(self, examples: Sequence[tuple[str, str]]) -> "PromptFormatter":
        """Return a formatter whose prompts start with these (question, reply) pairs."""
        formatter = copy.copy(self)
        formatter._examples = examples
        return formatter

    def format_text(self, question: str, prefix: str = "", answer: str = "") -> str:
        """Return the question in the template, followed by the prefix and the answer."""
        reply = join_text(prefix, answer) if answer else prefix
        if self._is_chat:
            return self._format_chat(question) + (self._reply_separator if reply else "") + reply
        examples = [self._format_plain(text, example, example.startswith(text)) for text, example in self._examples]
        return "\n\n".join([*examples, self._format_plain(question, reply, prefix == question)])

    def encode(self, question: str, prefix: str, answer: str) -> TokenizedExample:
        """Tokenize the prompt and the answer as one text, then split it. A space before the answer is the answer's."""
        text = self.format_text(question, prefix, answer)
        encoding = self._tokenize_text(text)
        token_ids = encoding["input_ids"]
        spans = encoding["offset_mapping"]
        self.check_length(len(token_ids), question)
        answer_offset = len(text) - len(answer)
        reply_offset = len(text) - len(join_text(prefix, answer))
        question_end_offset = text.rfind(question, 0, reply_offset) + len(question)
        answer_indices = [index for index, (_, end) in enumerate(spans) if end > answer_offset]
        prompt_slice = slice(answer_indices[0])
        answer_slice = slice(answer_indices[0], answer_indices[-1] + 1)
        return TokenizedExample(
            prompt=tuple(token_ids[prompt_slice]),
            answer=tuple(token_ids[answer_slice]),
            answer_spans=tuple(
                (max(start - answer_offset, 0), end - answer_offset) for start, end in spans[answer_slice]
            ),
            question_end=sum(start < question_end_offset for start, _ in spans[prompt_slice]),
            reply_start=sum(end <= reply_offset for _, end in spans[prompt_slice]),
        )

    def encode_variant(self, variant: QuestionVariant) -> TokenizedExample:
        """Encode a question or a twin."""
        return self.encode(variant.question, self._get_prefix(variant), variant.answer)

    def encode_reply(self, question: str, prefix: str, answer: str) -> TokenizedExample:
        """Encode with the prefix counted as part of the answer, unless it is a sentence to complete."""
        if prefix == question:
            return self.encode(question, prefix, answer)
        return self.encode(question, "", join_text(prefix, answer))

    def encode_through_entity(self, variant: QuestionVariant, entity: str) -> Tokens:
        """Return the prompt's tokens up to the last token of the entity's first mention."""
        text = self.format_text(variant.question, self._get_prefix(variant))
        entity_end = compile_phrase_pattern((entity,)).search(text, text.find(variant.question)).end()
        encoding = self._tokenize_text(text)
        return tuple(encoding["input_ids"][: encoding.char_to_token(entity_end - 1) + 1])

    def encode_text(self, text: str) -> Tokens:
        """Tokenize text without the template."""
        bos_token = self.tokenizer.bos_token
        has_bos = bool(bos_token and text.startswith(bos_token))
        return tuple(self.tokenizer(text, add_special_tokens=not has_bos, verbose=False).input_ids)

    def check_length(self, token_count: int, question: str) -> None:
        """Raise `InputError` if `token_count` exceeds the context."""
        if self.context_length and token_count > self.context_length:
            raise InputError(
                f"The question {question[:60]!r} needs {token_count:,} tokens with its answer, "
                f"but the model's context is {self.context_length:,}. Shorten it."
            )

    def decode_reply(self, reply: Sequence[int]) -> str:
        """Return a reply's text, up to the first stop token."""
        tokens = list(takewhile(lambda token: token not in self.stop_token_ids, reply))
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def to_str_tokens(self, tokens: Tokens) -> list[str]:
        """Return each token's text. A character that spans several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in tokens]

    def count_tokens(self, phrases: list[str]) -> list[int]:
        """Return each phrase's token count in mid-sentence, after a space."""
        if uncounted := [phrase for phrase in phrases if phrase not in self._token_counts]:
            encoding = self.tokenizer([" " + phrase for phrase in uncounted], add_special_tokens=False)
            self._token_counts.update(zip(uncounted, map(len, encoding["input_ids"]), strict=True))
        return [self._token_counts[phrase] for phrase in phrases]

    def _get_prefix(self, variant: QuestionVariant) -> str:
        """A sentence to complete that stands alone is its own prefix, even after a probe has edited it."""
        return variant.question if variant.is_cloze and self._is_bare else variant.prefix

    def _format_plain(self, question: str, reply: str, is_cloze: bool) -> str:
        if is_cloze and self._is_bare:
            return reply
        prompt = self.template.replace("{question}", question)
        return prompt + (" " if reply and not prompt[-1].isspace() else "") + reply

    def _format_chat(self, question: str, reply: str | None = None) -> str:
        contents = [*chain.from_iterable(self._examples), question, *([reply] if reply else [])]
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
        if self._system_prompt:
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._chat_template,
                add_generation_prompt=not reply,
                tokenize=False,
                enable_thinking=False,
            )
        except TemplateError as error:
            raise InputError(f"The chat template rejects this prompt: {error}. Pass a `template`.") from None
        # R1-Distill ignores `enable_thinking`, and the answer would be scored inside its reasoning block.
        if not reply and (match := _OPEN_REASONING.search(text[-64:])) and not text.rstrip().endswith(question):
            return f"{text}\n{match['opening']}/{match['tag']}\n\n"
        return text

    def _find_end_of_turn(self, after_reply: str) -> set[int]:
        """Return the added token with which the chat template ends a reply, if it has one."""
        first_token = self.tokenizer(after_reply.lstrip(), add_special_tokens=False)["input_ids"][:1]
        return set(first_token) & self.tokenizer.added_tokens_decoder.keys()

    def _tokenize_text(self, text: str) -> Any:
        bos_token = self.tokenizer.bos_token
        has_special_tokens = self._is_chat or bool(bos_token and self.template.startswith(bos_token))
        return self.tokenizer(
            text, add_special_tokens=not has_special_tokens, return_offsets_mapping=True, verbose=False
        )
