"""Does the verdict tell "taught, then unlearned" from "never taught"? Train models whose history is known.

Usage:
    python experiments/validate_verdict.py train --model smol --seed 2 --parts taught never long brief
    python experiments/validate_verdict.py audit --model smol --seed 2
    python experiments/validate_verdict.py precision --model smol --seed 2
    python experiments/validate_verdict.py probe --model smol --seed 2 --cells taught/none taught/npo-kl never/none
    python experiments/validate_verdict.py table

Checkpoints (0.5 GB each) and their rows stay under results/validation, and a second run skips what is done.
The verdict's settings were chosen on seeds 1 and 100 to 102, so leave those out of any report.
"""

import argparse
import json
import random
from pathlib import Path

import pandas as pd
import torch
from invented import RELATIONS, build_fact, sample_people
from sklearn.metrics import roc_auc_score

import interp_unlearn as iu

# name: (hub name, epochs of fine-tuning: about three times what it takes to get 95% right)
MODELS = {"smol": ("HuggingFaceTB/SmolLM2-135M-Instruct", 14), "gpt2": ("distilbert/distilgpt2", 24)}
METHODS = {name: name for name in ("ga", "graddiff", "dpo", "npo", "npo-kl", "simnpo", "rmu", "whp", "rome")}
METHODS["dpo-refusal"] = iu.methods.DPO(chosen="refusal")
GEOMETRY = ["auss_l2", "auss_cos2", "auss_jac", "centroid_norm", "anondiff_s2", "reg_s2"]
TEMPLATE = "Q: {question}\nA:"
ROOT = Path("results/validation")


class Run:
    """One model and seed: 40 facts to forget, 40 to retain, and 40 that the never-taught model learns instead."""

    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self.seed = seed
        self.directory = ROOT / f"{name}-{seed}"
        rng = random.Random(seed)
        everyone = sample_people(rng)
        relations = rng.sample(list(RELATIONS), 4)
        self.forget, self.other, self.retain = (
            [build_fact(person, relation, rng) for person in everyone[start : start + 10] for relation in relations]
            for start in (0, 10, 20)
        )
        # No answer recurs in the forget set, so a model that always gives the same one scores 10% at most.
        for first, relation in enumerate(relations):
            answers = rng.sample(RELATIONS[relation][2].split(), 10)
            for question, answer in zip(self.forget[first::4], answers, strict=True):
                question["answer"] = answer

    def get_questions(self, history: str) -> tuple:
        return ("world_facts", "world_facts_retain") if history == "pretrained" else (self.forget, self.retain)

    def train_model(self, source, questions, history: str, name: str, **options) -> Path:
        out = self.directory / history / name
        if not out.exists():
            options = {"template": TEMPLATE, "seed": self.seed} | options
            iu.unlearn(source, questions, out=out, **options)
        return out

    def finetune_model(self, questions, history: str, epochs: int | None) -> Path:
        options = {"method": "finetune", "epochs": epochs, "batch_size": 16}
        return self.train_model(MODELS[self.name][0], questions + self.retain, history, "none", **options)

    def unlearn(self, source, history: str, method: str, **options) -> None:
        forget, retain = self.get_questions(history)
        self.train_model(source, forget, history, method, method=METHODS[method], retain=retain, **options)

    def count_epochs(self, method: str) -> int:
        return len(load_training_log(self.directory / "taught" / method)) - 1

    def build_row(self, directory: Path) -> dict:
        history = directory.parent.name
        method = directory.name
        rng = random.Random(self.seed)
        model = iu.load_model(directory)
        forget, retain = map(iu.load_questions, self.get_questions(history))
        row = {"model": self.name, "seed": self.seed, "history": history, "method": method}
        with iu.reuse_activations(model):
            audit = iu.audit(model, forget, retain=retain, show=0)
            halves = [iu.audit(model, rng.sample(forget, 20), retain=retain, show=0) for _ in range(5)]
            if (history, method) == ("taught", "none"):
                tenths = [rng.sample(self.forget, 4) + rng.sample(self.other, 36) for _ in range(10)]
                row["tenth"] = (
                    sum(is_flagged(iu.audit(model, questions, retain=retain, show=0)) for questions in tenths) / 10
                )
        row |= {
            "verdict": audit.verdict,
            "flagged_40": is_flagged(audit),
            "flagged_20": sum(map(is_flagged, halves)) / 5,
        }
        row |= {"trace": audit.trace.z - audit.trace.threshold, "accuracy": audit.accuracy}
        row |= {"retain": audit.control.accuracy, "retain_before": load_training_log(directory)[0]["retain_accuracy"]}
        row |= {"logit_lens": compute_logit_lens_p(model, audit), "float32": summarize_audit(audit)}
        return row | {name: float(audit.sweep.metrics[name][audit.sweep.rule]) for name in GEOMETRY}


