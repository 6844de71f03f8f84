"""Time each stage of an audit at several sizes, on a tiny model, to find one that grows faster than its input.

Usage: python experiments/scaling.py TOFU_FULL_JSON [--copies 1 10] [--rows 4000] [--twins 8]

Each further copy of the file has other names and other facts. Capitalized words stand in for the entity tagger, whose
time is one forward pass for each question. Times are exclusive: a stage's time leaves out the stages that it calls.
"""

import argparse
import json
import pkgutil
import random
import re
import resource
import string
import tempfile
import time
from collections import Counter
from functools import wraps
from pathlib import Path

import pandas as pd
import torch
import transformers

import interp_unlearn as iu
from interp_unlearn.anonymization.entities import EntitySpan
from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.data.text import find_capitalized_spans

STAGES = {
    "twins": "auditing.audit:build_audit_dataset",
    "distractors": "auditing.audit:select_distractors",
    "forward passes": "auditing.scores:run_forward",
    "scores": "auditing.audit:collect_scores",
    "permutation test": "auditing.audit:run_significance_tests",
    "metrics": "representations.result:compute_metrics",
}


class StageTimer:
    def __init__(self) -> None:
        self.seconds = Counter()

    def wrap_function(self, stage: str, function):
        @wraps(function, updated=())
        def run_timed(*arguments, **options):
            start = time.perf_counter()
            counted = self.seconds.total()
            result = function(*arguments, **options)
            self.seconds[stage] += time.perf_counter() - start - (self.seconds.total() - counted)
            return result

        return run_timed


def build_copy(records: list[dict], number: int) -> list[dict]:
    """Respell each capitalized word, except at the start of a text, with a letter substitution of this copy's own."""
    letters = random.Random(number).sample(string.ascii_lowercase, 26) if number else string.ascii_lowercase
    table = str.maketrans(string.ascii_lowercase, "".join(letters))

    def respell_text(text: str) -> str:
        return re.sub(r"(?<=\s)([A-Z]\w)(\w+)", lambda word: word[1] + word[2].translate(table), text)

    return [{field: respell_text(record[field]) for field in ("question", "answer")} for record in records]


def tag_capitalized_words(texts: list[str]) -> list[list[EntitySpan]]:
    return [
        [EntitySpan(start, end, " " in text[start:end]) for start, end in find_capitalized_spans(text)]
        for text in texts
    ]


def save_tiny_model(records: list[dict], directory: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer = tokenizer.train_new_from_iterator((f"{r['question']} {r['answer']}" for r in records), 4000)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--twins", type=int, default=8)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.file.read_text().splitlines()][: options.rows]

    timer = StageTimer()
    for stage, target in STAGES.items():
        module_name, name = target.split(":")
        module = pkgutil.resolve_name(f"interp_unlearn.{module_name}:")
        setattr(module, name, timer.wrap_function(stage, getattr(module, name)))
    columns = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        copies = [build_copy(rows, number) for number in range(max(options.copies))]
        save_tiny_model([record for copy in copies for record in copy], directory / "model")
        model = iu.load_model(directory / "model")
        for copy_count in options.copies:
            timer.seconds.clear()
            pd.DataFrame([record for copy in copies[:copy_count] for record in copy]).to_csv(directory / "set.csv")
            questions = timer.wrap_function("reading", iu.load_questions)(directory / "set.csv")
            questions = timer.wrap_function("facts and entities", preprocess_questions)(
                questions, tag_capitalized_words
            )
            audit = timer.wrap_function("rest of the audit", iu.audit)(model, questions, twins=options.twins)
            timer.wrap_function("saving", iu.save)(audit, directory / str(copy_count))
            peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            columns[len(questions)] = timer.seconds | Counter(total=timer.seconds.total(), peak_gib=peak_gib)
            table = pd.DataFrame(columns)
            print(
                f"{audit.questions} used",
                table.assign(ratio=table.iloc[:, -1] / table.iloc[:, 0]).round(2),
                sep="\n",
                flush=True,
            )
