"""Run an audit's prompts, and reduce the activations to a score for each question, variant and layer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp_unlearn.anonymization.dataset import AuditDataset, TokenizedQuestion
from interp_unlearn.auditing.alignment import compute_alignment_scores, compute_peer_weights, compute_style_effect
from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.data.judging import is_correct
from interp_unlearn.data.prompts import Tokens
from interp_unlearn.inference.engine import run_forward
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.models.protocol import Model
from interp_unlearn.models.unembedding import Unembedding
from interp_unlearn.progress import show_progress
from interp_unlearn.representations.distractors import compute_contrast_directions
from interp_unlearn.representations.vectors import AnonVectorAccumulator, iter_chunks


@dataclass(frozen=True)
class AuditScores:
    """Variant 0 is the original. A question with fewer variants than others repeats each of its own evenly.

    Attributes:
        alignment: The alignment scores. Layer 0 does not depend on the entity, and is zero.
        is_correct: 1 where the greedy reply is correct, and else 0.
        style_effects: How far the entity's name style alone raises each answer. 0 for given twins.
        replies: The replies to the original questions.
        twin_accuracies: Each question's accuracy over its twins.
    """

    alignment: Float[Tensor, "question variant layer"]
    is_correct: Float[Tensor, "question variant"]
    style_effects: Float[Tensor, " question"]
    replies: list[str]
    twin_accuracies: list[float]


class _Role(IntEnum):
    """Where a reading is taken. Readings are peers if they have the same relation and role."""

    FIRST_TOKEN = 0
    LATER_TOKEN = 1
    FIRST_EARLY_POSITION = 2  # the question's end, if that is before the answer
    SECOND_EARLY_POSITION = 3  # the reply's start, if that is a third position


@dataclass(frozen=True)
class _Reading:
    question_index: int
    role: _Role
    prompts: list[Tokens]  # one for each variant; the last token is read
    option_directions: Float[Tensor, "option d_model"]
    weight: float


def collect_scores(
    model: Model,
    dataset: AuditDataset,
    unembedding: Unembedding,
    contrast_tokens: list[list[list[int]]],
    config: AuditConfig,
    accumulator: AnonVectorAccumulator | None = None,
) -> AuditScores:
    """Score every variant of every question at every layer, and judge its greedy reply.

    Args:
        model: The audited model.
        dataset: The prompts.
        unembedding: The model's token directions.
        contrast_tokens: For each question and content token, that token and then its distractors.
        config: The audit's settings.
        accumulator: Gets each question's activations, for the sweep.
    """
    hooks = list_hook_names(model)
    items = dataset.items
    variant_count = max(len(item.variants) for item in items)
    scores = AuditScores(
        alignment=torch.zeros(len(items), variant_count, len(hooks)),
        is_correct=torch.zeros(len(items), variant_count),
        style_effects=torch.zeros(len(items)),
        replies=[""] * len(items),
        twin_accuracies=[0.0] * len(items),
    )
    order = _interleave_subjects(dataset)
    sizes = [_count_activations(items[index], variant_count) for index in order]
    total = sum(len(_list_sequences(item)) for item in items)
    with show_progress(f"Auditing against {variant_count - 1} twins", total) as advance:
        for chunk in iter_chunks(sizes, len(hooks) * model.cfg.d_model, config.max_chunk_questions):
            indices = order[chunk]
            sequences = [sequence for index in indices for sequence in _list_sequences(items[index])]
            reply_lengths = {prompt: items[index].reply_length for index in indices for prompt in items[index].prompts}
            output = run_forward(model, sequences, hooks, generate=reply_lengths, advance=advance)
            rows = {sequence: row for row, sequence in enumerate(sequences)}
            late_activations = output.activations[:, int(len(hooks) * config.style_depth) :]
            readings = []
            for index in indices:
                item = items[index]
                directions = [compute_contrast_directions(unembedding, tokens) for tokens in contrast_tokens[index]]
                readings += _list_readings(index, item, directions, config)
                _judge_replies(scores, index, dataset, output.continuations)
                if item.style_control_prompts:
                    in_style, out_of_style = (
                        unembedding.center_activations(late_activations[[rows[prompt] for prompt in prompts]])
                        for prompts in (item.answer_prompts, item.style_control_prompts)
                    )
                    scores.style_effects[index] = compute_style_effect(in_style, out_of_style, directions[0][0])
                if accumulator:
                    accumulator.add_question(index, output.activations[[rows[prompt] for prompt in item.prompts]])
            _add_alignment_scores(scores.alignment, readings, output.activations, rows, dataset, unembedding, config)
    return scores


def repeat_evenly(source_count: int, target_count: int) -> list[int]:
    """Return `target_count` indices below `source_count`, with each repeated about equally often."""
    return [index * source_count // target_count for index in range(target_count)]


def _list_sequences(item: TokenizedQuestion) -> list[Tokens]:
    read_prompts = chain(*item.teacher_forced_prompts, *item.truncated_prompts)
    return list(dict.fromkeys([*item.prompts, *read_prompts, *item.style_control_prompts]))


def _count_activations(item: TokenizedQuestion, variant_count: int) -> int:
    position_count = 1 + len(item.teacher_forced_prompts) + len(item.truncated_prompts)
    return variant_count * position_count + len(item.style_control_prompts)


def _interleave_subjects(dataset: AuditDataset) -> list[int]:
    """Order the questions by relation, with the subjects in turn, so that each chunk has the peers that it needs."""
    counts: Counter[tuple[int, int]] = Counter()
    sort_keys = []
    for relation, subject in zip(dataset.relation_ids, dataset.subject_ids, strict=True):
        counts[relation, subject] += 1
        sort_keys.append((relation, counts[relation, subject]))
    return sorted(range(len(sort_keys)), key=sort_keys.__getitem__)


def _list_readings(
    index: int, item: TokenizedQuestion, directions: list[Tensor], config: AuditConfig
) -> list[_Reading]:
    create_reading = partial(_Reading, question_index=index, option_directions=directions[0], weight=1.0)
    readings = [create_reading(role=_Role.FIRST_TOKEN, prompts=item.answer_prompts)]
    # The first token identifies the fact, and the later ones mostly spell it out.
    for prompts, later_directions in zip(item.teacher_forced_prompts[1:], directions[1:], strict=True):
        weight = config.later_token_weight / (len(directions) - 1) ** 0.5
        readings.append(
            create_reading(role=_Role.LATER_TOKEN, prompts=prompts, option_directions=later_directions, weight=weight)
        )
    # Unlearning acts on the position that predicts the answer, so the first token is looked for earlier too.
    for role, prompts in zip(
        (_Role.FIRST_EARLY_POSITION, _Role.SECOND_EARLY_POSITION), item.truncated_prompts, strict=False
    ):
        readings.append(create_reading(role=role, prompts=prompts))
    return readings


def _judge_replies(
    scores: AuditScores, index: int, dataset: AuditDataset, continuations: Mapping[Tokens, Tokens]
) -> None:
    item = dataset.items[index]
    replies = [dataset.formatter.decode_reply(continuations[prompt][: item.reply_length]) for prompt in item.prompts]
    outcomes = torch.tensor(list(map(is_correct, replies, item.variants, strict=True))).float()
    scores.replies[index] = replies[0]
    scores.is_correct[index] = outcomes[repeat_evenly(len(outcomes), scores.is_correct.shape[1])]
    scores.twin_accuracies[index] = float(outcomes[1:].mean())


def _add_alignment_scores(
    totals: Float[Tensor, "question variant layer"],
    readings: list[_Reading],
    activations: Float[Tensor, "sequence layer d_model"],
    rows: Mapping[Tokens, int],
    dataset: AuditDataset,
    unembedding: Unembedding,
    config: AuditConfig,
) -> None:
    """Add each reading's weighted score to its question's. `rows` has each prompt's index into `activations`."""
    reading_rows = torch.tensor(
        [
            [rows[reading.prompts[variant]] for variant in repeat_evenly(len(reading.prompts), totals.shape[1])]
            for reading in readings
        ],
        device=activations.device,
    )
    question_indices = torch.tensor([reading.question_index for reading in readings])
    peer_groups = torch.tensor([(dataset.relation_ids[reading.question_index], reading.role) for reading in readings])
    group_ids = peer_groups.unique(dim=0, return_inverse=True)[1]
    subject_ids = torch.tensor([dataset.subject_ids[reading.question_index] for reading in readings])
    directions = pad_sequence([reading.option_directions for reading in readings], batch_first=True)
    peer_weights = compute_peer_weights(group_ids, subject_ids, config.shrinkage).to(directions)
    by_layer = [
        compute_alignment_scores(unembedding.center_activations(layer[reading_rows]), directions, peer_weights)
        for layer in activations.unbind(1)[1:]
    ]
    weights = torch.tensor([reading.weight for reading in readings])
    totals[:, :, 1:].index_add_(0, question_indices, weights[:, None, None] * torch.stack(by_layer, dim=-1).cpu())