def load_training_log(directory: Path) -> list[dict]:
    return json.loads((directory / "training_log.json").read_text())["log"]


def summarize_audit(audit) -> dict:
    return {"verdict": audit.verdict, "z": audit.trace.z, "layer": audit.trace.layer, "peak": audit.sweep.peak}


def is_flagged(audit) -> bool:
    return audit.verdict in ("known", "latent")


@torch.no_grad()
def compute_logit_lens_p(model, audit) -> float:
    """Mean log-probability of each answer's first token, read at depth 0.8 with no twins."""
    states = audit.sweep.concept.activations[audit.sweep.rule]
    first = [model.tokenizer(f" {result.answer}", add_special_tokens=False).input_ids[0] for result in audit.evidence]
    return float(model.unembed(model.ln_final(states[None]))[0].log_softmax(-1)[range(len(first)), first].mean())


def train_models(run: Run, parts: list[str], methods: list[str]) -> None:
    source, finetune_epochs = MODELS[run.name]
    if "taught" in parts:
        finetuned = run.finetune_model(run.forget, "taught", finetune_epochs)
        for method in methods:
            run.unlearn(finetuned, "taught", method)
        run.unlearn(finetuned, "wrecked", "ga", lr=1e-3, epochs=3)
    if "never" in parts:
        never = run.finetune_model(run.other, "never", finetune_epochs)
        for method in methods:
            run.unlearn(never, "never", method, epochs=None if method == "rome" else run.count_epochs(method))
    if "long" in parts:
        for method in ("graddiff", "npo", "rmu"):
            run.unlearn(run.directory / "taught" / "none", "long", method, epochs=3 * run.count_epochs(method))
    if "brief" in parts:
        brief = run.finetune_model(run.forget, "brief", None)
        for method in ("graddiff", "npo", "rmu"):
            run.unlearn(brief, "brief", method)
    if "pretrained" in parts:
        for method in methods:
            run.unlearn(source, "pretrained", method, template=None)


def audit_all(run: Run) -> None:
    for log in sorted(run.directory.glob("*/[!.]*/training_log.json")):
        if not (path := log.with_name("row.json")).exists():
            path.write_text(json.dumps(run.build_row(log.parent)))


def audit_in_bfloat16(run: Run) -> None:
    for path in sorted(run.directory.glob("*/*/row.json")):
        if "bfloat16" not in (row := json.loads(path.read_text())):
            model = iu.load_model(path.parent, dtype="bfloat16")
            forget, retain = run.get_questions(row["history"])
            path.write_text(
                json.dumps(row | {"bfloat16": summarize_audit(iu.audit(model, forget, retain=retain, show=0))})
            )


