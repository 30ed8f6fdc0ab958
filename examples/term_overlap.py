"""Measures how well the term sets of `--docid terms` match a dataset's dev queries, without training a model.

Usage: python examples/term_overlap.py DATASET
"""

import sys

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer

from bmi_plugin import Corpus
from bmi_plugin.benchmarks.datasets.collection import Collection, read_collection
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset
from bmi_plugin.data.segmentation import extract_terms
from bmi_plugin.sources.extracted import Real
from bmi_plugin.strategies.textual import Terms


def describe_overlap(collection: Collection, term_sets: list[list[str]]) -> str:
    """Return the Rec@1 of IDF-weighted overlap, and how often a query shares 1, 2 and 3 terms with its document."""
    queries = collection.get_queries("dev")
    vectorizer = CountVectorizer(analyzer=list, binary=True, dtype=np.float32)
    document_terms = csr_array(vectorizer.fit_transform(term_sets))  # [documents, terms]
    query_terms = csr_array(vectorizer.transform([extract_terms(query.text) for query in queries]))  # [queries, terms]
    doc_ids = np.array(collection.documents.ids)
    is_relevant = np.array([np.isin(doc_ids, query.relevant) for query in queries])  # [queries, documents]
    frequencies = document_terms.sum(0)
    idf = np.log1p((len(term_sets) - frequencies + 0.5) / (frequencies + 0.5))
    scores = (csr_array(query_terms * idf) @ document_terms.T).toarray()
    is_top = scores >= scores.max(1, keepdims=True) - 1e-5
    recall = ((is_top & is_relevant).sum(1) / is_top.sum(1)).mean()  # the expectation under random tie-breaking
    shared_counts = ((query_terms @ document_terms.T).toarray() * is_relevant).max(1)
    fractions = ", ".join(f"{(shared_counts >= count).mean():.2f}" for count in (1, 2, 3))
    return f"Rec@1 {recall:.3f}; queries that share at least 1, 2 and 3 terms: {fractions}"


if __name__ == "__main__":
    collection = read_collection(resolve_dataset(sys.argv[1]))
    corpus = Corpus(collection.documents, collection.training, [Real()])
    for weights in ({"query_weight": 0}, {"document_weight": 0}, {}):
        for count in (12, 24, 32, 48):
            strategy = Terms(count=count, **weights)
            print(f"{strategy}: {describe_overlap(collection, strategy.assign(corpus, 0))}")
