"""Strategies that quantize embeddings into semantic ids."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from bmi_plugin import BmiError, Code, Strategy, clustering, option

if TYPE_CHECKING:
    import numpy as np

    from bmi_plugin import Corpus


class QuantizationStrategy(Strategy):
    """A strategy whose code is the quantized embedding."""

    digits: int = option(3, "number of quantized digits; colliding documents get one more", ge=1, le=64)
    bits: int = option(5, "bits per digit", ge=1, le=12)
    on: Literal["documents", "queries"] = option(
        "documents", "embeddings to quantize: documents, or queries (as in bmi)"
    )

    @property
    def uses_samples(self) -> bool:
        return self.on == "queries"

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        return (2**self.bits,) * self.digits

    def points(self, corpus: Corpus) -> np.ndarray:
        return corpus.document_embeddings() if self.on == "documents" else corpus.mean_query_embeddings()

    def limits(self, codes: Sequence[Sequence[Code]]) -> tuple[int, int]:
        return 2**self.bits, max(2**self.bits, super().limits(codes)[1])

    def assign(self, corpus: Corpus, seed: int) -> list[Code]:
        return self.quantize_vectors(self.points(corpus), seed)

    @abstractmethod
    def quantize_vectors(self, vectors: np.ndarray, seed: int) -> list[Code]:
        """Return a code of `digits` digits for each row of `vectors`. Codes can collide."""


class FaissStrategy(QuantizationStrategy):
    """A strategy whose codebooks are fitted by faiss's k-means."""

    method: ClassVar[Literal["residual", "product"]]

    def quantize_vectors(self, vectors: np.ndarray, seed: int) -> list[Code]:
        if self.digits > vectors.shape[1]:
            raise BmiError(f"{self}: digits exceeds the embedding dimension, {vectors.shape[1]}.")
        return clustering.quantize_vectors(vectors, self.method, self.digits, self.bits, seed)


class Rq(FaissStrategy):
    """Residual quantization: each digit encodes the residual of the previous digits."""

    name = "rq"
    method = "residual"


class Pq(FaissStrategy):
    """Product quantization: each digit encodes one subvector of the embedding."""

    name = "pq"
    method = "product"
