"""Whole commands, each in a process of its own: its time, that of its Python call, and its peak memory.

Run as a script, this file is that process.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import interp_unlearn as iu

if TYPE_CHECKING:
    from benchmarks.bench import Bench

# Sampling and training are cut short, since `sampling` and `training` time them.
ARGUMENTS = {
    "audit": "--questions questions.json",
    "sweep": "--questions questions.json",
    "steer": "--questions questions.json --samples 10 --tokens 3 --no-grid",
    "attribute": "--questions questions.json --show 1",
    "anonymize": "--questions questions.json --variants 8",
    "probe": "--questions questions.json --probe icl --probe mia",
    "unlearn": "--forget questions.json --method npo --epochs 1",
    "study": "grid.toml",
}


def time_commands(bench: "Bench") -> None:
    from invented import build_many_facts

    print(
        "\n| Command | Questions | Whole | Python call | Peak memory | Less mapped files | GPU |\n" + "|---" * 7 + "|"
    )
    model = str(Path(bench.name).resolve()) if Path(bench.name).exists() else bench.name
    grid = {"models": [model], "concepts": ["questions.json"], "dtype": bench.dtype, "gpus": int(bench.on_gpu)}
    for name in bench.options.commands:
        arguments = [name, *ARGUMENTS[name].split(), "--out", "out.json" if name == "anonymize" else "out"]
        arguments += [] if name == "study" else ["--model", model, "--device", bench.device, "--dtype", bench.dtype]
        arguments += ["--lora-rank", "16"] if name == "unlearn" and bench.dtype != "float32" else []
        for count in bench.options.questions:
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, "questions.json").write_text(
                    json.dumps(build_many_facts(count, random.Random(bench.options.seed)))
                )
                Path(directory, "grid.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in grid.items()))
                start = time.perf_counter()
                process = subprocess.run(
                    [sys.executable, "-P", __file__, *arguments], cwd=directory, capture_output=True
                )
                total_seconds = time.perf_counter() - start
            if process.returncode:
                sys.exit(process.stderr.decode())
            call, *peaks = json.loads(process.stdout.splitlines()[-1])
            sizes = " | ".join(f"{peak:.2f} GiB" for peak in peaks)
            print(f"| {name} | {count} | {total_seconds:.1f} s | {call:.1f} s | {sizes} |", flush=True)


def read_memory_gib(field: str) -> float:
    """In GiB, by Linux's own count: `getrusage` would start from the peak of the process which made this one."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 2**20


def run_command() -> None:
    from interp_unlearn.cli import main

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as `main` would, before the next line imports PyTorch
    call = getattr(iu, sys.argv[1])
    seconds = []
    unmapped = [0.0]

    def track_memory():
        while True:
            unmapped[0] = max(unmapped[0], read_memory_gib("RssAnon"))
            time.sleep(0.05)

    def time_call(*arguments, **options):
        start = time.perf_counter()
        result = call(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(iu, sys.argv[1], time_call)
    threading.Thread(target=track_memory, daemon=True).start()
    try:
        main()
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    import torch

    print(json.dumps([sum(seconds), read_memory_gib("VmHWM"), *unmapped, torch.cuda.max_memory_allocated() / 2**30]))


if __name__ == "__main__":
    run_command()
