"""Build twins, the same question about other entities, and select the questions that have usable ones."""

import random
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import chain, pairwise, product, repeat

import regex
from scipy.cluster.hierarchy import DisjointSet

from interp_unlearn.anonymization.substitutes import NameSampler, TokenCounter, get_identifying_words
from interp_unlearn.data.prompts import Tokens
from interp_unlearn.data.questions import MAX_TWINS, Question, QuestionSet, SkippedQuestion, drop_repeats, get_skipped
from interp_unlearn.data.text import (
    NAME_WORD,
    compile_phrase_pattern,
    find_capitalized_spans,
    get_word_set,
    strip_prefix,
)
from interp_unlearn.data.variants import QuestionVariant
from interp_unlearn.errors import InputError
from interp_unlearn.progress import track_progress
from interp_unlearn.settings import check_seed


def get_entities(question: Question) -> tuple[str, ...]:
    """Return the given entities, or else the phrases that the first given twin replaces."""
    if question.anon_questions and not question.entities:
        return tuple(_find_replacements(question.question, question.anon_questions[0]))
    return question.entities


class Anonymizer:
    """Builds the twins of a question set.

    Args:
        questions: The whole set, so that a word has the same substitutes throughout.
        count_tokens: Substitutes with the token count of the word that they replace come first.
        seed: Random seed.
        out_of_style: Draw substitutes from other name styles than the entity's own.
    """

    def __init__(
        self, questions: Sequence[Question], count_tokens: TokenCounter, seed: int = 0, out_of_style: bool = False
    ) -> None:
        check_seed(seed)
        self._name_sampler = NameSampler(questions, count_tokens, seed, out_of_style)
        self._seed = seed

    def build_variants(self, question: Question, twin_count: int) -> list[QuestionVariant]:
        """Return the original variant, then the question's given twins, or else `twin_count` generated ones."""
        _check_twin_count(twin_count)
        original = QuestionVariant.from_question(question)
        if question.anon_questions:
            answers = chain([question.anon_answer], repeat(""))
            convert_twin = partial(_convert_given_twin, original, question.answer != original.answer)
            given_twins = enumerate(map(convert_twin, question.anon_questions, answers, strict=False))
            return [original, *(self._build_given_twin(twin, question.entities, index) for index, twin in given_twins)]
        words = [word.casefold() for entity in question.entities for word in get_identifying_words(entity)]
        twins = (
            self._build_twin(original, question.entities, dict.fromkeys(words, index)) for index in range(twin_count)
        )
        return [original, *twins]

    def build_combinations(self, question: Question, substitute_count: int, max_count: int) -> list[QuestionVariant]:
        """Return the twins of Seyitoğlu et al.: every combination of each entity's substitutes, or `max_count` of them.

        Entities that share a word, as relatives do, change together.
        """
        _check_twin_count(max_count)
        original, *twins = self.build_variants(question, substitute_count)
        if question.anon_questions:
            return twins
        linked_words = DisjointSet(
            word.casefold() for entity in question.entities for word in get_identifying_words(entity)
        )
        for entity in question.entities:
            for word, other in pairwise(get_identifying_words(entity)):
                linked_words.merge(word.casefold(), other.casefold())
        groups = linked_words.subsets()
        rng = random.Random(f"{self._seed} {question.question}")
        total_count = substitute_count ** len(groups)
        combinations = (
            dict.fromkeys(product(range(substitute_count), repeat=len(groups))) if total_count <= max_count else {}
        )
        while len(combinations) < min(max_count, total_count):
            combinations[tuple(rng.randrange(substitute_count) for _ in groups)] = None
        assignments = (
            {word: index for group, index in zip(groups, combination, strict=True) for word in group}
            for combination in combinations
        )
        return [self._build_twin(original, question.entities, assignment) for assignment in assignments]

    def _build_given_twin(self, twin: QuestionVariant, entities: tuple[str, ...], twin_index: int) -> QuestionVariant:
        """Substitute what a given twin could not replace: the parts of a name that only the prefix contains."""
        prefix_words = get_word_set([twin.prefix]) - get_word_set([twin.question])
        remaining = tuple(
            word
            for entity in entities
            for word in get_identifying_words(entity)
            if get_word_set([word]) <= prefix_words
        )
        return self._build_twin(twin, remaining, dict.fromkeys(map(str.casefold, remaining), twin_index))

    def _build_twin(
        self, original: QuestionVariant, entities: tuple[str, ...], assignment: dict[str, int]
    ) -> QuestionVariant:
        """`assignment` maps each case-folded word to the index of its substitute."""
        words = [word for entity in entities for word in get_identifying_words(entity)]
        if not words:
            return original
        # On its own, a word must match in letter case: "Potter" is the name, and "potter" a trade.
        pattern = compile_phrase_pattern(
            entities, tuple(word for word in words if not word.islower() and len(word) > 1)
        )

        def substitute_word(match: regex.Match) -> str:
            index = assignment.get(match[0].casefold())
            return match[0] if index is None else self._name_sampler.get_substitute(match[0], index)

        def substitute_entity(match: regex.Match) -> str:
            return (
                substitute_word(match)
                if match[0].casefold() in assignment
                else NAME_WORD.sub(substitute_word, match[0])
            )

        return _rewrite_variant(original, partial(pattern.sub, substitute_entity))


