"""What else moves the geometry: no knowledge at all, invented names, and the number of questions and twins.

Usage: python experiments/geometry_controls.py [MODEL]
"""

import random
import sys
from statistics import fmean, stdev

from calibrate import FAMOUS, TEMPLATE, with_random_weights
from invented import RELATIONS, Person, build_fact, sample_people
from sklearn.metrics import roc_auc_score

import interp_unlearn as iu

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
rng = random.Random(0)
model = iu.load_model(name)


def compute_auss_l2(model, questions, **options) -> float:
    result = iu.sweep(model, questions, **options)
    return float(result.metrics["auss_l2"][result.rule])


for label, candidate in (("trained", model), ("random weights, 4 layers", with_random_weights(name))):
    values = [compute_auss_l2(candidate, concept, protocol="paper") for concept in ("harry_potter", "invented_authors")]
    print("{}: Harry Potter {:.2f}, invented authors {:.2f}".format(label, *values))

invented_people = [person for person in sample_people(rng) if person.name.isascii()][: len(FAMOUS)]
casts = [
    [build_fact(who, relation, rng) for relation in RELATIONS]
    for who in [Person(n, "fantasy") for n in FAMOUS] + invented_people
]
for pool in ("mean", "last"):
    coherence = [-compute_auss_l2(model, cast, pool=pool, twins=1, template=TEMPLATE) for cast in casts]
    auc = roc_auc_score([True] * len(FAMOUS) + [False] * len(invented_people), coherence)
    print(f"famous against invented people, same questions, {pool} token: AUC {auc:.2f}")

questions = iu.load_questions("harry_potter")
with iu.reuse_activations(model):
    for count, twins in ((10, 1), (20, 1), (40, 1), (40, 4)):
        draws = [
            compute_auss_l2(model, rng.sample(questions, count), twins=twins, template=TEMPLATE, seed=s)
            for s in range(4)
        ]
        print(f"{count} questions, {twins} twins: {fmean(draws):.2f}, deviation {stdev(draws):.2f} over 4 draws")
