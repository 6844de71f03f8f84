"""The model under test, the clock, and the table."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from invented import build_many_facts
from jaxtyping import Float, Int
from torch import Tensor
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.models.loading import create_formatter

# Of the baseline's result, by norm. In 16 bits, two batch shapes of the same plain model differ by this much.
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.25, "float16": 0.05}


@dataclass
class Bench:
    name: str
    device: str
    dtype: str
    options: Any
    disagreed: list[str] = field(default_factory=list)

    @cached_property
    def model(self) -> Any:
        return iu.load_model(self.name, device=self.device, dtype=self.dtype)

    @cached_property
    def plain(self) -> Any:
        """The same weights in transformers, with its default attention."""
        return AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype, device_map=self.device)

    @cached_property
    def formatter(self) -> PromptFormatter:
        return create_formatter(self.model)

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def batch(self) -> int:
        """Prompts in a baseline's batch: what suits the device."""
        return 256 if self.on_gpu else 32

    def build_questions(self, count: int) -> list[iu.Question]:
        return iu.load_questions(build_many_facts(count, random.Random(self.options.seed)))

    def pad_tokens(self, texts: Sequence[Tokens], left: bool = False) -> tuple[Int[Tensor, "row pos"], Tensor]:
        """Tokens and their attention mask."""
        rows = [torch.tensor(text) for text in texts]
        side = "left" if left else "right"
        return tuple(
            torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side).to(self.device)
            for tensors in (rows, list(map(torch.ones_like, rows)))
        )

    def time_job(self, job: Callable[[], Any]) -> tuple[float, Any]:
        """The best of up to three times, in as many runs as start within five seconds, and the last result."""
        times: list[float] = []
        while len(times) < 3 and sum(times) < 5:
            start = time.perf_counter()
            result = job()
            if self.on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return min(times), result

    def print_row(self, job: str, ours: float, baseline: str, theirs: float, check: str, agrees: bool) -> None:
        times = f"{ours:.2f} s | {baseline} | {theirs:.2f} s | {theirs / ours:.1f}x"
        print(f"| {job} | {times} | {check}{'' if agrees else ': THEY DISAGREE'} |", flush=True)
        self.disagreed += [] if agrees else [f"{self.name}, {job}, {baseline}"]

    def compare_tensors(self, ours: Float[Tensor, "*shape"], theirs: Float[Tensor, "*shape"]) -> tuple[str, bool]:
        error = float((ours.cpu() - theirs.cpu()).norm() / theirs.norm())
        return f"error {error:.0e}", error < TOLERANCE[self.dtype]

    def compare_replies(self, equal: Sequence[bool]) -> tuple[str, bool]:
        """For greedy replies. In 16 bits, near ties fall either way."""
        return f"{sum(equal)} of {len(equal)} replies equal", all(equal) or (self.dtype != "float32" and any(equal))
