"""Scores each trie node by the cosine between the query's features and one learned vector."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from bmi_plugin.adapters.decoding.logits import Candidates, compute_dot_products
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.probe.query_features import QueryFeatures, compute_inverse_norms, find_distinct_values
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.training.sparse_adam import uses_sparse_gradients

LOGIT_SCALE = 20.0


class _InverseNorms(torch.autograd.Function):
    """1 / norm of each row. Autograd's backward pass would read the rows three times as often."""

    @staticmethod
    def forward(context: Any, vectors: Tensor) -> Tensor:
        inverse_norms = compute_inverse_norms(vectors)
        context.save_for_backward(vectors, inverse_norms)
        return inverse_norms

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        vectors, inverse_norms = context.saved_tensors
        return vectors * (-gradients[0] * inverse_norms * inverse_norms * inverse_norms)[:, None]


class NodeVectors(QueryFeatures):
    """One vector for each trie node. This is the complete scorer of `probe`, and the warm start of `nci` and `dsi`."""

    def __init__(
        self, encoder: TextEncoder, node_count: int, lexical: bool, tune_lexical: bool, ranks_leaves: bool = False
    ) -> None:
        super().__init__(encoder, lexical, tune_lexical)
        self.ranks_leaves = ranks_leaves
        """Whether training includes the ranking loss, and search the leaf penalties."""
        self.vectors = nn.Parameter(torch.zeros(node_count, len(self.mean)))
        self._tied_rows: Tensor | None = None  # [nodes]: the row of `vectors` for each node, while leaves are tied
        self._inverse_norms: Tensor | None = None  # [nodes], cached during inference

    def train(self, mode: bool = True) -> Self:
        self._inverse_norms = None
        return super().train(mode)

    def create_scorer(self, features: Tensor) -> Scorer:
        """Return the scorer of the queries with `features` [queries, dimension]."""
        return lambda step: step.log_softmax(self.compute_logits(features, step))

    def compute_logits(self, features: Tensor, step: Step) -> Tensor:
        """Return the scaled cosines of each row's children, [rows, fanout]. The values on padding are undefined."""
        if self.training or torch.is_grad_enabled() or self._tied_rows is not None:
            candidates = self._gather_candidates(step)
            inverse_norms = _InverseNorms.apply(candidates.vectors)[candidates.indices]
        else:
            if self._inverse_norms is None:
                self._inverse_norms = compute_inverse_norms(self.vectors)
            candidates = Candidates.from_node_table(self.vectors, step)
            inverse_norms = self._inverse_norms[step.children]
        dot_products = compute_dot_products(features.index_select(0, step.query_indices), candidates, step)
        return dot_products * step.expand_to_rows(LOGIT_SCALE * inverse_norms)

    def get_unit_vectors(self, nodes: Tensor) -> Tensor:
        """Return the normalized vectors of `nodes`, [nodes, dimension]."""
        vectors = self._select_vectors(nodes if self._tied_rows is None else self._tied_rows[nodes])
        return vectors * _InverseNorms.apply(vectors)[:, None]

    @contextmanager
    def tie_leaves(self, trie: Trie) -> Iterator[None]:
        """Share one vector among each document's leaves inside the block, so that it learns from all its samples."""
        if trie.max_codes_per_document > 1:
            self._tied_rows = torch.arange(len(trie), device=trie.leaf.device)
            self._tied_rows[trie.leaf] = trie.leaf[trie.first_code[trie.document[trie.leaf]]]
        yield
        if self._tied_rows is not None:
            self.vectors.data = self.vectors.data[self._tied_rows]
            self._tied_rows = None

    def _gather_candidates(self, step: Step) -> Candidates:
        """Select only the vectors that `step` scores, so that the gradient can be sparse."""
        children = step.children if self._tied_rows is None else self._tied_rows[step.children]
        nodes, indices = find_distinct_values(children, step.has_fixed_shapes)
        return Candidates(self._select_vectors(nodes), indices, step.child_mask)

    def _select_vectors(self, rows: Tensor) -> Tensor:
        is_sparse = uses_sparse_gradients(self.vectors, self.context.hardware)
        return functional.embedding(rows, self.vectors, sparse=is_sparse)
