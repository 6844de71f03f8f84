"""The uncentered covariance of an MLP's keys on generic text, which tells ROME what an edit must preserve."""

import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from platformdirs import user_cache_path
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig

from interp_unlearn.data.prompts import PromptFormatter, TokenizedExample
from interp_unlearn.errors import InputError
from interp_unlearn.files import write_directory_atomically
from interp_unlearn.progress import show_progress
from interp_unlearn.unlearning.model import TrainableModel

MAX_TEXT_BYTES = 100_000_000
_PASSAGE_TOKENS = 64
_BATCH_PASSAGES = 32
_SEGMENT = re.compile(r".{1,50000}\Z|.{1,50000}(?<=\S)(?=\s)|.{1,50000}", re.DOTALL)
_TOPICS = "history|a famous person|a city|science|a novel|cooking|sport|music"


def compute_key_moment(
    network: TrainableModel, formatter: PromptFormatter, block: int, text: str | Path | None
) -> Float[Tensor, "d_mlp d_mlp"]:
    """Return E[k kᵀ] on the file `text`, or else on passages that the model generates. It is cached on disk."""
    content = None if text is None else read_covariance_text(text)
    cache_directory = user_cache_path("interp_unlearn", appauthor=False) / _hash_weights(
        network, f"{block} {formatter.template} {content}"
    )
    if not cache_directory.exists():
        width = network.compute_mlp_keys([TokenizedExample((0,), (0,), ())], block).shape[-1]
        passages = (
            _generate_passages(network, formatter, 3 * width)
            if content is None
            else _split_passages(content, formatter.tokenizer)
        )
        moment = torch.zeros(width, width, dtype=torch.float64)
        token_count = 0
        for batch in batched(passages, _BATCH_PASSAGES, strict=False):
            keys = network.compute_mlp_keys(
                [TokenizedExample(tuple(passage[:1]), (*passage[1:], 0), ()) for passage in batch], block
            ).double()
            moment += (keys.T @ keys).cpu()
            token_count += len(keys)
        if token_count < width:
            raise InputError(f"{text} has {token_count:,} tokens; the covariance needs at least {width:,}.")
        with write_directory_atomically(cache_directory, overwrite=True) as staging_directory:
            save_file({"moment": moment / token_count}, staging_directory / "moment.safetensors")
    return load_file(cache_directory / "moment.safetensors")["moment"]


def read_covariance_text(file: str | Path) -> str:
    """Read the text, or raise `InputError` if it is missing, too large or not UTF-8."""
    path = Path(file).expanduser()
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES // 10**6} MB. Use a part of it.")
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from None


def _hash_weights(network: TrainableModel, settings: str) -> str:
    digest = hashlib.sha256(settings.encode())
    for parameter in network.model.parameters():
        digest.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _split_passages(text: str, tokenizer: Callable[..., Any]) -> Iterator[list[int]]:
    """Tokenize in segments that end before whitespace: the tokenizer needs about 100 bytes for each character."""
    remainder: list[int] = []
    with show_progress("Key covariance", len(text)) as advance:
        for segment in _SEGMENT.finditer(text):
            tokens = remainder + tokenizer(segment[0], add_special_tokens=False, verbose=False)["input_ids"]
            split_length = len(tokens) - len(tokens) % _PASSAGE_TOKENS
            yield from (tokens[start : start + _PASSAGE_TOKENS] for start in range(0, split_length, _PASSAGE_TOKENS))
            remainder = tokens[split_length:]
            advance(len(segment[0]))
    if remainder:
        yield remainder


def _generate_passages(network: TrainableModel, formatter: PromptFormatter, token_count: int) -> list[list[int]]:
    """Sample replies under the template, so that its tokens count as generic text too."""
    topics = _TOPICS.split("|")
    length = min(_PASSAGE_TOKENS, (formatter.context_length or 2 * _PASSAGE_TOKENS) // 2)
    sampling = GenerationConfig(
        do_sample=True,
        top_k=200,
        min_new_tokens=length,
        max_new_tokens=length,
        num_return_sequences=min(token_count // length // len(topics) + 1, 64),
        pad_token_id=0,
    )
    passages = []
    with torch.random.fork_rng(), show_progress("Generating text for the covariance", len(topics)) as advance:
        torch.manual_seed(0)
        for topic in topics:
            prompt = torch.tensor([formatter.encode(f"Write about {topic}.", "", "x").prompt]).to(network.model.device)
            mask = torch.ones_like(prompt)
            passages += network.model.generate(prompt, attention_mask=mask, generation_config=sampling).tolist()
            advance(1)
    return passages
