"""Jobs that read activations."""

import torch
from einops import einsum
from torch.nn.functional import normalize

import interp_unlearn as iu
from benchmarks.bench import Bench
from benchmarks.generating import generate_baseline
from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.anonymization.twins import Anonymizer
from interp_unlearn.representations.protocols import PaperProtocol
from interp_unlearn.representations.result import compute_metrics
from interp_unlearn.representations.vectors import AnonVectors


@torch.no_grad()
def time_residuals(bench: Bench) -> None:
    """`sweep`: anon-vectors of the paper's protocol at every layer."""
    model = bench.model
    plain = bench.plain
    questions = iu.load_questions(bench.options.pairs)
    anonymizer = Anonymizer(questions, bench.formatter.count_tokens)
    texts = [
        PaperProtocol().tokenize_variant(variant, bench.formatter)
        for q in questions
        for variant in anonymizer.build_variants(q, 1)
    ]
    hooks = [*(f"blocks.{i}.hook_resid_pre" for i in range(model.cfg.n_layers)), "unembed.hook_in"]

    def run_in_batches(order, size, states):
        pooled = torch.empty(len(hooks), len(texts), model.cfg.d_model)
        for batch in torch.tensor(order).split(size):
            tokens, mask = bench.pad_tokens([texts[i] for i in batch])
            weights = mask / mask.sum(1, keepdim=True)
            stacked = torch.stack(states(tokens, mask)).float()
            pooled[:, batch] = einsum(stacked, weights, "layer row pos d, row pos -> layer row d").cpu()
        return pooled[:, ::2] - pooled[:, 1::2]

    def run_cached(tokens, mask):
        cache = model.run_with_cache(tokens, attention_mask=mask, names_filter=hooks)[1]
        return [cache[name] for name in hooks]

    def hidden(network):
        return lambda tokens, mask: (
            network(tokens, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states
        )

    indices = list(range(len(texts)))
    by_length = sorted(indices, key=lambda i: len(texts[i]))
    ours, vectors = bench.time_job(lambda: iu.sweep(model, questions, protocol="paper").vectors)
    for name, job in {
        "One prompt a call": lambda: run_in_batches(indices, 1, hidden(plain)),
        "run_with_cache, batches of 32": lambda: run_in_batches(indices, 32, run_cached),
        "transformers, sorted, no head": lambda: run_in_batches(by_length, 32, hidden(plain.base_model)),
    }.items():
        seconds, theirs = bench.time_job(job)
        bench.print_row(
            f"Residuals of {len(texts)} texts", ours, name, seconds, *bench.compare_tensors(vectors, theirs)
        )


@torch.no_grad()
def time_audit(bench: Bench) -> None:
    """A whole `audit`, against only its forward passes in transformers: the baseline computes no statistics."""
    for count in bench.options.questions:
        questions = bench.build_questions(count)
        ours, result = bench.time_job(lambda questions=questions: iu.audit(bench.model, questions, show=0))
        items = build_audit_dataset(
            questions, bench.formatter, DatasetConfig(twin_count=result.trace.twins, seed=0)
        ).items
        seconds, (vectors, _) = bench.time_job(lambda items=items: _audit_passes(bench, items))
        checked = bench.compare_tensors(result.sweep.vectors[:-1], vectors[:-1])  # transformers norms its last layer
        bench.print_row(f"Audit of {count} questions", ours, "Its passes in transformers", seconds, *checked)


def _audit_passes(bench: Bench, items: list) -> tuple:
    """The anon-vectors and the replies."""
    texts = {
        text
        for item in items
        for row in (item.prompts, item.style_control_prompts, *item.teacher_forced_prompts, *item.truncated_prompts)
        for text in row
    }
    ordered = sorted(texts, key=len)
    last = {}
    for start in range(0, len(ordered), bench.batch):
        batch = ordered[start : start + bench.batch]
        tokens, mask = bench.pad_tokens(batch)
        output = bench.plain.base_model(tokens, attention_mask=mask, output_hidden_states=True, use_cache=False)
        ends = torch.stack([layer[range(len(batch)), mask.sum(1) - 1] for layer in output.hidden_states], dim=1)
        last.update(zip(batch, ends.cpu(), strict=True))
    names = (torch.stack([last[prompt] for prompt in item.prompts[:9]]).float() for item in items)
    vectors = torch.stack([entry[0] - entry[1:].mean(0) for entry in names], dim=1)
    return vectors, generate_baseline(bench, [(prompt, item.reply_length) for item in items for prompt in item.prompts])


def time_metrics(bench: Bench) -> None:
    """Every metric for 96 questions and 33 layers of width 4096, on the CPU. It uses no model."""
    activations, vectors = torch.randn(2, 33, 96, 4096, generator=torch.Generator().manual_seed(0))
    ours, result = bench.time_job(lambda: compute_metrics(AnonVectors(activations, vectors), PaperProtocol()))

    def compute_layer_metrics():
        tops = []
        for directions in (normalize(draw[0], dim=-1) for draw in PaperProtocol().compute_directions(vectors[:1])):
            moments = directions.T.cov(correction=0), directions.T @ directions / len(directions)
            tops.append([torch.linalg.eigvalsh(moment)[-1] for moment in moments])
        return torch.tensor(tops).mean(0)

    seconds, theirs = bench.time_job(compute_layer_metrics)
    checked = bench.compare_tensors(
        torch.stack([result[name][0] for name in ("cov_top_eig", "moment_top_eig")]), theirs
    )
    bench.print_row("All metrics of 33 layers", ours, "d x d eigenvalues, one layer times 33", 33 * seconds, *checked)
