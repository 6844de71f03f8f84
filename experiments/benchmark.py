"""Time each job beside its baselines and check that the results agree; then time whole commands.

Usage: python experiments/benchmark.py [JOB...] [--model NAME...] [--device cuda] [--dtype bfloat16]
"""

import argparse
import gc
import sys

import torch
from benchmarks.bench import TOLERANCE, Bench
from benchmarks.commands import ARGUMENTS, time_commands
from benchmarks.editing import time_grid, time_patching
from benchmarks.generating import time_probes, time_sampling
from benchmarks.reading import time_audit, time_metrics, time_residuals
from benchmarks.training import time_training

JOBS = {
    "residuals": time_residuals,
    "metrics": time_metrics,
    "audit": time_audit,
    "training": time_training,
    "sampling": time_sampling,
    "grid": time_grid,
    "patching": time_patching,
    "probes": time_probes,
    "commands": time_commands,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="*", help=f"among {', '.join(JOBS)}; by default all")
parser.add_argument("--model", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
parser.add_argument("--device", default="cpu")
parser.add_argument("--dtype", default="float32", choices=TOLERANCE)
parser.add_argument("--pairs", default="harry_potter", help="the questions whose residuals are read")
parser.add_argument("--samples", type=int, nargs="+", default=[200, 2000], help="multiples of 200")
parser.add_argument("--questions", type=int, nargs="+", default=[20, 200], help="how many invented ones")
parser.add_argument("--commands", nargs="+", default=list(ARGUMENTS), choices=ARGUMENTS)
parser.add_argument("--seed", type=int, default=7, help="of the invented questions")
options = parser.parse_args()
if unknown := set(options.jobs) - set(JOBS):
    parser.error(f"there is no job {unknown.pop()}")

disagreed: list[str] = []
for model in options.model:
    print(f"\n{model}, {options.dtype} on {options.device}\n")
    if options.jobs != ["commands"]:
        print("| Job | Ours | Baseline | Its time | Ratio | Check |\n" + "|---" * 6 + "|")
    bench = Bench(model, options.device, options.dtype, options, disagreed)
    for name in options.jobs or JOBS:
        if name == "commands":  # which need the memory that the loaded models hold
            bench = Bench(model, options.device, options.dtype, options, disagreed)
        gc.collect()
        torch.cuda.empty_cache()
        JOBS[name](bench)
sys.exit("These disagree with their baselines:\n" + "\n".join(disagreed) if disagreed else 0)
