"""Strategies whose docids are text: a title, or a set of terms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from bmi_plugin import Strategy, data, option, strategies
from bmi_plugin.limits import MAX_DOCID_CHARACTERS, MAX_DOCID_WORDS

if TYPE_CHECKING:
    from bmi_plugin import Corpus


class Title(Strategy):
    """The title or another column, such as a URL; the document's leading words where it is empty (GENRE)."""

    name = "title"
    docid_kind = "text"
    uses_embeddings = False
    column: str = option("title", "column of the documents' file that has the docid", min_length=1)
    words: int = option(16, "maximum words in a docid", ge=1, le=MAX_DOCID_WORDS)

    @property
    def document_columns(self) -> tuple[str, ...]:
        return () if self.column.lower() == "title" else (self.column,)

    def assign(self, corpus: Corpus, seed: int) -> list[str]:
        documents = corpus.documents
        values = corpus.get_column(self.column) if self.document_columns else (document.title for document in documents)
        return [self._truncate_text(value.strip() or documents[row].full_text) for row, value in enumerate(values)]

    def _truncate_text(self, text: str) -> str:
        words, separator = data.split_words(text.lstrip()[:MAX_DOCID_CHARACTERS])
        return separator.join(words[: self.words])


class Terms(Strategy):
    """An order-invariant set of the highest-weighted words of the document and of its training queries (TSGen)."""

    name = "terms"
    docid_kind = "terms"
    uses_embeddings = False
    count: int = option(48, "maximum terms in a docid", ge=1, le=MAX_DOCID_WORDS)
    document_weight: float = option(1.0, "weight of the document's words; 0: only if it has no query", ge=0, le=1000)
    query_weight: float = option(1.0, "weight of the words of its training queries", ge=0, le=1000)

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if not (self.document_weight or self.query_weight):
            raise ValueError("document_weight or query_weight must be positive")
        return self

    @property
    def uses_samples(self) -> bool:
        return self.query_weight > 0

    def assign(self, corpus: Corpus, seed: int) -> list[list[str]]:
        queries = corpus.samples_by_source(include_excerpts=False) if self.uses_samples else []
        return strategies.select_terms(corpus.documents, queries, self.count, self.document_weight, self.query_weight)
