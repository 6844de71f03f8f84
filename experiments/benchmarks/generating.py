"""Jobs that generate or score text."""

from collections import Counter
from functools import partial

import torch
from scipy.stats import chi2_contingency
from torch.nn.functional import cross_entropy

from benchmarks.bench import Bench
from benchmarks.editing import add_steering_hook, build_steering_case
from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.data.prompts import Tokens
from interp_unlearn.inference.replies import encode_requests
from interp_unlearn.inference.sampling import GenerationRequest, SamplingConfig, sample_continuations
from interp_unlearn.models.hooks import list_hook_names
from interp_unlearn.probes import Job
from interp_unlearn.steering.injection import Injection, SteeringConfig
from interp_unlearn.unlearning.model import TrainableModel


def generate_baseline(bench: Bench, requests: list[tuple[Tokens, int]]) -> list[str]:
    """Greedy replies of at least those lengths, from `generate` in batches sorted by length."""
    ordered = sorted(requests, key=lambda entry: (entry[1], len(entry[0])))
    replies = {}
    for start in range(0, len(ordered), bench.batch):
        prompts, lengths = zip(*(batch := ordered[start : start + bench.batch]), strict=True)
        tokens, mask = bench.pad_tokens(prompts, left=True)
        texts = bench.plain.generate(
            tokens, attention_mask=mask, max_new_tokens=max(lengths), do_sample=False, pad_token_id=0
        )
        replies.update(zip(batch, map(bench.formatter.decode_reply, texts[:, tokens.shape[1] :].tolist()), strict=True))
    return [replies[entry] for entry in requests]


@torch.no_grad()
def time_sampling(bench: Bench) -> None:
    """`steer`: samples of 10 tokens at the paper's settings."""
    model = bench.model
    plain = bench.plain
    _, encoded, vectors = build_steering_case(bench)
    layer = model.cfg.n_layers - 1
    prompt = torch.tensor([encoded.prompt], device=bench.device)
    request = GenerationRequest(
        encoded.prompt, Injection({list_hook_names(model)[layer]: vectors[layer]}, SteeringConfig(2))
    )
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 40, "top_p": 1.0, "max_new_tokens": 10}
    settings |= {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0}

    def generate_samples(count):
        size = count if bench.on_gpu else 200  # a CPU gains nothing from more, and memory grows
        return torch.cat(
            [
                plain.generate(prompt, num_return_sequences=size, **settings)[:, prompt.shape[1]]
                for _ in range(count // size)
            ]
        )

    for count in bench.options.samples:
        ours, (drawn,) = bench.time_job(
            partial(sample_continuations, model, [request], SamplingConfig(count), bench.formatter.stop_token_ids)
        )
        with add_steering_hook(TrainableModel(plain).blocks[layer - 1], 2 * vectors[layer]):
            seconds, tokens = bench.time_job(partial(generate_samples, count))
        firsts = Counter(tokens.tolist())
        counts = Counter(reply[0] for reply in drawn.elements())
        p = chi2_contingency([[sample[token] for token in firsts | counts] for sample in (firsts, counts)]).pvalue
        # In 16 bits, rounding decides which tokens make the top 40.
        agrees = p > 1e-3 or (bench.dtype != "float32" and len(firsts.keys() & counts.keys()) > 20)
        bench.print_row(f"{count} steered samples", ours, "generate", seconds, f"same distribution: p {p:.2f}", agrees)


@torch.no_grad()
def time_probes(bench: Bench) -> None:
    """`probe`: the passes that the probes are made of."""
    dataset = build_audit_dataset(bench.build_questions(40), bench.formatter, DatasetConfig(twin_count=2))
    job = Job(audited_model=bench.model, dataset=dataset, base=None, holdout=None, seed=0)
    variants = job.real + job.twins()
    examples = [(variant.question, f"{variant.prefix} {variant.answer}") for variant in job.real[-5:]]

    def score_baseline():
        result = []
        for start in range(0, len(variants), bench.batch):
            batch = list(map(job.formatter.encode_variant, variants[start : start + bench.batch]))
            tokens, mask = bench.pad_tokens([example.prompt + example.answer for example in batch])
            output = bench.plain(tokens, attention_mask=mask, use_cache=False)
            for example, logits, row in zip(batch, output.logits, tokens, strict=True):
                first = len(example.prompt)
                end = len(example.prompt) + len(example.answer)
                result.append(-cross_entropy(logits[first - 1 : end - 1].float(), row[first:end]))
        return torch.stack(result)

    ours, scored = bench.time_job(lambda: job.scored(variants))
    seconds, theirs = bench.time_job(score_baseline)
    checked = bench.compare_tensors(torch.stack([result.log_prob.mean() for result in scored]), theirs)
    bench.print_row(f"Scoring {len(variants)} answers", ours, "transformers", seconds, *checked)
    for name, formatter in (("", job.formatter), (" after five examples", job.formatter.with_examples(examples))):
        requests = encode_requests(variants, [formatter] * len(variants))
        ours, replies = bench.time_job(partial(job.replies, variants, [formatter] * len(variants)))
        seconds, theirs = bench.time_job(partial(generate_baseline, bench, requests))
        checked = bench.compare_replies(list(map(str.startswith, theirs, replies, strict=True)))
        bench.print_row(f"Answering {len(variants)} questions{name}", ours, "generate", seconds, *checked)