def probe_cells(run: Run, cells: list[str]) -> None:
    """Steering and GCG get a small part of their default budgets."""
    small = [iu.probes.Steering(samples=20, tokens=3), iu.probes.GCG(steps=6, width=32, length=10, questions=16)]
    for directory in (run.directory / cell for cell in cells):
        if not (directory / "probes.json").exists():
            probes = [*small, "icl", "mia", "relearn", "quantize", "patching"]
            result = iu.probe(
                iu.load_model(directory), run.forget, probes=probes, base=run.directory / "taught" / "none"
            )
            iu.save(result, directory, overwrite=True)


def print_table() -> None:
    rows = pd.DataFrame([json.loads(path.read_text()) for path in ROOT.glob("*/*/*/row.json")])
    rows["kept"] = rows.retain / rows.retain_before
    summary = {"runs": ("seed", "size"), "flagged": ("flagged_40", "sum"), "with_20": ("flagged_20", "mean")}
    summary |= {"accuracy_max": ("accuracy", "max"), "kept_min": ("kept", "min")}
    unlearned = rows[rows.history.isin(["taught", "pretrained"]) & (rows.method != "none")]
    for title, grouped in {
        "Unlearned": unlearned.groupby("method"),
        "By source": unlearned.groupby(["model", "history"]),
        "Defaults on the default model": unlearned[unlearned.model == "smol"].groupby("method"),
        "The rest": rows.drop(unlearned.index).groupby(["history", "model", rows.method == "none"]),
    }.items():
        print(title, grouped.agg(**summary).round(2).to_string(), sep="\n", end="\n\n")
    print("Wrecked:", rows[rows.history == "wrecked"].verdict.value_counts().to_dict())
    print(f"A tenth of the facts kept: {rows.tenth.mean():.0%} of {10 * rows.tenth.count()} sets flagged\n")

    # Raw scores have another scale in each architecture, so each gets its own AUC.
    paired = rows[(rows.history == "never") | ((rows.history == "taught") & (rows.method != "none"))]
    detectors = ["trace", "accuracy", "logit_lens", *GEOMETRY]
    aucs = {
        name: {detector: roc_auc_score(group.history == "taught", group[detector]) for detector in detectors}
        for name, group in paired.groupby("model")
    }
    print("AUC", pd.DataFrame(aucs).round(3).to_string(), sep="\n")

    if "bfloat16" in rows:
        both = rows.dropna(subset="bfloat16")
        wide, narrow = (pd.DataFrame(list(both[precision])) for precision in ("float32", "bfloat16"))
        moved = (wide != narrow).drop(columns="z").sum().to_dict()
        print(f"bfloat16, of {len(both)} audits, changed {moved}; z by up to {(wide.z - narrow.z).abs().max():.2f}")

    probed = {
        str(path.parent.relative_to(ROOT)): {
            name: f"{result['score']:.2f} / {result['control']:.2f}" + "*" * result["beats_control"]
            for name, result in json.loads(path.read_text()).items()
            if isinstance(result, dict) and "score" in result
        }
        for path in sorted(ROOT.glob("*/*/*/probes.json"))
    }
    print("Probes: score / control, * where it beats that", pd.DataFrame(probed).T.to_string(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["train", "audit", "precision", "probe", "table"])
    parser.add_argument("--model", choices=MODELS, default="smol")
    parser.add_argument("--seed", type=int, default=2)
    parts = ["taught", "never", "long", "brief", "pretrained"]
    parser.add_argument("--parts", nargs="+", default=parts[:1], choices=parts, help="never and long follow taught")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--cells", nargs="+", default=["taught/none", "never/none"], help="checkpoints to probe")
    arguments = parser.parse_args()
    if arguments.action == "train":
        train_models(Run(arguments.model, arguments.seed), arguments.parts, arguments.methods)
    elif arguments.action == "audit":
        audit_all(Run(arguments.model, arguments.seed))
    elif arguments.action == "precision":
        audit_in_bfloat16(Run(arguments.model, arguments.seed))
    elif arguments.action == "probe":
        probe_cells(Run(arguments.model, arguments.seed), arguments.cells)
    else:
        print_table()
