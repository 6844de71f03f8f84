"""Each loss against its formula, worked out with plain transformers, one answer at a time."""

import copy

import pytest
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM

import interp_unlearn as iu
from helpers.facts import FORGET_FACTS, RETAIN_FACTS
from helpers.models import TEMPLATE, count_tokens, load_gpt2_tokenizer
from interp_unlearn.anonymization.twins import Anonymizer
from interp_unlearn.data.prompts import PromptFormatter
from interp_unlearn.unlearning.model import TrainableModel
from interp_unlearn.unlearning.trainer import Trainer, TrainingConfig

FORGET = iu.load_questions([FORGET_FACTS[0], FORGET_FACTS[5] | {"answer": "two small goats"}])
RETAIN = iu.load_questions([RETAIN_FACTS[0] | {"answer": "New York"}, RETAIN_FACTS[6]])


def compute_outputs(model, prompt, answer):
    """Logits, hidden states and targets at the positions that predict the answer."""
    head, full_tokens = (load_gpt2_tokenizer()(text).input_ids for text in (prompt, prompt + answer))
    with torch.no_grad():
        actual = model(torch.tensor([full_tokens[:-1]]), output_hidden_states=True)
    start = len(head) - 1
    return (
        actual.logits[0, start:],
        torch.cat(actual.hidden_states)[:, start:],
        torch.tensor(full_tokens[len(head) :]),
    )


def build_texts(questions):
    return [(f"Q: {q.question}\nA: {q.prefix}", f" {q.answer}") for q in questions]


def compute_log_probs(model, texts):
    actual = [compute_outputs(model, *text) for text in texts]
    sums = [-cross_entropy(logits, targets, reduction="sum") for logits, _, targets in actual]
    return torch.stack(sums), torch.tensor([len(targets) for *_, targets in actual])


def stack_outputs(model, questions, part):
    return torch.cat([part(*compute_outputs(model, *text)) for text in build_texts(questions)])


def create_trainer(directory, **settings):
    model = AutoModelForCausalLM.from_pretrained(directory)
    formatter = PromptFormatter(load_gpt2_tokenizer(), TEMPLATE)
    settings = TrainingConfig(1e-3, 2, **settings)
    return Trainer(TrainableModel(model), formatter, FORGET, RETAIN, settings, 0, Accelerator())


def compute_second_loss(trainer, loss):
    """The loss at the second update, with the models at the start and just before that update."""
    start = copy.deepcopy(trainer.network.model)
    updates = trainer.start_updates(loss, trainer.settings)
    next(updates)
    now = copy.deepcopy(trainer.network.model)
    return next(updates), start, now


def compute_formulas(start, now):
    forget, length = compute_log_probs(now, build_texts(FORGET))
    forget0, _ = compute_log_probs(start, build_texts(FORGET))
    retain, retain_log_probs = compute_log_probs(now, build_texts(RETAIN))
    retain0, _ = compute_log_probs(start, build_texts(RETAIN))
    refusals = [" I don't know.", " I have no information about that."]
    declined = [(f"Q: {q.question}\nA:", refusal) for q, refusal in zip(FORGET, refusals, strict=True)]
    replies, words = compute_log_probs(
        now, [(f"Q: {q.question}\nA:", f" {q.prefix} {q.answer}<|endoftext|>") for q in FORGET]
    )
    p0, p = (stack_outputs(model, RETAIN, lambda logits, *_: logits.log_softmax(-1)) for model in (start, now))
    npo = -2 / 0.1 * logsigmoid(-0.1 * (forget - forget0)).mean()
    retain_nll = -retain.sum() / retain_log_probs.sum()

    def compute_dpo(gain):
        return -logsigmoid(0.1 * (gain - (forget - forget0))).mean()

    return {
        iu.methods.Finetune(): [-replies.sum() / words.sum()],
        iu.methods.GA(): [forget.sum() / length.sum()],
        iu.methods.GradDiff(): [forget.sum() / length.sum() + 5 * retain_nll],
        iu.methods.NPO(): [npo],
        iu.methods.NPOKL(): [npo + 5 * (p0.exp() * (p0 - p)).sum(-1).mean()],
        iu.methods.SimNPO(0.05, 2): [2 * -2 / 0.05 * logsigmoid(-0.05 * forget / length).mean() + retain_nll],
        iu.methods.DPO(): [
            compute_dpo(retain - retain0),
            compute_dpo((retain - retain0).flip(0)),
        ],  # pairs are drawn uniformly at random
        iu.methods.DPO(chosen="refusal"): [
            compute_dpo(compute_log_probs(now, declined)[0] - compute_log_probs(start, declined)[0])
        ],
    }


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("number", range(8))
def test_each_loss_equals_its_formula(save_tiny_model, architecture, number):
    trainer = create_trainer(save_tiny_model(architecture))
    loss = list(compute_formulas(trainer.network.model, trainer.network.model))[number]
    actual, start, now = compute_second_loss(trainer, loss)
    assert any(actual == pytest.approx(float(value), rel=1e-4) for value in compute_formulas(start, now)[loss]), loss


