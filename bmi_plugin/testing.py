"""Conformance checks for a plugin's tests. They need no model, dataset or test framework.

Each check takes a class or an instance, and raises `AssertionError` with the reason if it fails.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from bmi_plugin.data.docids import DocidKind, DocidTable
from bmi_plugin.data.records import Document, Sample
from bmi_plugin.discovery.registry import Catalog
from bmi_plugin.errors import BmiError, describe_exception
from bmi_plugin.interfaces.component import Component
from bmi_plugin.interfaces.corpus import Corpus
from bmi_plugin.interfaces.query_source import QuerySource
from bmi_plugin.interfaces.retriever import Retriever, TrainingTask
from bmi_plugin.interfaces.revision import Revision
from bmi_plugin.interfaces.strategy import Strategy
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.sources.extracted import Passages, Real
from bmi_plugin.training.budget import Budget

__all__ = ["MadeUpCorpus", "check_query_source", "check_retriever", "check_strategy"]

_DIMENSION = 32
_TYPICAL_DOCUMENT_COUNT = 400
_EDGE_CASE_DOCUMENTS = [
    Document("007", ""),
    Document("7", "NA"),
    Document("an id", "東京の天気", "天気"),
    Document("null", 'a "quote",\ta tab\nand a line'),
]
_EDGE_CASE_TITLES = ["", " ", "Tide", "tide", "Tide table", "?", "<b>a</b>\t</s>\n", "a long title " * 200]


class _Dataset(NamedTuple):
    documents: list[Document]
    queries: list[Sample]


class MadeUpCorpus(Corpus):
    """A corpus with synthetic embeddings, which loads no model. A text's embedding sums pseudorandom word vectors.

    Its query sources are `real` and `passages`. `was_embedded` records whether any embedding has been requested.
    Each of `column_names` has a URL for two documents in three, and is empty for the others.
    """

    def __init__(
        self, documents: Sequence[Document], training_queries: Sequence[Sample] = (), column_names: Sequence[str] = ()
    ) -> None:
        doc_ids = [document.doc_id for document in documents] if column_names else []
        urls = {doc_id: f"https://example.org/pages/{doc_id}" for doc_id in doc_ids if crc32(doc_id.encode()) % 3}
        columns = dict.fromkeys(column_names, urls)
        super().__init__(documents, training_queries, [Real(), Passages(count=2)], columns=columns)
        self.was_embedded = False

    def _resolve_index_encoder(self) -> EncoderSpec:
        return EncoderSpec(model="synthetic")

    def _embed_texts(self, encoder: EncoderSpec, texts: Sequence[str], label: str) -> np.ndarray:
        self.was_embedded = True
        vectors = np.array([sum(map(_embed_word, ["", *text.split()])) for text in texts], dtype=np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors.flags.writeable = False  # like cached embeddings
        return vectors


def check_strategy(strategy: Strategy | type[Strategy]) -> None:
    """Check that `strategy` gives valid, reproducible docids on typical and degenerate corpora, and after an update."""
    instance = _validate_component(strategy, Strategy)  # type: ignore[type-abstract]
    create_corpus = partial(MadeUpCorpus, column_names=instance.document_columns)

    def assign_docids(corpus: Corpus, seed: int) -> DocidTable:
        return _validate_docids(corpus, instance.assign(corpus, seed), instance.docid_kind)

    for case, (documents, queries) in _create_test_cases().items():
        with _report_failure(instance, case):
            corpus = create_corpus(documents, queries)
            table = assign_docids(corpus, 1)
            _check_condition(
                instance.uses_embeddings or not corpus.was_embedded,
                "it uses embeddings despite uses_embeddings = False",
            )
            _check_condition(table.collision_count != _TYPICAL_DOCUMENT_COUNT - 1, "every document has the same docid")
            assign_docids(corpus, 2**32 - 1)
            repeated = assign_docids(create_corpus(documents, queries), 1)
            _check_condition(table == repeated, "the same seed gave different codes. Derive all randomness from `seed`")
    with _report_failure(instance, "an update that removes 5 documents and adds 40"):
        documents = _generate_dataset(100).documents
        previous, corpus = create_corpus(documents[:60]), create_corpus(documents[5:])
        previous_rows = [row if row < 60 else None for row in range(5, 100)]
        revision = Revision(previous, assign_docids(previous, 1), previous_rows, [], 0.1)
        _validate_docids(corpus, instance.update(corpus, revision, 1), instance.docid_kind, revision)


def check_query_source(source: QuerySource | type[QuerySource]) -> None:
    """Check that `source` gives reproducible samples with valid rows, and behaves as `is_by_document` declares."""
    instance = _validate_component(source, QuerySource)  # type: ignore[type-abstract]
    for case, (documents, queries) in _create_test_cases().items():
        with _report_failure(instance, case):
            samples, repeated = (Corpus(documents, queries, [instance], seed=1).samples() for _ in range(2))
            _check_condition(samples == repeated, "the same seed gave different samples")
            if instance.is_by_document:
                expected = [text for text, row in samples if row == len(documents) - 1]
                actual = [text for text, _ in Corpus(documents[-1:], (), [instance], seed=1).samples()]
                _check_condition(actual == expected, "is_by_document is True, but samples depend on other documents")


def check_retriever(retriever: Retriever | type[Retriever]) -> None:
    """Check that `retriever` ranks distinct documents by descending score, and identically after saving and loading.

    If the retriever's options name a model, that model is loaded.
    """
    instance = _validate_component(retriever, Retriever)  # type: ignore[type-abstract]
    documents, queries = _generate_dataset(40)
    corpus = Corpus(documents, queries, [Real()])
    table = _validate_docids(corpus, [divmod(row, 7) for row in range(len(documents))])
    texts = [text for text, _ in queries[:8]]
    with _report_failure(instance, "40 documents"), TemporaryDirectory() as directory:
        ranker, _ = instance.fit(TrainingTask(corpus, table, 1, Budget(steps=2)))
        rankings = ranker.rank(texts, 10, 5).hits
        _check_condition(len(rankings) == len(texts), "`rank` did not return one ranking per query")
        for hits in rankings:
            rows, scores = [row for row, _ in hits], [score for _, score in hits]
            _check_condition(len(set(rows)) == len(rows) <= 5, "a ranking repeats a document or exceeds `depth`")
            _check_condition(all(0 <= row < len(documents) for row in rows), "a ranking has a row outside the corpus")
            _check_condition(scores == sorted(scores, reverse=True), "a ranking is not sorted by descending score")
        ranker.save(Path(directory))
        reloaded_rankings = instance.load(Path(directory), table).rank(texts, 10, 5).hits
        expected = [[row for row, _ in hits] for hits in rankings]
        actual = [[row for row, _ in hits] for hits in reloaded_rankings]
        _check_condition(actual == expected, "the rankings differ after saving and loading")


def _validate_component[C: Component](component: C | type[C], base_class: type[C]) -> C:
    """Check the name and the options of `component`, and return an instance."""
    component_class = component if isinstance(component, type) else type(component)
    with _report_failure(component_class.__name__, "its declaration"):
        catalog = Catalog(base_class.__name__, base_class, "")
        catalog.add_class(component_class)
        instance = catalog.build_component(component_class.name) if isinstance(component, type) else component
        _check_condition(
            catalog.build_component(str(instance)) == instance, f"parsing {instance} gives different options"
        )
        instance.check()
        return instance


@contextmanager
def _report_failure(component: object, case: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = error if isinstance(error, BmiError) else describe_exception(error)
        raise AssertionError(f"{component}, on {case}: {reason}") from error


def _check_condition(condition: bool, message: str) -> None:
    if not condition:
        raise BmiError(f"{message}.")


def _validate_docids(
    corpus: Corpus, assignments: Any, kind: DocidKind = "digits", revision: Revision | None = None
) -> DocidTable:
    previous = revision and (revision.earlier_docids, revision.earlier_rows)
    return DocidTable.from_assignments(corpus.documents.ids, assignments, "the strategy", kind, previous)


def _create_test_cases() -> dict[str, _Dataset]:
    documents, queries = _generate_dataset(40)
    return {
        f"{_TYPICAL_DOCUMENT_COUNT} documents": _generate_dataset(_TYPICAL_DOCUMENT_COUNT),
        "40 documents with no queries": _Dataset(documents, []),
        "empty and Japanese documents with unusual ids": _Dataset(documents + _EDGE_CASE_DOCUMENTS, queries),
        "empty, duplicate and very long titles": _Dataset(
            [Document(f"d{row}", f"w{row} w0", title) for row, title in enumerate(_EDGE_CASE_TITLES)], []
        ),
        "70 identical documents": _Dataset([Document(f"d{row}", "the same words") for row in range(70)], []),
        "two documents": _generate_dataset(2),
        "one document": _generate_dataset(1),
    }


def _generate_dataset(size: int) -> _Dataset:
    """Generate `size` documents on eight topics. Every third document has no query."""
    rng = random.Random(size)
    texts = [[f"w{20 * (row % 8) + rng.randrange(30)}" for _ in range(rng.randint(4, 30))] for row in range(size)]
    documents = [Document(f"d{row}", " ".join(words), words[0]) for row, words in enumerate(texts)]
    rows = [row for row in range(size) for _ in range(2 - row % 3)]
    return _Dataset(documents, [Sample(" ".join(rng.sample(texts[row], 3)), row) for row in rows])


@cache
def _embed_word(word: str) -> np.ndarray:
    return np.random.default_rng(crc32(word.encode())).standard_normal(_DIMENSION)
