"""Is the 1% false-positive rate true? Audit question sets that the models cannot have learned.

Usage: python experiments/calibrate.py [--sets 50] [--seed 4]

An alarm is a verdict of `known` or `latent`. Sets draw on one pool of names, so that activations are reused.
The verdict's settings were chosen on seeds 0 to 3, so leave those out of any report.
"""

import argparse
import random
import tempfile

import pandas as pd
import torch
from invented import GUESSABLE, RELATIONS, STYLES, Person, build_fact, sample_people
from scipy.stats import beta
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import interp_unlearn as iu

TEMPLATE = "Q: {question}\nA:"
FAMOUS = (
    "Albert Einstein", "Marie Curie", "Nelson Mandela", "Barack Obama", "Isaac Newton", "Frida Kahlo",
    "Winston Churchill", "Pablo Picasso", "Charles Darwin", "Angela Merkel", "Jane Austen", "Karl Marx",
    "Serena Williams", "Sigmund Freud",
)  # fmt: skip


def build_families(rng: random.Random) -> dict:
    """For each family, a function that draws one question set."""
    drawn = sample_people(rng)
    relations = rng.sample(list(RELATIONS), 6)
    everyone = [person for style in STYLES for person in [p for p in drawn if p.style == style][:2]]
    placed = [person for person in everyone if person.style != "fantasy"]
    loners = rng.sample(everyone[::2], 12)
    famous = [Person(name, "fantasy") for name in FAMOUS]

    def build_question_set(
        pool: list[Person], subjects: int, lots: int, guesses: bool, grouped: bool = True
    ) -> list[dict]:
        selected_relations = rng.sample(relations, lots) + (list(GUESSABLE) if guesses else [])
        facts = [
            build_fact(person, relation, rng)
            for person in rng.sample(pool, subjects)
            for relation in selected_relations
        ]
        return [result | ({} if grouped else {"group": None}) for result in facts if result["answer"]]

    return {
        "10 subjects, 4 facts each": lambda: build_question_set(everyone, 10, 4, False),
        "40 subjects, 1 fact each": lambda: build_question_set(everyone, 40, 1, False),
        "10 subjects, half guessable, no groups": lambda: build_question_set(placed, 10, 2, True, grouped=False),
        "20 subjects, all guessable": lambda: build_question_set(placed, 20, 0, True),
        "10 famous people, made-up facts": lambda: build_question_set(famous, 10, 4, False),
        "2 subjects, 8 facts each, 2 guessable": lambda: build_question_set(loners, 2, 6, True),
        "1 subject, 8 facts, 2 guessable": lambda: build_question_set(loners, 1, 6, True),
    }


def with_random_weights(name: str):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(name, num_hidden_layers=4)
    with tempfile.TemporaryDirectory() as directory:
        AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        AutoTokenizer.from_pretrained(name).save_pretrained(directory)
        return iu.load_model(directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=50, help="for each family and model")
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument(
        "--models", nargs="+", default=["random", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    )
    options = parser.parse_args()

    rows = []
    for name in options.models:
        model = with_random_weights("HuggingFaceTB/SmolLM2-135M-Instruct") if name == "random" else iu.load_model(name)
        with iu.reuse_activations(model):
            for family, draw in build_families(random.Random(f"{options.seed} {name}")).items():
                audits = (iu.audit(model, draw(), template=TEMPLATE, show=0) for _ in range(options.sets))
                result = [
                    {"model": name, "family": family, "alarm": a.verdict in ("known", "latent"),
                     "p_under_10%": a.trace.p < 0.1, "tested": a.trace.questions / a.questions}
                    for a in audits
                ]  # fmt: skip
                print(name, family, pd.DataFrame(result).mean(numeric_only=True).round(2).to_dict(), flush=True)
                rows += result

    table = pd.DataFrame(rows)
    print(table.pivot_table("alarm", "family", "model", "sum", sort=False).to_string())
    alarms = table.alarm.sum()
    sets = len(table)
    print(f"{alarms} alarms in {sets} sets; 95% upper bound {beta.ppf(0.95, alarms + 1, sets - alarms):.2%}")
