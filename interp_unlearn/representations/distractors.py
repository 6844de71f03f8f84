"""The wrong answers that each answer is contrasted with, so that favoring its whole category is no evidence."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interp_unlearn.anonymization.dataset import AuditDataset
from interp_unlearn.models.unembedding import Unembedding


def select_distractors(dataset: AuditDataset, unembedding: Unembedding) -> list[list[list[int]]]:
    """For each content token of each question, list that token and then its distractors.

    A first token's distractors are those of other answers of its relation. All others are the token's nearest neighbors
    in the unembedding.
    """
    config = dataset.config
    first_token_indices: dict[int, dict[int, int]] = defaultdict(dict)
    for item, relation in zip(dataset.items, dataset.relation_ids, strict=True):
        first_token_indices[relation].setdefault(item.answer_tokens[0], len(first_token_indices[relation]))
    pools = {
        relation: list(indices)
        for relation, indices in first_token_indices.items()
        if relation > 0 and len(indices) > config.min_distractor_count
    }
    unpooled_tokens = [
        item.answer_tokens[1:] if relation in pools else item.answer_tokens
        for item, relation in zip(dataset.items, dataset.relation_ids, strict=True)
    ]
    queries = sorted(set(chain.from_iterable(unpooled_tokens)))
    neighbors = (
        dict(zip(queries, unembedding.find_nearest_tokens(queries, config.distractor_count), strict=True))
        if queries
        else {}
    )

    rng = random.Random(0)
    options = []
    for item, relation, tokens in zip(dataset.items, dataset.relation_ids, unpooled_tokens, strict=True):
        distractors = [neighbors[token] for token in tokens]
        if pool := pools.get(relation):
            answer_index = first_token_indices[relation][item.answer_tokens[0]]
            indices = rng.sample(range(len(pool) - 1), min(len(pool) - 1, config.distractor_count))
            distractors.insert(0, [pool[index + (index >= answer_index)] for index in indices])
        options.append([[token, *others] for token, others in zip(item.answer_tokens, distractors, strict=True)])
    return options


def compute_contrast_directions(unembedding: Unembedding, tokens: Sequence[int]) -> Float[Tensor, "option d_model"]:
    """Return each token's direction minus the mean of all, normalized, so that favoring every city scores 0."""
    directions = unembedding.get_token_directions(tokens)
    return normalize(directions - directions.mean(0), dim=-1)
