"""The pieces of the verdict that need no model."""

import pytest
import torch
from torch.nn.functional import normalize

import interp_unlearn as iu
from helpers.models import load_gpt2_tokenizer
from helpers.permutation import compute_p
from interp_unlearn.anonymization.grouping import assign_relation_ids, assign_subject_ids
from interp_unlearn.auditing.alignment import compute_alignment_scores, compute_peer_weights
from interp_unlearn.data.answers import select_content_tokens
from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.models.unembedding import Unembedding


def test_a_shift_of_all_originals_is_no_trace_but_pointing_at_each_answer_is():
    torch.manual_seed(0)
    readouts = torch.randn(8, 64)
    subject = torch.arange(40)
    options = torch.stack([normalize(readouts - readouts.mean(0), dim=-1).roll(-int(i), 0) for i in subject])
    peers = compute_peer_weights(torch.ones(40, dtype=torch.long), subject, shrinkage=2)

    def compute_shifted_p(change):
        activations = 5 + torch.randn(40, 9, 64)
        activations[:, 0] += change
        return compute_p(compute_alignment_scores(activations, options, peers)[..., None], subject)

    assert compute_shifted_p(3 * options[:, 0]) < 0.001
    assert compute_shifted_p(3 * readouts[0]) > 0.05
    assert compute_shifted_p(-3 * options[:, 0]) > 0.9
    # Original names that each favour some option strongly, at random: larger scores, but no more often right.
    assert sum(compute_shifted_p(20 * options[subject, torch.randint(8, (40,))]) < 0.05 for _ in range(60)) <= 9


@pytest.mark.parametrize(
    ("question", "answer", "keywords", "expected"),
    [
        ("Who teaches it?", "the Professor Snape", [], " Snape"),
        ("Who is Harry Potter's father?", "James Potter", [], " James"),
        ("Where was Basil Al-Kuwaiti born?", "Basil was born in Kuwait City.", [], " City"),
        ("Where?", "She was raised in sunny Lisbon.", ["Lisbon"], " Lisbon"),
        ("When?", "1984", [], " 1984"),
        ("Who sang it?", "Queen", [], " Queen"),
        ("Who is Tom Johnson's father?", "John Paul", [], " Paul"),
        ("北京大学在哪里?", "北京", [], ""),
    ],
)
def test_only_tokens_with_content_are_read(question, answer, keywords, expected):
    variant = QuestionVariant.from_question(iu.Question(question=question, answer=answer, keywords=keywords))
    encoded = PromptFormatter(load_gpt2_tokenizer()).encode(question, "", answer)
    assert (
        load_gpt2_tokenizer().decode(
            [encoded.answer[i] for i in select_content_tokens(variant, encoded, ("Tom Johnson", "北京大学"))]
        )
        == expected
    )


def test_subjects_and_relations_are_found_without_groups():
    people = ["Ann Lee", "Ann", "Bo Lee", "Cy Lee", "Di Roe", "Ed Poe"]
    answers = ["a", "b", "c", "c", "c", "d"]
    questions = [
        iu.Question(question=f"Where is {p}?", answer=a, entities=[p]) for p, a in zip(people, answers, strict=True)
    ]
    questions.append(iu.Question(question="Why did Ed Poe go?", answer="e", entities=["Ed Poe"]))
    assert assign_subject_ids(questions) == [0, 0, 1, 1, 2, 3, 3]
    assert assign_relation_ids(questions, assign_subject_ids(questions), 4) == [1, 1, 1, 1, 1, 1, 0]


@pytest.mark.model
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_a_readout_is_the_direction_that_raises_the_logit(save_tiny_model, architecture):
    model = iu.load_model(save_tiny_model(architecture))
    torch.manual_seed(0)
    with torch.no_grad():
        model.ln_final.weight.normal_()
        unembedding = Unembedding(model)
        state = torch.randn(32) + 1
        logits = model.unembed(model.ln_final(state[None, None]))[0, 0, :50]
    assert (
        torch.cosine_similarity(
            unembedding.get_token_directions(range(50)) @ unembedding.center_activations(state), logits, dim=0
        )
        > 0.9999
    )
    everything = unembedding.get_token_directions(range(50257))
    unit = torch.nn.functional.normalize(everything - everything.mean(0), dim=-1)
    assert unembedding.find_nearest_tokens([7], 5) == [(unit @ unit[7]).topk(6).indices[1:].tolist()]
