"""The tokenized samples of a corpus, from which training draws its batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Self

import numpy as np

from bmi_plugin import Corpus
from bmi_plugin.adapters.sampling.spans import MAX_PREFIX_LENGTH, SpanSampler, TokenizedDocuments
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.storage.arrays import RaggedArray

_MAX_QUERY_PREFIXES = 4096


@dataclass(frozen=True)
class SamplePool:
    """The document row and the token ids of each sample. A passage only stands for a new span of its document."""

    rows: np.ndarray  # [samples]
    token_ids: RaggedArray
    sampler_indices: np.ndarray  # [samples]: indices into `span_samplers`, or -1 for a sample that is used as it is
    span_samplers: Sequence[SpanSampler] = ()

    @classmethod
    def from_tokens(cls, rows: np.ndarray, token_ids: RaggedArray) -> Self:
        """Return a pool whose samples are all used as they are."""
        return cls(rows, token_ids, np.full(len(rows), -1, np.int16))

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, encoder: TextEncoder, resample: bool, indices: np.ndarray | None = None
    ) -> Self:
        """Return the pool of `corpus.samples()`, or of those at `indices`. Only with `resample` does it draw spans."""
        rows = corpus.get_sample_rows()
        span_samplers, sampler_indices = _create_span_samplers(corpus, encoder, resample)
        if indices is None:
            return cls(rows, _tokenize_samples(corpus, encoder), sampler_indices, span_samplers)
        token_ids = encoder.tokenize([corpus.get_sample_text(index) for index in indices.tolist()])
        return cls(rows[indices], token_ids, sampler_indices[indices], span_samplers)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def is_query(self) -> np.ndarray:
        """[samples]: True for a sample that is used as it is."""
        return self.sampler_indices < 0

    def draw_token_ids(self, indices: np.ndarray, rng: np.random.Generator) -> RaggedArray:
        """Return the token ids of the samples at `indices`, with a new span for each passage."""
        groups = [
            np.flatnonzero(self.sampler_indices[indices] == index) for index in range(-1, len(self.span_samplers))
        ]
        arrays = [self.token_ids[indices[groups[0]]]] + [
            sampler.draw_spans(self.rows[indices[group]], rng)
            for sampler, group in zip(self.span_samplers, groups[1:], strict=True)
            if len(group)
        ]
        return RaggedArray.concatenate(arrays, np.int32)[np.concatenate(groups).argsort()]


def _tokenize_samples(corpus: Corpus, encoder: TextEncoder) -> RaggedArray:
    def tokenize_sources() -> Iterator[RaggedArray]:
        for source_name, texts in corpus.get_sample_texts():
            token_ids = encoder.tokenize(texts)
            corpus.context.truncations.add_records(token_ids.get_truncation(source_name))
            yield token_ids

    return corpus.get_or_compute(
        TokenBatch, encoder.spec, lambda: RaggedArray.concatenate(tokenize_sources(), np.int32)
    )


def _create_span_samplers(corpus: Corpus, encoder: TextEncoder, resample: bool) -> tuple[list[SpanSampler], np.ndarray]:
    """Return a sampler for each query source of spans, and each sample's index among them or -1."""
    distributions = [distribution if resample else None for distribution in corpus.get_span_distributions()]
    distinct_distributions = list(dict.fromkeys(filter(None, distributions)))
    source_indices = [
        distinct_distributions.index(distribution) if distribution else -1 for distribution in distributions
    ]
    sampler_indices = np.repeat(np.array(source_indices, np.int16), list(map(len, corpus.samples_by_source())))
    if not distinct_distributions:
        return [], sampler_indices
    documents = corpus.get_or_compute(
        TokenizedDocuments, encoder.spec, lambda: TokenizedDocuments.from_documents(corpus.documents, encoder)
    )
    sources = corpus.samples_by_source(include_excerpts=False)
    stride = max(1, ceil(sum(map(len, sources)) / _MAX_QUERY_PREFIXES))
    queries = (text for samples in sources for text in samples.texts[::stride])
    prefixes = encoder.tokenize_content(queries, MAX_PREFIX_LENGTH)
    return [SpanSampler(documents, distribution, prefixes) for distribution in distinct_distributions], sampler_indices
