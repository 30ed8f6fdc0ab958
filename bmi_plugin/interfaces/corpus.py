"""The read-only view of a collection that strategies and retrievers receive."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bmi_plugin import clustering, modeling
from bmi_plugin.data.records import Columns, Document, Sample
from bmi_plugin.data.sequences import Documents, EmbeddedSource, Samples, Texts
from bmi_plugin.errors import BmiError
from bmi_plugin.interfaces.query_source import QuerySource, SpanDistribution
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.hub import DEFAULT_ENCODER
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.truncation import SharedResult
from bmi_plugin.storage.arrays import StackedArray


class Corpus:
    """The documents and training queries of a run. It never contains a dev or test query.

    The samples of `sources` (under `seed`) and the embeddings of `index_encoder` are computed on demand and cached.
    A row is an index into `documents`.
    """

    def __init__(
        self,
        documents: Sequence[Document],
        training_queries: Sequence[Sample] = (),
        sources: Sequence[QuerySource] = (),
        index_encoder: str = DEFAULT_ENCODER,
        seed: int = 0,
        context: RunContext | None = None,
        columns: Columns | None = None,
    ) -> None:
        self.context = context or RunContext()
        self.documents = Documents.from_iterable(documents)
        self.training_queries = tuple(training_queries)
        self.used_index_encoder: EncoderSpec | None = None
        """The resolved index encoder, or None if no component has used it."""
        self._columns = columns or {}
        self._sources = tuple(sources)
        self._index_encoder = index_encoder
        self._seed = seed
        self._sample_cache: dict[str, SharedResult[Samples]] = {}
        self._result_cache: dict[Hashable, tuple[Hashable, SharedResult[Any]]] = {}

    def get_column(self, name: str) -> list[str]:
        """Return each document's value, or "", in a column that `Strategy.document_columns` names."""
        if name not in self._columns:
            raise BmiError(f"The column {name!r} was not read: add it to the strategy's document_columns.")
        return [self._columns[name].get(doc_id, "") for doc_id in self.documents.ids]

    def samples(self, include_excerpts: bool = True) -> list[Sample]:
        """Return the samples of all query sources in order. With `include_excerpts=False`, omit document excerpts."""
        return [sample for samples in self.samples_by_source(include_excerpts) for sample in samples]

    def samples_by_source(self, include_excerpts: bool = True) -> list[Samples]:
        """Return the same samples as `samples`, in one sequence per query source.

        A sequence reads its texts on demand, and has the document rows as the array `rows`.
        Raise `BmiError` if a source returns a row outside the corpus.
        """
        return [self._get_samples(source) for source in self._select_sources(include_excerpts)]

    def get_sample_texts(self) -> list[tuple[str, Texts]]:
        """Return (label for messages, sample texts) for each query source."""
        return [(self._describe_texts(source), self._get_texts(source)) for source in self._sources]

    def get_span_distributions(self) -> list[SpanDistribution | None]:
        """Return `QuerySource.span_distribution` for each query source."""
        return [source.span_distribution for source in self._sources]

    def get_sample_rows(self) -> np.ndarray:
        """Return the document row of every sample, in the order of `samples()`."""
        return np.concatenate([np.zeros(0, np.int64), *(samples.rows for samples in self.samples_by_source())])

    def get_sample_text(self, index: int) -> str:
        """Return `samples()[index].text` without reading the other texts."""
        for samples in self.samples_by_source():
            if index < len(samples):
                break
            index -= len(samples)
        return samples.texts[index]

    def get_sample_counts(self) -> dict[str, int]:
        """Return the sample count of each query source that has been sampled so far."""
        truncations = self.context.truncations
        return {label: len(result.get_value(truncations)) for label, result in self._sample_cache.items()}

    def iterate_sampled_queries(self) -> Iterator[str]:
        """Iterate over the texts that have been sampled so far, except document excerpts."""
        sources = (
            source for source in self._select_sources(include_excerpts=False) if str(source) in self._sample_cache
        )
        return (text for source in sources for text in self._get_texts(source))

    def get_sample_embeddings(self, encoder: EncoderSpec, include_excerpts: bool = True) -> StackedArray:
        """Return the embeddings [samples, dimension] of `samples(include_excerpts)` under `encoder`."""
        return StackedArray(
            [source.vectors for source in self._embed_sources(self._select_sources(include_excerpts), encoder)]
        )

    def document_embeddings(self, encoder: EncoderSpec | None = None) -> np.ndarray:
        """Return the read-only embeddings [documents, dimension] under `encoder`, with its document prompt.

        `encoder` defaults to the index encoder.
        """
        return self._embed_source((encoder or self._resolve_index_encoder()).derive_document_spec(), None)

    def source_embeddings(self, source_names: Sequence[str] | None = None) -> list[EmbeddedSource]:
        """Return the sample embeddings of each nonempty query source under the index encoder.

        `source_names` selects the sources, and defaults to those with `is_used_for_indexing = True`.
        Raise `BmiError` if a name is not among the run's sources.
        """
        sources = [source for source in self._sources if source.is_used_for_indexing]
        if source_names is not None:
            available_names = [source.name for source in self._sources]
            if missing_names := set(source_names) - set(available_names):
                raise BmiError(
                    f"The strategy requires the query source {min(missing_names)!r}, "
                    f"but --queries has only {','.join(available_names)}."
                )
            sources = [source for source in self._sources if source.name in source_names]
        return self._embed_sources(sources, self._resolve_index_encoder())

    def mean_query_embeddings(self, source_names: Sequence[str] | None = None) -> np.ndarray:
        """Return [documents, dimension]: each document's unweighted mean of `source_embeddings(source_names)`.

        A document without samples is represented by the embedding of its text.
        """
        if not (sources := self.source_embeddings(source_names)):
            return self.document_embeddings()
        means, sample_counts = clustering.compute_document_means(sources, len(self.documents))
        if unsampled_rows := np.flatnonzero(sample_counts == 0).tolist():
            texts = [self.documents[row].full_text for row in unsampled_rows]
            means[unsampled_rows] = self._embed_texts(self._resolve_index_encoder(), texts, "documents")
        return means

    def get_or_compute[T](self, category: Hashable, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached under `key` for the other runs of a comparison.

        The result may depend on the samples, but not on the codes or the seed. Results are large, so each `category`
        retains only its latest one.
        """
        if category not in self._result_cache or self._result_cache[category][0] != key:
            self._result_cache.pop(category, None)  # release the previous result first
            self._result_cache[category] = key, SharedResult(compute, self.context.truncations)
        return self._result_cache[category][1].get_value(self.context.truncations)

    def _resolve_index_encoder(self) -> EncoderSpec:
        self.used_index_encoder = EncoderSpec.resolve(self._index_encoder)
        return self.used_index_encoder

    def _select_sources(self, include_excerpts: bool) -> list[QuerySource]:
        return [source for source in self._sources if include_excerpts or not source.quotes_documents]

    def _get_texts(self, source: QuerySource | None) -> Texts:
        """Return the sample texts of `source`, or the document texts if it is None."""
        return self.documents.full_texts if source is None else self._get_samples(source).texts

    @staticmethod
    def _describe_texts(source: QuerySource | None) -> str:
        return f"{source.name} samples" if source else "documents"

    def _embed_texts(self, encoder: EncoderSpec, texts: Sequence[str], label: str) -> np.ndarray:
        return modeling.embed_texts(encoder, texts, label, self.context)

    def _embed_source(self, encoder: EncoderSpec, source: QuerySource | None) -> np.ndarray:
        return self._embed_texts(encoder, self._get_texts(source), self._describe_texts(source))

    def _embed_sources(self, sources: Sequence[QuerySource], encoder: EncoderSpec) -> list[EmbeddedSource]:
        # Each source has a separate cache entry, which another combination of sources can reuse.
        return [
            EmbeddedSource(source.name, samples.rows, self._embed_source(encoder, source))
            for source in sources
            if (samples := self._get_samples(source))
        ]

    def _sample_source(self, source: QuerySource) -> Iterable[Sample]:
        return source.sample(self.documents, self.training_queries, self._seed)

    def _get_samples(self, source: QuerySource) -> Samples:
        def collect_samples() -> Samples:
            with self.context.timer.measure_stage("samples"):
                samples = Samples((text, row) for text, row in self._sample_source(source) if text.strip())
            if ((samples.rows < 0) | (samples.rows >= len(self.documents))).any():
                raise BmiError(f"The query source {source} returned a row outside the corpus.")
            return samples

        if (label := str(source)) not in self._sample_cache:
            self._sample_cache[label] = SharedResult(collect_samples, self.context.truncations)
        return self._sample_cache[label].get_value(self.context.truncations)
