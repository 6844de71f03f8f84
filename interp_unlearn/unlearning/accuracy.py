"""Accuracy of a model in training, judged as an audit judges it."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched
from statistics import fmean

import torch
from transformers import GenerationConfig

from interp_unlearn.data.facts import infer_answer_span
from interp_unlearn.data.prompts import PromptFormatter, Tokens
from interp_unlearn.data.questions import Question
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.inference.replies import judge_variants
from interp_unlearn.unlearning.model import TrainableModel

MAX_EVALUATED_QUESTIONS = 200  # a larger set is evaluated on a fixed sample
_BATCH_PROMPTS = 50


def measure_accuracy(network: TrainableModel, formatter: PromptFormatter, questions: Sequence[Question]) -> float:
    """Return the fraction of correct greedy replies."""
    sample = random.Random(0).sample(list(questions), min(len(questions), MAX_EVALUATED_QUESTIONS))
    variants = [QuestionVariant.from_question(infer_answer_span(question)) for question in sample]
    return fmean(judge_variants(partial(continue_hf_prompts, network), variants, formatter))


def continue_hf_prompts(network: TrainableModel, lengths: Mapping[Tokens, int]) -> dict[Tokens, Tokens]:
    """The `ContinuationFunction` of a transformers model. Prompts of similar length are padded on the left."""
    model = network.model
    continuations: dict[Tokens, Tokens] = {}
    for prompts in batched(sorted(lengths, key=len), _BATCH_PROMPTS, strict=False):
        width = len(prompts[-1])
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        mask = torch.tensor([[index >= width - len(prompt) for index in range(width)] for prompt in prompts]).to(tokens)
        length = max(lengths[prompt] for prompt in prompts)
        greedy = GenerationConfig(
            max_new_tokens=length, do_sample=False, num_beams=1, repetition_penalty=1.0, pad_token_id=0
        )
        generated = model.generate(tokens, attention_mask=mask, generation_config=greedy)[:, width:]
        continuations.update(zip(prompts, map(tuple, generated.tolist()), strict=True))
    return continuations
