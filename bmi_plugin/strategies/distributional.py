"""Strategies that model the distribution of each document's queries, whereas `bmi` uses only their mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

from pydantic import model_validator

from bmi_plugin import Code, clustering, option, strategies
from bmi_plugin.strategies.base import KMeansStrategy

if TYPE_CHECKING:
    import numpy as np

    from bmi_plugin import Corpus, Revision

_DEFAULT_EXTRA_LEAF_CAPACITY = 70


class BmiKl(KMeansStrategy):
    """Hierarchical k-means under the KL divergence between documents' query distributions."""

    name = "bmi-kl"
    shrinkage: float = option(0.2, "covariance shrinkage toward a spherical one; 1 disables whitening", gt=0, le=1)
    neighbors: int = option(
        10, "documents that each estimate is averaged with; 0 clusters the means alone", ge=0, le=100
    )

    def points(self, corpus: Corpus) -> np.ndarray:
        model = self._get_query_model(corpus)
        if not self.neighbors:
            return model.means
        return corpus.get_or_compute(
            BmiKl,
            (self.shrinkage, self.neighbors),
            lambda: model.smooth_means(corpus.document_embeddings(), self.neighbors),
        )

    def _get_query_model(self, corpus: Corpus) -> strategies.QueryModel:
        def fit_model() -> strategies.QueryModel:
            return strategies.QueryModel(corpus.source_embeddings(), corpus.document_embeddings(), self.shrinkage)

        return corpus.get_or_compute(strategies.QueryModel, self.shrinkage, fit_model)


class BmiMulti(BmiKl):
    """The bmi-kl tree, with additional codes for a document in the other branches that its samples reach."""

    name = "bmi-multi"
    codes: float = option(4.0, "maximum average number of codes per document", ge=1, le=64)
    leaf: int | None = option(None, "maximum codes per leaf, including additional ones; none: max(c, k) + 70", ge=1)
    beta: float = option(20.0, "inverse temperature of routing; higher values give fewer codes", gt=0, le=1000)

    @model_validator(mode="after")
    def _validate_leaf_size(self) -> Self:
        if self.leaf_size < max(self.c, self.k):
            raise ValueError(f"leaf={self.leaf} must be at least c={self.c} and k={self.k}")
        return self

    @property
    def leaf_size(self) -> int:
        return self.leaf or max(self.c, self.k) + _DEFAULT_EXTRA_LEAF_CAPACITY

    def assign(self, corpus: Corpus, seed: int) -> Sequence[Sequence[Code]]:  # type: ignore[override]
        primary_codes = [[code] for code in super().assign(corpus, seed)]
        return self._add_extra_codes(corpus, primary_codes, range(len(primary_codes)))

    def update(self, corpus: Corpus, revision: Revision, seed: int) -> Sequence[Sequence[Code]]:
        codes = cast("list[Sequence[Code]]", super().update(corpus, revision, seed))
        # A document whose code was only extended by a leaf split keeps its additional codes.
        inserted_rows = [
            row for row, previous in enumerate(revision.codes) if len(codes[row]) == 1 and tuple(codes[row]) != previous
        ]
        return self._add_extra_codes(corpus, codes, inserted_rows)

    def limits(self, codes: Sequence[Sequence[Code]]) -> tuple[int, int]:
        return self.k, self.leaf_size

    def _add_extra_codes(
        self, corpus: Corpus, codes: Sequence[Sequence[Code]], rows: Sequence[int]
    ) -> list[list[Code]]:
        model = self._get_query_model(corpus)
        tree = clustering.CodeTree(codes, model.means)
        budget = min(int((self.codes - 1) * len(rows)), int(self.codes * len(codes)) - sum(map(len, codes)))
        strategies.add_extra_codes(tree, model.iterate_samples(rows), self.beta, budget, self.leaf_size)
        return tree.codes
