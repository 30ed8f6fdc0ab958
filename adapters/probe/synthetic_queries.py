"""Synthesizes query embeddings for any document, from its embedding and the residuals of the training queries.

An encoder embeds a question differently from a span, and most documents of a sparse query log have only spans.
"""

from typing import NamedTuple, Self

import numpy as np
from sklearn.preprocessing import normalize

from bmi_plugin.storage.arrays import read_rows

MIN_QUERY_COUNT, MAX_QUERY_COUNT = 100, 8192


class QuerySynthesizer(NamedTuple):
    """The linear model `query = slope * document + residual` of unit embeddings."""

    documents: np.ndarray  # [documents, dimension]
    slope: float
    residuals: np.ndarray  # [queries, dimension], including the intercept

    @classmethod
    def fit(cls, documents: np.ndarray, queries: np.ndarray, rows: np.ndarray) -> Self:
        """Fit `slope` by least squares, on the embeddings `queries` of the documents at `rows`."""
        inputs, targets = normalize(read_rows(documents, rows)), normalize(queries)
        centered_inputs = inputs - inputs.mean(0)
        slope = float((centered_inputs * targets).sum() / max(np.square(centered_inputs).sum(), 1e-6))
        return cls(documents, slope, targets - slope * inputs)

    def draw_embeddings(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return an embedding for each of the document `rows`. Its position in the stream selects the residual."""
        documents = normalize(read_rows(self.documents, rows))
        return self.slope * documents + self.residuals[positions % len(self.residuals)]
