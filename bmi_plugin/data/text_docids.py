"""Splits text docids and term sets into words, numbers their collisions, and derives their integer codes."""

import logging
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from functools import cache
from itertools import chain, count
from typing import Any, NamedTuple

from bmi_plugin.data.segmentation import normalize_text
from bmi_plugin.limits import MAX_DOCID_CHARACTERS, MAX_DOCID_WORDS

logger = logging.getLogger(__name__)

Words = tuple[str, ...]
_TERMINATOR = 0  # the last digit of every code, so that a text may be a prefix of another
_WORD = re.compile(r"[^\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")  # a control character separates words, as a space does


class EncodedDocids(NamedTuple):
    texts: tuple[tuple[Words, ...], ...]
    codes: tuple[tuple[tuple[int, ...], ...], ...]
    collision_count: int


def parse_text_docids(entry: Any, is_term_set: bool) -> list[str] | None:
    """Return the docids in a strategy's `entry` for one document, each as a string. None means another type."""
    if _is_docid(entry, is_term_set):
        docids = [entry]
    elif isinstance(entry, Sequence) and not isinstance(entry, str) and all(_is_docid(d, is_term_set) for d in entry):
        docids = list(entry)
    else:
        return None
    # The iteration order of a set depends on PYTHONHASHSEED.
    return [" ".join(sorted(docid) if isinstance(docid, Set) else docid) for docid in docids] if is_term_set else docids


def _is_docid(value: Any, is_term_set: bool) -> bool:
    if isinstance(value, str):
        return not is_term_set
    is_collection = isinstance(value, Collection) and not isinstance(value, Mapping)
    return is_term_set and is_collection and all(isinstance(term, str) for term in value)


def encode_text_docids(
    docids: Sequence[Sequence[str]],
    is_term_set: bool,
    previous_texts: Sequence[Sequence[Words]] = (),
    previous_codes: Sequence[Sequence[Sequence[int]]] = (),
    previous_rows: Sequence[int | None] | None = None,
) -> EncodedDocids:
    """Return the unique words and codes of each document's `docids`.

    A document with an entry in `previous_rows` keeps that row of `previous_texts` and `previous_codes` instead.
    """
    normalize_word = cache(normalize_text)

    def get_key(words: Words) -> Hashable:
        return (frozenset if is_term_set else tuple)(map(normalize_word, words))

    def split_docid(text: str) -> Words:
        words = _WORD.findall(text[:MAX_DOCID_CHARACTERS])
        if is_term_set:
            words = _drop_duplicates(words, map(normalize_word, words))
        if len(text) > MAX_DOCID_CHARACTERS or len(words) > MAX_DOCID_WORDS:
            truncated_texts.append(text)
        return tuple(words[:MAX_DOCID_WORDS])

    truncated_texts: list[str] = []
    rows = previous_rows or [None] * len(docids)
    new_texts = {row: list(map(split_docid, docids[row])) for row, previous in enumerate(rows) if previous is None}
    if truncated_texts:
        logger.info(
            f"Docids truncated to {MAX_DOCID_WORDS} words or {MAX_DOCID_CHARACTERS:,} characters: "
            f"{len(truncated_texts):,}, such as {truncated_texts[0]!r:.60}."
        )

    used_keys = {get_key(words) for row in rows if row is not None for words in previous_texts[row]}
    # A numbered docid must also differ from the docids that come later.
    reserved_keys = used_keys | set(map(get_key, chain.from_iterable(new_texts.values())))
    counters: dict[Hashable, Iterable[int]] = {}
    collision_count = 0
    for row, texts in new_texts.items():
        texts = new_texts[row] = _drop_duplicates(texts, map(get_key, texts))
        for index, words in enumerate(texts):
            key = get_key(words)
            if key in used_keys or not words:
                numbers = counters.setdefault(key, count(2 if words else 1))
                candidates = ((*words, f"#{number}") for number in numbers)
                texts[index] = next(text for text in candidates if get_key(text) not in reserved_keys)
                reserved_keys.add(get_key(texts[index]))
                collision_count += key in used_keys
            used_keys.add(key)

    digit_by_word = {
        normalize_word(word): digit
        for words, code in zip(chain.from_iterable(previous_texts), chain.from_iterable(previous_codes), strict=True)
        for word, digit in zip(words, code, strict=False)
    }
    new_words = {normalize_word(word) for texts in new_texts.values() for words in texts for word in words}
    first_digit = max(digit_by_word.values(), default=_TERMINATOR) + 1
    digit_by_word |= zip(sorted(new_words - digit_by_word.keys()), count(first_digit), strict=False)

    def encode_words(words: Words) -> tuple[int, ...]:
        return (*(digit_by_word[normalize_word(word)] for word in words), _TERMINATOR)

    all_texts = [new_texts[row] if previous is None else previous_texts[previous] for row, previous in enumerate(rows)]
    codes = tuple(tuple(map(encode_words, texts)) for texts in all_texts)
    return EncodedDocids(tuple(map(tuple, all_texts)), codes, collision_count)


def _drop_duplicates[T](items: Iterable[T], keys: Iterable[Hashable]) -> list[T]:
    """Return the first of `items` for each of `keys`."""
    item_by_key: dict[Hashable, T] = {}
    for key, item in zip(keys, items, strict=True):
        item_by_key.setdefault(key, item)
    return list(item_by_key.values())