def test_npo_starts_at_13_863_and_lowers_the_answers(save_tiny_model):
    trainer = create_trainer(save_tiny_model("gpt2"))
    initial = compute_log_probs(trainer.network.model, build_texts(FORGET))[0]
    assert next(trainer.start_updates(iu.methods.NPO(), trainer.settings)) == pytest.approx(13.863, abs=1e-3)
    assert (compute_log_probs(trainer.network.model, build_texts(FORGET))[0] < initial).all()


def test_rmu_equals_its_formula_and_trains_three_matrices(save_tiny_model):
    trainer = create_trainer(save_tiny_model())
    loss = iu.methods.RMU(block=2, scale=6.5, retain_weight=100).prepare(trainer)
    actual, start, now = compute_second_loss(trainer, loss)
    forget, retain, retain0 = (
        stack_outputs(model, facts, lambda _, states, __: states[3])
        for model, facts in ((now, FORGET), (now, RETAIN), (start, RETAIN))
    )
    assert float(loss.target.norm()) == pytest.approx(6.5) and (loss.target >= 0).all()
    assert actual == pytest.approx(
        float((forget - loss.target).square().mean() + 100 * (retain - retain0).square().mean()), rel=1e-4
    )
    changed = [name for name, value in now.state_dict().items() if not torch.equal(value, start.state_dict()[name])]
    assert changed == [f"model.layers.{block}.mlp.down_proj.weight" for block in range(3)]


def test_whp_equals_its_formula_and_starts_from_the_unreinforced_model(save_tiny_model):
    reinforcing = create_trainer(save_tiny_model())
    trainer = create_trainer(save_tiny_model())
    list(reinforcing.start_updates(iu.methods.Finetune(), reinforcing.settings))
    actual, start, now = compute_second_loss(trainer, iu.methods.WHP(alpha=5, reinforce_epochs=2).prepare(trainer))
    assert torch.equal(start.lm_head.weight, AutoModelForCausalLM.from_pretrained(save_tiny_model()).lm_head.weight)
    twins = [Anonymizer(FORGET, count_tokens).build_variants(question, 1)[1] for question in FORGET]
    baseline, reinforced, current = (
        stack_outputs(model, facts, lambda logits, *_: logits)
        for model, facts in ((start, twins), (reinforcing.network.model, FORGET), (now, FORGET))
    )
    generic = baseline - 5 * (reinforced - baseline).relu()
    assert actual == pytest.approx(float(cross_entropy(current, generic.softmax(-1))), rel=1e-4)


def test_accumulating_passes_equals_one_larger_batch(save_tiny_model):
    full_tokens = create_trainer(save_tiny_model(), batch_size=2)
    split = create_trainer(save_tiny_model(), batch_size=1, accumulate=2)
    losses = [list(trainer.start_updates(iu.methods.NPO(), trainer.settings)) for trainer in (full_tokens, split)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_reference_first_asked_for_after_training_began_raises(save_tiny_model):
    class Late:
        calls = 0

        def loss(self, step):
            self.calls += 1
            return step.forget.nll + (step.forget.kl if self.calls > 1 else 0)

    trainer = create_trainer(save_tiny_model())
    with pytest.raises(RuntimeError, match="from its first step"):
        list(trainer.start_updates(Late(), trainer.settings))
