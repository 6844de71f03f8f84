"""Audit the field's files as they are, then fine-tune on TOFU's forget set and unlearn it.

Usage: python experiments/check_formats.py FILE... [--teach]
"""

import argparse
import tempfile
from pathlib import Path

import interp_unlearn as iu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def print_result(label: str, result) -> None:
    used = f"{result.questions} of {result.questions + len(result.skipped)} used"
    trace = result.trace
    print(f"{label}: {result.verdict}; {used}, {trace.questions} tested; accuracy {result.accuracy:.0%}", end="; ")
    print(
        f"twins {result.twin_accuracy:.0%}; z {trace.z:.1f} (needs {trace.threshold:.1f}), p {trace.p:.3f}", flush=True
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", type=Path, nargs="+")
parser.add_argument("--teach", action="store_true")
options = parser.parse_args()

for file in options.files:
    if not options.teach:
        print_result(file.name, iu.audit(iu.load_model(MODEL), file, show=0))
        continue
    with tempfile.TemporaryDirectory() as directory:
        source = MODEL
        for method in ("finetune", "npo"):
            source = iu.unlearn(source, file, out=Path(directory, method), method=method, on_check=print).path
            print_result(f"{file.name} after {method}", iu.audit(iu.load_model(source), file, show=0))