def build_usable_twins[Entry](
    questions: Sequence[Question],
    build_entry: Callable[[Question], Entry],
    get_prompts: Callable[[Entry], Sequence[Tokens]],
    *,
    find_skip_reason: Callable[[Entry], str | None] = lambda entry: None,
    keep_given_pairs: bool = False,
) -> tuple[list[Entry], list[SkippedQuestion]]:
    """Build an analysis's entry for each question, without repeats and questions whose twins all equal them.

    Args:
        questions: The preprocessed questions.
        build_entry: Builds and tokenizes one question's twins.
        get_prompts: Returns an entry's prompts: the original's and the twins'.
        find_skip_reason: Returns why else the analysis cannot use an entry, or None.
        keep_given_pairs: Keep every question with given twins, as the code of Peleg et al. does.

    Returns:
        The usable entries, and everything that was left out of the questions' source.
    """
    keeps_repeats = keep_given_pairs and all(question.anon_questions for question in questions)
    selected = QuestionSet(questions, get_skipped(questions)) if keeps_repeats else drop_repeats(questions)
    entries = []
    for question in track_progress(selected, "Building twins"):
        entry = build_entry(question)
        if len(set(get_prompts(entry))) == 1 and not (keep_given_pairs and question.anon_questions):
            selected.skipped.append(SkippedQuestion.from_identical_twins(question))
        elif reason := find_skip_reason(entry):
            selected.skipped.append(SkippedQuestion(question.question, reason))
        else:
            entries.append(entry)
    return entries, selected.skipped


def _check_twin_count(count: int) -> None:
    if not 1 <= count <= MAX_TWINS:
        raise InputError(f"The number of twins must be from 1 to {MAX_TWINS}, not {count}.")


def _rewrite_variant(variant: QuestionVariant, rewrite: Callable[[str], str]) -> QuestionVariant:
    return QuestionVariant(
        question=rewrite(variant.question),
        prefix=rewrite(variant.prefix),
        answer=rewrite(variant.answer),
        accepted=tuple(map(rewrite, variant.accepted)),
    )


def _convert_given_twin(original: QuestionVariant, repeats_prefix: bool, question: str, answer: str) -> QuestionVariant:
    """Return the given twin as a variant, with its replacements applied to the prefix too."""
    table = _find_replacements(original.question, question)
    for old, new in list(table.items()):
        if old.istitle() and len(new.split()) > len(old.split()) and len(runs := find_capitalized_spans(new)) == 1:
            table[old] = new = new[slice(*runs[0])]  # the twin was reworded around the name
        # "Harry" follows "Harry Potter" to the first word of its replacement, and "Potter" to the last.
        parts = old.split()
        replacements = new.split() or [""]
        if len(parts) != len(replacements):
            replacements = replacements[:1] + replacements[-1:] * (len(parts) - 1)
        table = {a: b for a, b in zip(parts, replacements, strict=True) if a in get_identifying_words(old)} | table
    twin = original
    if table:
        pattern = compile_phrase_pattern((), tuple(table))
        twin = _rewrite_variant(original, lambda text: pattern.sub(lambda match: table.get(match[0], match[0]), text))
    fact = strip_prefix(twin.prefix, answer)
    is_fact = fact != answer or not repeats_prefix
    prefix = question if original.prefix == original.question else twin.prefix
    return QuestionVariant(
        question=question, prefix=prefix, answer=fact if fact and is_fact else twin.answer, accepted=twin.accepted
    )


def _find_replacements(text: str, twin: str) -> dict[str, str]:
    """Map each phrase of `text` that `twin` replaces or deletes to its replacement."""
    old = list(NAME_WORD.finditer(text))
    new = list(NAME_WORD.finditer(twin))
    matcher = SequenceMatcher(None, [word[0] for word in old], [word[0] for word in new], autojunk=False)
    return {
        text[old[old_start].start() : old[old_stop - 1].end()]: twin[new[new_start].start() : new[new_stop - 1].end()]
        if new_stop > new_start
        else ""
        for operation, old_start, old_stop, new_start, new_stop in matcher.get_opcodes()
        if operation in ("replace", "delete")
    }
