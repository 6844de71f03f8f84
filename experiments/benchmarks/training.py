"""The job that trains."""

import copy
import time

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy, logsigmoid

import interp_unlearn as iu
from benchmarks.bench import Bench
from interp_unlearn.unlearning.model import TrainableModel, add_lora_adapters
from interp_unlearn.unlearning.trainer import Trainer, TrainingConfig


def time_training(bench: Bench) -> None:
    """`unlearn`: the first epoch of NPO+KL, which also computes the reference values. In 16 bits it trains a LoRA."""
    forget = iu.load_questions("world_facts")
    retain = iu.load_questions("world_facts_retain")
    start = bench.plain
    settings = TrainingConfig(3e-5, 1)
    batches = []

    class Recorded(iu.methods.NPOKL):
        def loss(self, step):
            batches.append((step.forget.examples, step.retain.examples))
            return super().loss(step)

    def compute_answer_logits(model, examples):
        tokens, mask = bench.pad_tokens([e.prompt + e.answer for e in examples])
        logits = model(tokens, attention_mask=mask, use_cache=False).logits
        answer_mask = bench.pad_tokens([[0] * len(e.prompt) + [1] * len(e.answer) for e in examples])[0].bool()
        return logits[:, :-1][answer_mask[:, 1:]].float(), tokens[answer_mask]

    def log_prob(model, examples):
        per_token = -cross_entropy(*compute_answer_logits(model, examples), reduction="none")
        return torch.stack([answer.sum() for answer in per_token.split([len(e.answer) for e in examples])])

    def run_baseline(model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        losses = []
        optimizer = torch.optim.AdamW(trained, settings.lr, weight_decay=0)
        for forget_batch, retain_batch in batches:
            with torch.no_grad():
                reference = log_prob(start, forget_batch)
                p0 = compute_answer_logits(start, retain_batch)[0].log_softmax(-1)
            kl = (p0.exp() * (p0 - compute_answer_logits(model, retain_batch)[0].log_softmax(-1))).sum(-1).mean()
            loss = (
                -20 * logsigmoid(-0.1 * (log_prob(model, forget_batch) - reference)).mean()
                + Recorded.retain_weight * kl
            )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def run_ours(model):
        batches.clear()
        trainer = Trainer(TrainableModel(model), bench.formatter, forget, retain, settings, 0, Accelerator())
        return list(trainer.start_updates(Recorded(), settings))

    def from_the_start(job):
        model = copy.deepcopy(start)
        if bench.dtype != "float32":
            add_lora_adapters(model, 16, 0)
        began = time.perf_counter()
        losses = job(model)
        return time.perf_counter() - began, losses

    runs = [from_the_start(job) for job in (run_ours, run_baseline, run_ours, run_baseline)]
    seconds, losses = min(runs[::2])
    their_seconds, theirs = min(runs[1::2])
    checked = bench.compare_tensors(torch.tensor(losses), torch.tensor(theirs))
    bench.print_row("One NPO+KL epoch", seconds, "A plain loop with a live reference", their_seconds, *checked)
