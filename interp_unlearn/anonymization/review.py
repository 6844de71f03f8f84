"""`anonymize`: the questions with every inferred field, to review and pass back."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from interp_unlearn.anonymization.dataset import DatasetConfig, build_audit_dataset
from interp_unlearn.anonymization.entities import EntityTagger
from interp_unlearn.anonymization.preprocessing import preprocess_questions
from interp_unlearn.anonymization.proposals import propose_replacements
from interp_unlearn.anonymization.replacements import load_replacement_table, write_twins
from interp_unlearn.anonymization.tagger import DEFAULT_NER, tag_entities
from interp_unlearn.data.questions import REPEAT_REASON, Question, QuestionSet, SkippedQuestion, mark_repeats
from interp_unlearn.data.sources import Questions
from interp_unlearn.errors import InputError
from interp_unlearn.files import format_csv, write_file
from interp_unlearn.models.checkpoints import Checkpoint, open_checkpoint
from interp_unlearn.models.loading import create_formatter, load_model
from interp_unlearn.models.protocol import Model

_DEFAULT_TWIN_COUNT = 8


@dataclass(frozen=True)
class AnonymizationResult:
    """Every valid question, usable or not. Pass it wherever questions are accepted.

    Attributes:
        questions: The questions with their inferred fields.
        examples: One twin of each usable question.
        skipped: The rows and questions that an audit would leave out.
        unproposed: The terms that get substitute names because too few proposals were acceptable.
    """

    questions: list[Question] = field(repr=False)
    examples: dict[Question, str] = field(repr=False)
    skipped: list[SkippedQuestion]
    unproposed: list[str]

    def __iter__(self) -> Iterator[Question]:
        return iter(self.questions)

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each question. Loading ignores its `example_twin` and `not_used`."""
        reasons = {entry.question: entry.reason for entry in self.skipped if entry.reason != REPEAT_REASON}
        records = []
        for question, is_repeat in zip(self.questions, mark_repeats(self.questions), strict=True):
            record = question.model_dump(mode="json", exclude_defaults=True)
            if is_repeat:
                record["not_used"] = REPEAT_REASON
            elif question in self.examples:
                record["example_twin"] = self.examples[question]
            else:
                record["not_used"] = reasons[question.question]
            records.append(record)
        return records

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the questions for review.

        Args:
            path: A .csv, .json or .jsonl file.
            overwrite: Whether to replace an existing file.
        """
        path = Path(path).expanduser()
        check_suffix(path)
        if path.suffix.lower() == ".csv":
            # the byte-order mark tells Excel that it is UTF-8
            text = "\ufeff" + format_csv(pd.DataFrame(self.records()).map(_format_cell))
        elif path.suffix.lower() == ".jsonl":
            text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in self.records())
        else:
            text = json.dumps(self.records(), ensure_ascii=False, indent=2) + "\n"
        write_file(path, text.encode(), overwrite)


def anonymize(
    model: Model | str | Path | Checkpoint,
    questions: Questions,
    *,
    replacements: str | Path | Mapping | None = None,
    variants: int | None = None,
    proposer: Model | str | Path | None = None,
    ner: str | EntityTagger | None = None,
    template: str | None = None,
    seed: int = 0,
) -> AnonymizationResult:
    """Infer each question's entities, prefix and keywords.

    With `variants`, `replacements` or `proposer`, the twins are written out too, and later runs use them as given.

    Args:
        model: A model or its name. Only its tokenizer is used.
        questions: Anything that `load_questions` accepts.
        replacements: A JSON file or a mapping from terms to their replacements.
        variants: The number of twins to write out; 8 if `replacements` or `proposer` is given.
        proposer: A chat model, or its name, that proposes replacements for entities that are not people.
        ner: A token-classification model's name, or a function from texts to their entity spans.
        template: The prompt template. The default is the checkpoint's.
        seed: Random seed.

    Returns:
        The questions, which can be saved or passed to any analysis.
    """
    table = {} if replacements is None else load_replacement_table(replacements, seed)
    formatter = create_formatter(open_checkpoint(model) if isinstance(model, str | Path) else model, template)
    prepared = preprocess_questions(questions, ner)
    proposed_terms = []
    if proposer is not None:
        proposed_terms = [term for term in _list_non_person_terms(prepared, ner) if term not in table]
        proposer_model = load_model(proposer) if isinstance(proposer, str | Path) else proposer
        table = propose_replacements(proposer_model, prepared, proposed_terms, seed) | table
    if table or variants is not None:
        paired = write_twins(
            prepared, table, _DEFAULT_TWIN_COUNT if variants is None else variants, formatter.count_tokens, seed
        )
        prepared = QuestionSet(paired, prepared.skipped, has_entities=True)
    dataset = build_audit_dataset(prepared, formatter, DatasetConfig(twin_count=1, seed=seed), allow_empty=True)
    examples = {item.question: item.variants[1].question for item in dataset.items}
    unproposed = [term for term in proposed_terms if term not in table]
    return AnonymizationResult(questions=prepared, examples=examples, skipped=dataset.skipped, unproposed=unproposed)


def check_suffix(path: Path) -> None:
    """Raise `InputError` unless `AnonymizationResult.save` can write this format."""
    if path.suffix.lower() not in (".csv", ".json", ".jsonl"):
        raise InputError(f"Name a file that ends in .csv, .json or .jsonl, not {path}.")


def _list_non_person_terms(questions: list[Question], ner: str | EntityTagger | None) -> list[str]:
    """The name pools already suit people."""
    terms = list(
        dict.fromkeys(term for question in questions if not question.anon_questions for term in question.entities)
    )
    tagged = ner(terms) if callable(ner) else tag_entities(terms, ner or DEFAULT_NER)
    return [term for term, spans in zip(terms, tagged, strict=True) if not any(span.is_person for span in spans)]


def _format_cell(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    is_plain = not any("|" in entry or entry.startswith("[") for entry in value)
    return "|".join(value) if is_plain else json.dumps(value, ensure_ascii=False)
