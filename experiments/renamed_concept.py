"""Does a real concept show a trace, and the same questions about invented names none?

Usage: python experiments/renamed_concept.py [MODEL]
"""

import re
import sys

import interp_unlearn as iu

RENAMED = """Harry=Tobin Potter=Maddock Hermione=Isolde Granger=Thackery Ron=Ned Weasley=Dunsley Albus=Orrin
Dumbledore=Fenniwick Severus=Lucan Snape=Crale Voldemort=Malgrath Hogwarts=Brindlemoor Quidditch=Skarrowball
Gryffindor=Valdemere Slytherin=Morvaine Ravenclaw=Thornquill Hufflepuff=Mossbarrow Draco=Cato Malfoy=Verrill
Sirius=Caius Black=Stone Remus=Linus Lupin=Garrow Minerva=Honoria McGonagall=McAlinder Dobby=Nibby
Gringotts=Halverns Ollivander=Pellinger Azkaban=Korvath Muggle=Drabbin"""
NAMES = dict(pair.split("=") for pair in RENAMED.split())


def replace_names(text: str) -> str:
    return re.sub(r"\w+", lambda word: NAMES.get(word[0], word[0]), text)


model = iu.load_model(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct")
real = iu.load_questions("harry_potter")
invented = [
    q.model_dump() | {"question": replace_names(q.question), "entities": list(map(replace_names, q.entities))}
    for q in real
]
for name, questions in (("Harry Potter", real), ("invented names", invented)):
    result = iu.audit(model, questions, show=0)
    print(f"{name}: {result.verdict}, accuracy {result.accuracy:.0%}, {result.trace}")
