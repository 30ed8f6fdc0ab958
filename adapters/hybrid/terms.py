"""Converts texts to hashed terms, so that the hybrid retriever stores no vocabulary."""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import chain, pairwise
from typing import NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from bmi_plugin import Document, Sample
from bmi_plugin.adapters.baselines.bm25 import tokenize_words
from bmi_plugin.adapters.serialization.normalization import DEFAULT_NORMALIZER, Normalizer
from bmi_plugin.runtime.truncation import Truncation

TERM_BITS, SENTENCE_BITS = 32, 31
PADDING_TERM = 0
_PREFIX_LENGTH, _MAX_QUERY_WORDS = 4, 64
_MAX_QUERY_CHARACTERS = 32 * _MAX_QUERY_WORDS


class TermType(IntEnum):
    """The two lowest bits of a term."""

    WORD = 0
    BIGRAM = 1
    PREFIX = 2  # the first characters of a word
    EXPANSION = 3  # a word of a training query for the document


class Occurrences(NamedTuple):
    """Parallel arrays with one entry for each occurrence of a term in a document."""

    rows: np.ndarray
    terms: np.ndarray
    sentence_masks: np.ndarray  # the bit of the sentence, or all bits for the title

    def select_words(self) -> "Occurrences":
        """Return the occurrences of words and expansion terms only."""
        mask = np.isin(self.terms % 4, [TermType.WORD, TermType.EXPANSION])
        return Occurrences(self.rows[mask], self.terms[mask], self.sentence_masks[mask])


class _Segment(NamedTuple):
    text: str
    row: int
    sentence_mask: int


def hash_query_terms(texts: Sequence[str], english: bool, normalizer: Normalizer = DEFAULT_NORMALIZER) -> Tensor:
    """Return each query's distinct terms, [queries, terms], with the words first and `PADDING_TERM` last."""
    term_lists = []
    for words in _tokenize_queries(texts, english, normalizer):
        terms = chain(_hash_text_terms(words), (_hash_term(word, TermType.EXPANSION) for word in words))
        term_lists.append(torch.tensor(list(dict.fromkeys(terms)) or [PADDING_TERM]))
    return torch.nn.utils.rnn.pad_sequence(term_lists, batch_first=True, padding_value=PADDING_TERM)


def select_words(terms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the leading columns of `terms` [queries, terms] that contain all words, and the mask of the words."""
    is_word = (terms % 4 == TermType.WORD) & (terms != PADDING_TERM)
    word_count = int(is_word.sum(1).max())
    return terms[:, :word_count], is_word[:, :word_count]


def find_occurrences(documents: Sequence[Document], queries: Sequence[Sample], english: bool) -> Occurrences:
    """Return the terms of `documents`, and the expansion terms that the training `queries` add to them."""
    segments = []
    for row, document in enumerate(documents):
        sentences = re.split(r"(?<=[.!?])\s+|(?<=[。！？])", document.text)  # noqa: RUF001
        segments.append(_Segment(document.title, row, 2**SENTENCE_BITS - 1))
        # With more than SENTENCE_BITS sentences, adjacent sentences map to the same bit.
        divisor = max(len(sentences), SENTENCE_BITS)
        segments += [_Segment(text, row, 1 << index * SENTENCE_BITS // divisor) for index, text in enumerate(sentences)]
    word_lists = tokenize_words([segment.text for segment in segments], english)
    term_lists = [list(_hash_text_terms(words)) for words in word_lists]
    for words in _tokenize_queries([query.text for query in queries], english, DEFAULT_NORMALIZER):
        term_lists.append([_hash_term(word, TermType.EXPANSION) for word in dict.fromkeys(words)])
    locations = [(segment.row, segment.sentence_mask) for segment in segments] + [(query.row, 0) for query in queries]
    rows, sentence_masks = np.repeat(locations, [len(terms) for terms in term_lists], axis=0).T
    return Occurrences(rows, np.fromiter(chain.from_iterable(term_lists), np.int64), sentence_masks)


def count_truncations(
    texts: Sequence[str], english: bool, label: str, normalizer: Normalizer = DEFAULT_NORMALIZER
) -> Truncation:
    """Count the `texts` that exceed the query limits. `label` names them in the record."""
    # Tokenize only the texts that could exceed the limit. An ASCII word takes at least two characters with its
    # separator, and any other character yields at most a few terms.
    long_texts = [
        text for text in texts if len(text) > (2 * _MAX_QUERY_WORDS if text.isascii() else _MAX_QUERY_WORDS // 4)
    ]
    word_lists = tokenize_words([text[:_MAX_QUERY_CHARACTERS] for text in long_texts], english, normalizer)
    truncated_count = sum(
        len(text) > _MAX_QUERY_CHARACTERS or len(words) > _MAX_QUERY_WORDS
        for text, words in zip(long_texts, word_lists, strict=True)
    )
    return Truncation(label, f"{_MAX_QUERY_WORDS} words", truncated_count, len(texts))


def _tokenize_queries(texts: Sequence[str], english: bool, normalizer: Normalizer) -> list[list[str]]:
    word_lists = tokenize_words([text[:_MAX_QUERY_CHARACTERS] for text in texts], english, normalizer)
    return [words[:_MAX_QUERY_WORDS] for words in word_lists]


def _hash_text_terms(words: Sequence[str]) -> Iterator[int]:
    yield from (_hash_term(word, TermType.WORD) for word in words)
    yield from (_hash_term(f"{first} {second}", TermType.BIGRAM) for first, second in pairwise(words))
    yield from (_hash_term(word[:_PREFIX_LENGTH], TermType.PREFIX) for word in words)


def _hash_term(term: str, term_type: TermType) -> int:
    return (crc32(term.encode()) & ~3 or 4) | term_type  # never PADDING_TERM
