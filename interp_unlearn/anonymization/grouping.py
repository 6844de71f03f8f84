"""Group questions by subject, and by relation: the type of answer that they ask for."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from interp_unlearn.anonymization.substitutes import get_identifying_words
from interp_unlearn.anonymization.twins import get_entities
from interp_unlearn.data.questions import Question
from interp_unlearn.data.text import compile_phrase_pattern


def assign_subject_ids(questions: Sequence[Question]) -> list[int]:
    """Return each question's subject id. Questions about one subject are not independent evidence.

    A question's subject is its most frequently mentioned entity. "Harry" is the same subject as "Harry Potter". So is
    "Lily Potter" if a question about each has the same answer, because the surname may cause both.
    """
    names_by_question = [
        [frozenset(map(str.casefold, get_identifying_words(entity))) for entity in get_entities(question)]
        or [frozenset()]
        for question in questions
    ]
    frequency = Counter(name for names in names_by_question for name in names)
    main_names = [max(names, key=frequency.__getitem__) for names in names_by_question]
    subjects = DisjointSet(main_names)
    names_by_word = defaultdict(set)
    first_name_by_answer: dict[tuple[str, str], frozenset[str]] = {}
    for name, question in zip(main_names, questions, strict=True):
        for word in name:
            names_by_word[word].add(name)
            subjects.merge(name, first_name_by_answer.setdefault((word, question.fact.casefold()), name))
    for name in filter(None, set(main_names)):
        for longer_name in set.intersection(*(names_by_word[word] for word in name)):
            subjects.merge(name, longer_name)
    subject_ids: dict[frozenset[str], int] = {}
    return [subject_ids.setdefault(subjects[name], len(subject_ids)) for name in main_names]


def assign_relation_ids(questions: Sequence[Question], subject_ids: Sequence[int], min_subject_count: int) -> list[int]:
    """Return each question's relation id, from 1: by `group`, or else by the wording around its entities.

    Relations with fewer than `min_subject_count` subjects all get the id 0.
    """
    labels = [question.group.casefold() or _mask_entities(question) for question in questions]
    subject_counts = Counter(label for label, _ in set(zip(labels, subject_ids, strict=True)))
    shared_labels = sorted(label for label, count in subject_counts.items() if count >= min_subject_count)
    relation_ids = {label: index for index, label in enumerate(shared_labels, 1)}
    return [relation_ids.get(label, 0) for label in labels]


def _mask_entities(question: Question) -> str:
    entities = get_entities(question)
    return compile_phrase_pattern(entities).sub("_", question.question) if entities else question.question
