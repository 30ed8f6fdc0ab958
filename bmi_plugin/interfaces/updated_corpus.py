"""A corpus that reuses the samples and embeddings of a previous version."""

from collections.abc import Iterable, Sequence

import numpy as np

from bmi_plugin.data.records import Columns, Document, Sample
from bmi_plugin.interfaces.corpus import Corpus
from bmi_plugin.interfaces.query_source import QuerySource
from bmi_plugin.modeling.encoder_spec import EncoderSpec

_BLOCK_SIZE = 4096  # new texts are cached in blocks, so that the next update can reuse the complete blocks


class UpdatedCorpus(Corpus):
    """A corpus with the settings of `base`, which samples and embeds only the texts that `base` does not have."""

    def __init__(
        self,
        base: Corpus,
        documents: Sequence[Document],
        training_queries: Sequence[Sample],
        columns: Columns | None = None,
    ) -> None:
        super().__init__(
            documents, training_queries, base._sources, base._index_encoder, base._seed, base.context, columns
        )
        self._base = base

    def _sample_source(self, source: QuerySource) -> Iterable[Sample]:
        if not source.is_by_document:
            return super()._sample_source(source)
        unmatched_rows = {document: row for row, document in enumerate(self.documents)}
        current_rows = [unmatched_rows.pop(document, None) for document in self._base.documents]
        base_samples = self._base._get_samples(source)
        samples = [Sample(text, row) for text, base_row in base_samples if (row := current_rows[base_row]) is not None]
        new_rows = list(unmatched_rows.values())
        new_samples = source.sample(list(unmatched_rows), (), self._seed) if new_rows else ()
        return samples + [Sample(text, new_rows[index]) for text, index in new_samples]

    def _embed_source(self, encoder: EncoderSpec, source: QuerySource | None) -> np.ndarray:
        texts, base_texts = list(self._get_texts(source)), self._base._get_texts(source)
        if not base_texts:
            return super()._embed_source(encoder, source)
        index_by_text = {text: index for index, text in enumerate(base_texts)}
        base_indexes = np.array([index_by_text.get(text, -1) for text in texts])
        vectors = self._base._embed_source(encoder, source)[base_indexes]
        new_indexes = np.flatnonzero(base_indexes < 0)
        for start in range(0, len(new_indexes), _BLOCK_SIZE):
            block = new_indexes[start : start + _BLOCK_SIZE]
            label = f"new {self._describe_texts(source)}" + (f" from number {start + 1:,} on" if start else "")
            vectors[block] = self._embed_texts(encoder, [texts[index] for index in block], label)
        return vectors
