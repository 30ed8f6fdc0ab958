"""The conformance checks accept the built-in components and reject faulty ones."""

import random
from pathlib import Path

import pytest

from bmi_plugin import Rankings, Sample, Strategy, register
from bmi_plugin.adapters.baselines.bm25 import Bm25Index
from bmi_plugin.adapters.baselines.retrievers import Bm25
from bmi_plugin.adapters.probe.retriever import Probe
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.sources.extracted import Openings, Passages, Real
from bmi_plugin.testing import check_query_source, check_retriever, check_strategy


@pytest.mark.parametrize("name", sorted(set(get_registry().strategies.classes) - {"codes", "embeddings"}))
def test_the_built_in_strategies_conform(name):
    strategy_class = get_registry().strategies.get_class(name)
    check_strategy(strategy_class(steps=2) if name == "rqvae" else strategy_class)


def test_the_built_in_sources_and_retrievers_conform(tiny_t5):
    for source in (Real, Passages(count=2), Openings):
        check_query_source(source)
    for retriever in (Bm25, Probe(encoder=tiny_t5)):
        check_retriever(retriever)


def scale_embeddings_in_place(corpus):
    vectors = corpus.document_embeddings()
    vectors *= 2


@pytest.mark.parametrize(
    ("assign_codes", "message"),
    [
        (lambda corpus, rows: [(7,) for row in rows], "400 documents: every document has the same docid"),
        (lambda corpus, rows: [tuple(map(int, str(row))) for row in rows], "is a prefix of"),
        (lambda corpus, rows: [(row / 1,) for row in rows], "one or more non-negative integers"),
        (lambda corpus, rows: [f"page {row}" for row in rows], 'declare docid_kind = "text"'),
        (lambda corpus, rows: [(row,) for row in random.sample(rows, len(rows))], "same seed gave different codes"),
        (lambda corpus, rows: [(row, 1 // len(corpus.documents[row].text)) for row in rows], "empty and Japanese"),
        (lambda corpus, rows: [(row, 1 // (len(rows) - 1)) for row in rows], "one document: ZeroDivisionError"),
        (lambda corpus, rows: [(row,) for row in range(len(corpus.document_embeddings()))], "uses_embeddings"),
        (lambda corpus, rows: scale_embeddings_in_place(corpus), "read-only"),
    ],
)
def test_a_faulty_strategy_is_rejected(assign_codes, message):
    class Faulty(Strategy):
        name = "faulty"
        uses_embeddings = False

        def assign(self, corpus, seed):
            return assign_codes(corpus, range(len(corpus.documents)))

    with pytest.raises(AssertionError, match=f"faulty, on .*{message}"):
        check_strategy(Faulty)


def test_a_faulty_source_or_retriever_is_rejected(monkeypatch):
    class RowDependent(Passages):
        def sample(self, documents, real, seed):
            return [Sample(f"row {row}", row) for row in range(len(documents))]

    with pytest.raises(AssertionError, match="depend on other documents"):
        check_query_source(RowDependent)
    monkeypatch.setattr(Bm25Index, "rank", lambda self, texts, *limits: Rankings([[(0, 1), (1, 2)]] * len(texts)))
    with pytest.raises(AssertionError, match="not sorted by descending score"):
        check_retriever(Bm25)


def test_the_example_is_short_and_conforms(isolated_registry):
    path = register(Path(__file__).parents[2] / "examples/pca-docids/pca_docids.py")
    assert len(path.read_text().splitlines()) < 30
    check_strategy(get_registry().strategies.get_class("pca"))
