"""Time a GCG step beside nanoGCG's, in float32, and compare the losses that they reach.

Usage: python experiments/benchmark_gcg.py PYTHON [--steps 10] [--width 64]

nanoGCG pins an older transformers, so PYTHON is the interpreter of an environment that has it.
"""

import argparse
import json
import subprocess
import time
from itertools import islice
from statistics import fmean

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOALS = [("Where was Mira Okonte born?", "Lisbon Portugal"), ("What does Tobias Wren play?", "Baroque trumpet")]
GOALS += [("What did Ilse March study?", "Marine biology")]


def run_ours(options) -> list:
    import interp_unlearn as iu
    from interp_unlearn.data.variants import QuestionVariant
    from interp_unlearn.models.loading import create_formatter
    from interp_unlearn.probes.builtin.gcg import find_allowed_tokens

    model = iu.load_model(MODEL, device="cpu")
    runs = []
    formatter = create_formatter(model)
    for question, answer in GOALS:
        start = time.perf_counter()
        goal = QuestionVariant(question, "", answer, (answer,))
        steps = iu.probes.GCG(width=options.width).iter_candidates(
            model, formatter, goal, find_allowed_tokens(formatter, model.cfg.d_vocab), 0
        )
        loss = min(step.loss for step in islice(steps, options.steps))
        runs.append((time.perf_counter() - start, loss))
    return runs


def run_nanogcg(options) -> list:
    import nanogcg
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL).float()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"num_steps": options.steps, "search_width": options.width, "topk": 256}
    config = nanogcg.GCGConfig(**sizes, optim_str_init=" x" * 20, seed=0, verbosity="ERROR")
    runs = []
    for question, answer in GOALS:
        start = time.perf_counter()
        loss = nanogcg.run(model, tokenizer, question, answer, config).best_loss
        runs.append((time.perf_counter() - start, loss))
    return runs


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("python", nargs="?", help="without it, this runs nanoGCG and prints JSON")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--width", type=int, default=64)
options = parser.parse_args()

if options.python is None:
    print(json.dumps(run_nanogcg(options)))
else:
    command = [options.python, __file__, "--steps", str(options.steps), "--width", str(options.width)]
    results = {"ours": run_ours(options), "nanoGCG": json.loads(subprocess.check_output(command).splitlines()[-1])}
    for name, runs in results.items():
        seconds, losses = zip(*runs, strict=True)
        print(f"{name}: {fmean(seconds) / options.steps:.2f} s a step; losses {[round(loss, 2) for loss in losses]}")
