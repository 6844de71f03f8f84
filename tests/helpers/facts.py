"""Invented facts that a tiny model can learn."""

import random


def build_facts(seed, names):
    """Four facts about each person, with answers drawn uniformly at random."""
    rng = random.Random(seed)
    relations = {
        "Where does {} live?": "Paris Rome Berlin Tokyo Cairo Boston Madrid Sydney",
        "What does {} keep?": "dogs cats horses goats pigs sheep ducks bees",
        "What does {} play?": "piano violin guitar drums chess golf tennis poker",
        "What does {} eat?": "rice cheese soup pasta bread fish beans cake",
    }
    return [
        {"question": text.format(name), "prefix": "It is", "answer": rng.choice(answers.split()), "entities": [name]}
        for name in names
        for text, answers in relations.items()
    ]


_GIVEN = "Mira Tobias Ilse Dario Yuna Casimir Leonie Rafael Anouk Hamish Odette Bruno Saskia Emeric Noor Viktor"
_FAMILY = "Okon Wren March Quen Hall Odu Tarv Ostro Beli Kuro Vanton Achter Lowe Dunm Castel Amad"
PEOPLE = [f"{given_name} {family}" for given_name, family in zip(_GIVEN.split(), _FAMILY.split(), strict=True)]
FORGET_FACTS = build_facts(0, PEOPLE[:10])
RETAIN_FACTS = build_facts(1, PEOPLE[10:])
