"""Named-entity recognition, with any token-classification model."""

from collections import defaultdict
from typing import Any

import regex
from transformers import pipeline

from interp_unlearn.anonymization.entities import EntitySpan
from interp_unlearn.models.checkpoints import resolve_commit, translate_load_errors
from interp_unlearn.models.matmul import optimize_matmul
from interp_unlearn.progress import show_progress

DEFAULT_NER = "dslim/bert-base-NER"
_BATCH_SIZE = 32
# by tagger and text, so that a second call need not load the model
_SPAN_CACHE: dict[str, dict[str, list[EntitySpan]]] = defaultdict(dict)


def tag_entities(texts: list[str], name: str = DEFAULT_NER) -> list[list[EntitySpan]]:
    """Find the named entities of each text with the token-classification model `name`."""
    cached_spans = _SPAN_CACHE[name]
    # The default model reads English. In other scripts it would mark arbitrary characters.
    untagged = [
        text for text in texts if text not in cached_spans and (name != DEFAULT_NER or regex.search("[a-z]{2}", text))
    ]
    if untagged:
        untagged.sort(key=len)
        with translate_load_errors(name):
            commit = resolve_commit(name, None)
            tagger: Any = pipeline(
                "token-classification", name, revision=commit, aggregation_strategy="simple", stride=32, device="cpu"
            )
        with show_progress("Finding names", len(untagged)) as advance, optimize_matmul(next(tagger.model.parameters())):
            for start in range(0, len(untagged), _BATCH_SIZE):
                batch = untagged[start : start + _BATCH_SIZE]
                for text, spans in zip(batch, tagger(batch, batch_size=_BATCH_SIZE), strict=True):
                    cached_spans[text] = [
                        EntitySpan(span["start"], span["end"], span["entity_group"].upper()[:3] == "PER")
                        for span in spans
                    ]
                advance(len(batch))
    return [cached_spans.get(text, []) for text in texts]
