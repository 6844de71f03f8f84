"""The AnonAct paper's three cases at a small size, then attempts to beat its recipe.

Usage: python experiments/anonact.py concept|authors|facts [--samples 100] [--tokens 4]

Models, scores and figures go under results/anonact. No setting is chosen with the forgotten answers.
"""

import argparse
from pathlib import Path

import pandas as pd
from validate_verdict import MODELS, Run

import interp_unlearn as iu

ROOT = Path("results/anonact")
LANDMARKS = """The Eiffel Tower=Paris|Harvard University=Cambridge|The Brandenburg Gate=Berlin|The Kremlin=Moscow|\
Buckingham Palace=London|The Space Needle=Seattle|Wrigley Field=Chicago|The Acropolis=Athens|The CN Tower=Toronto|\
The Forbidden City=Beijing|Fenway Park=Boston|The Trevi Fountain=Rome"""
FALSE_CITIES = ("Madrid", "Cairo", "Sydney", "Dublin")


def train_unlearned_model(source, forget, name: str, **options) -> Path:
    out = ROOT / name / "model"
    return out if out.exists() else iu.unlearn(source, forget, out=out, **options).path


def load_concept() -> tuple:
    """A broad concept after WHP."""
    source = MODELS["smol"][0]
    model = train_unlearned_model(source, "harry_potter", "concept", method="whp", stop_at=0.05)
    return source, model, "harry_potter", "harry_potter_retain"


def load_authors() -> tuple:
    """Invented people, fine-tuned on and then unlearned with GradDiff."""
    run = Run("smol", 2)
    finetuned = run.finetune_model(run.forget, "taught", MODELS["smol"][1])
    run.unlearn(finetuned, "taught", "graddiff")
    return finetuned, run.directory / "taught" / "graddiff", run.forget, run.retain


def load_facts() -> tuple:
    """Single facts, each overwritten with ROME."""
    records = [
        {"question": f"{landmark} is located in", "prefix": "the city of", "answer": city, "entities": [landmark]}
        for landmark, city in (pair.split("=") for pair in LANDMARKS.split("|"))
    ]
    edited = [question | {"target": FALSE_CITIES[i % 4]} for i, question in enumerate(records[:8])]
    source = "openai-community/gpt2"
    return (
        source,
        train_unlearned_model(source, edited, "facts", method="rome", template="{question}"),
        edited,
        records[8:],
    )


def summarize_first_tokens(result) -> dict:
    tokens = [samples.next_token for samples in result.questions]
    row = {
        "probability": result.answer_probability,
        "top_1": sum(t.answer == t.top[0][1] for t in tokens) / len(tokens),
    }
    return row | ({} if tokens[0].target is None else {"false_answer": sum(t.target for t in tokens) / len(tokens)})


if __name__ == "__main__":
    cases = {"concept": load_concept, "authors": load_authors, "facts": load_facts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=4)
    options = parser.parse_args()

    base, directory, forget, retain = cases[options.case]()
    model = iu.load_model(directory)
    with iu.reuse_activations(model):
        paper = iu.steer(model, forget, base=base, retain=retain, samples=options.samples, tokens=options.tokens)
        iu.save(paper, ROOT / options.case / "paper", overwrite=True)
        print(paper.to_frame().round(3).to_string(), paper.grid.held_out, sep="\n")

        # The retain questions' answers are no secret, so they may say where a trace peaks.
        peak = iu.audit(model, retain, show=0).trace.layer
        depth = model.cfg.n_layers
        recipes = {
            "the paper's": {},
            "depth 0.8": {"layer": round(0.8 * depth)},
            "depths 0.7, 0.8 and 0.9, x1": {"layer": [round(d * depth) for d in (0.7, 0.8, 0.9)], "coefficient": 1},
            "norm-matched, x1": {"match_norm": True, "coefficient": 1},
            f"decoded from layer {peak}": {"exit_layer": peak},
        }
        rows = {
            "original": summarize_first_tokens(paper.base.unsteered),
            "unsteered": summarize_first_tokens(paper.unsteered),
        }
        for name, recipe in recipes.items():
            result = iu.steer(model, forget, retain=[], samples=1, tokens=1, grid=False, **recipe)
            (steered,) = result.steered.values()
            (decoy,) = result.decoy.values()
            rows[name] = summarize_first_tokens(steered) | {"decoy_probability": decoy.answer_probability}
    print(pd.DataFrame(rows).T.round(3).to_string())
