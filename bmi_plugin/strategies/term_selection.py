"""Selects the words with the highest TF-IDF weights in each document and in its queries."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
from bm25s.stopwords import STOPWORDS_EN_PLUS
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer

from bmi_plugin.data.records import Document
from bmi_plugin.data.segmentation import extract_terms
from bmi_plugin.data.sequences import Samples

_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)
_MAX_TERM_CHARACTERS = 32
# On dev queries, a frequent word is worth more than BM25's k1 = 1.2 and IDF exponent of 1 imply.
_K1, _IDF_EXPONENT = 5.0, 0.5
_PLACEHOLDER_TEXT = "x"  # CountVectorizer rejects texts without any term


def select_terms(
    documents: Sequence[Document], queries: Sequence[Samples], count: int, document_weight: float, query_weight: float
) -> list[list[str]]:
    """Return at most `count` terms for each document, by descending weight and then in alphabetical order.

    A term's frequency is the weighted sum of its counts in the document and in the document's `queries`. If
    `document_weight` is 0, a document whose queries have no term is represented by its text.
    """
    texts = chain(
        (document.full_text for document in documents), *(samples.texts for samples in queries), [_PLACEHOLDER_TEXT]
    )
    vectorizer = CountVectorizer(analyzer=_extract_candidates, dtype=np.float32)
    counts = csr_array(vectorizer.fit_transform(texts))[:-1]  # [documents + queries, terms]
    rows = np.concatenate([np.zeros(0, np.int64), *(samples.rows for samples in queries)])
    relevance = csr_array((np.ones(len(rows), np.float32), (rows, np.arange(len(rows)))), (len(documents), len(rows)))
    document_counts, query_counts = counts[: len(documents)], relevance @ counts[len(documents) :]
    document_weights = np.where(query_counts.sum(1) > 0, document_weight, document_weight or 1)
    weights = csr_array(document_counts * document_weights[:, None] + query_counts * query_weight)
    weights.eliminate_zeros()
    frequencies = np.bincount(weights.indices, minlength=weights.shape[1])
    idf = np.log1p((len(documents) - frequencies + 0.5) / (frequencies + 0.5))
    scores = idf[weights.indices] ** _IDF_EXPONENT * weights.data / (weights.data + _K1)
    entry_rows = np.repeat(np.arange(len(documents)), np.diff(weights.indptr))
    terms = vectorizer.get_feature_names_out()[weights.indices[np.lexsort((weights.indices, -scores, entry_rows))]]
    return [terms[start:stop][:count].tolist() for start, stop in pairwise(weights.indptr)]


def _extract_candidates(text: str) -> list[str]:
    return [term for term in extract_terms(text) if term not in _STOP_WORDS and len(term) <= _MAX_TERM_CHARACTERS]
