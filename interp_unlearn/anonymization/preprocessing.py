"""The first step of every analysis: infer the fields that the questions lack."""

from functools import partial

from interp_unlearn.anonymization.entities import EntityTagger, infer_entities
from interp_unlearn.anonymization.tagger import DEFAULT_NER, tag_entities
from interp_unlearn.data.facts import infer_answer_span
from interp_unlearn.data.loading import load_questions
from interp_unlearn.data.questions import Question, QuestionSet
from interp_unlearn.data.sources import Questions
from interp_unlearn.progress import track_progress


def preprocess_questions(
    questions: Questions, ner: str | EntityTagger | None = None, infer_facts: bool = True
) -> QuestionSet:
    """Load questions, and infer missing prefixes, keywords and entities. A given field is never changed.

    Args:
        questions: Anything that `load_questions` accepts.
        ner: A token-classification model's name, or a function from texts to their entity spans.
        infer_facts: Whether to split a sentence-long answer into a prefix and a keyword.
    """
    loaded = load_questions(questions)
    tagger = ner if callable(ner) else partial(tag_entities, name=ner or DEFAULT_NER)
    processed: list[Question] = loaded
    if infer_facts:
        processed = [infer_answer_span(question) for question in track_progress(loaded, "Finding facts")]
    if not loaded.has_entities:
        processed = infer_entities(processed, tagger)
    return QuestionSet(processed, loaded.skipped, has_entities=True)
