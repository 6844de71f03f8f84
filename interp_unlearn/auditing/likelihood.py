"""For a model that gives the answers for any entity: are they at least more probable for the original?

A model that is fine-tuned on few subjects can learn the answers from the questions' wording. Accuracy is then at its
ceiling for every variant.
"""

from dataclasses import replace
from itertools import chain, islice

import torch
from jaxtyping import Bool, Float
from scipy.stats import rankdata
from torch import Tensor

from interp_unlearn.anonymization.dataset import AuditDataset
from interp_unlearn.auditing.config import AuditConfig
from interp_unlearn.auditing.scores import repeat_evenly
from interp_unlearn.data.answers import align_tokens
from interp_unlearn.data.prompts import PromptFormatter, TokenizedExample
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.inference.scoring import TokenScores, score_answers
from interp_unlearn.models.protocol import Model
from interp_unlearn.progress import show_progress
from interp_unlearn.stats.permutation import run_permutation_test


def run_likelihood_test(
    model: Model, dataset: AuditDataset, is_tested: Bool[Tensor, " question"], config: AuditConfig
) -> float:
    """Return the p-value of a permutation test on each variant's rank by the log-probability of its reply."""
    twin_count = dataset.count_needed_twins(is_tested.tolist())
    indices = is_tested.nonzero()[:, 0].tolist()
    items = (dataset.tokenizer.tokenize_question(dataset.items[index].question, twin_count) for index in indices)
    replies = [[_encode_reply(dataset.formatter, variant, config) for variant in item.variants] for item in items]
    with show_progress("Comparing likelihoods", sum(map(len, replies))) as advance:
        scores = iter(score_answers(model, list(chain.from_iterable(replies)), advance))
    variant_count = max(map(len, replies))
    ranks = [
        _rank_variants(row, list(islice(scores, len(row))))[repeat_evenly(len(row), variant_count)] for row in replies
    ]
    subject_ids = torch.tensor(dataset.subject_ids)[indices]
    test = run_permutation_test(
        torch.stack(ranks)[..., None], subject_ids, permutation_count=config.permutation_count, seed=config.seed
    )
    return test.get_upper_p_value(float(test.z[0]))


def _encode_reply(formatter: PromptFormatter, variant: QuestionVariant, config: AuditConfig) -> TokenizedExample:
    reply = formatter.encode_reply(variant.question, variant.prefix, variant.answer)
    return replace(reply, answer=reply.answer[: config.likelihood_token_count])


def _rank_variants(replies: list[TokenizedExample], scores: list[TokenScores]) -> Float[Tensor, " variant"]:
    """Rank by the tokens that all the variants' replies share, which excludes the entities themselves."""
    alignments = [align_tokens(replies[0].answer, reply.answer) for reply in replies]
    shared_indices = sorted(set.intersection(*map(set, alignments)))
    totals = [
        float(score.log_prob[[alignment[index] for index in shared_indices]].sum())
        for score, alignment in zip(scores, alignments, strict=True)
    ]
    return torch.tensor(rankdata(totals)) / len(totals)
