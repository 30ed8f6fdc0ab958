"""The prefix tree of docid codes, stored in tensors so that a batch of beams traverses it without Python loops."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from bmi_plugin.data.docids import DocidTable

_CODE_CHUNK_SIZE = 2**14


class Trie(nn.Module):
    """Nodes are numbered breadth-first from the root, 0, so the children of a node are consecutive.

    Without `end_step`, a code is truncated at its shortest unique prefix, because later digits have probability 1.
    With `end_step`, every code is complete and is followed by an end token, which has digit rank 0.
    """

    ancestors: Tensor  # [nodes, max_depth + 1]: the ancestor at each depth, the node itself, then -1
    depth: Tensor  # [nodes]
    digit_rank: Tensor  # [nodes]: the index of the node's digit in `digit_values` of its position
    first_child: Tensor  # [nodes]
    child_count: Tensor  # [nodes]
    document: Tensor  # [nodes]: the document row of a leaf, or -1 for an internal node
    leaf: Tensor  # [codes], grouped by document
    first_code: Tensor  # [documents]
    code_count: Tensor  # [documents]
    group: Tensor | None = None  # see `Constraint`

    def __init__(self, docids: DocidTable, end_step: bool = False) -> None:
        super().__init__()
        self.end_step = end_step
        document_rows, codes = zip(*docids.rows(), strict=True)
        lengths = np.array([len(code) for code in codes])
        digits = np.full((len(codes), lengths.max() + 1), -1)  # -1 terminates a code
        digits[np.arange(digits.shape[1]) < lengths[:, None]] = np.fromiter(chain.from_iterable(codes), np.int64)

        leaf = np.zeros(len(codes), dtype=np.int64)  # the deepest node of each code so far
        active_codes = np.arange(len(codes))
        parents_by_level, ranks_by_level, node_count = [np.array([-1])], [np.array([0])], 1
        self.digit_values: list[np.ndarray] = []
        """The sorted distinct digits at each position."""
        while len(active_codes):
            column = digits[active_codes, len(self.digit_values)]
            values = np.unique(np.r_[column, -1] if end_step else column)
            keys = leaf[active_codes] * len(values) + np.searchsorted(values, column)
            keys, node_indices, subtree_sizes = np.unique(keys, return_inverse=True, return_counts=True)
            leaf[active_codes] = node_count + node_indices
            node_count += len(keys)
            parents_by_level.append(keys // len(values))
            ranks_by_level.append(keys % len(values))
            self.digit_values.append(values)
            active_codes = active_codes[column >= 0 if end_step else subtree_sizes[node_indices] > 1]

        self.max_depth = len(self.digit_values)
        level_sizes = [len(parents) for parents in parents_by_level]
        self._level_offsets = np.cumsum([0, *level_sizes]).tolist()
        levels = [self.get_level_slice(level) for level in range(self.max_depth + 1)]
        parent = np.concatenate(parents_by_level)
        ancestors = np.full((node_count, self.max_depth + 1), -1)
        for level, nodes in enumerate(levels):
            ancestors[nodes, :level] = ancestors[parent[nodes], :level]
            ancestors[nodes, level] = np.arange(nodes.start, nodes.stop)
        child_count = np.bincount(parent[1:], minlength=node_count)
        code_count = np.bincount(document_rows)
        document = np.full(node_count, -1)
        document[leaf] = document_rows

        self.fanouts = [int(child_count[nodes].max()) for nodes in levels[:-1]]
        """The maximum child count at each depth."""
        self.has_leaves = [not child_count[nodes].all() for nodes in levels]
        self.padding_nodes = [nodes.start + int(child_count[nodes].argmax()) for nodes in levels[:-1]]
        """An internal node at each depth, which the inactive rows of a fixed-shape step point to."""
        self.max_codes_per_document = int(code_count.max())
        buffers = {
            "ancestors": ancestors,
            "depth": np.repeat(np.arange(len(levels)), level_sizes),
            "digit_rank": np.concatenate(ranks_by_level),
            "first_child": 1 + child_count.cumsum() - child_count,
            "child_count": child_count,
            "document": document,
            "leaf": leaf,
            "first_code": code_count.cumsum() - code_count,
            "code_count": code_count,
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def __len__(self) -> int:
        return len(self.depth)

    def get_level_slice(self, level: int) -> slice:
        """Return the range of the nodes at depth `level`."""
        return slice(*self._level_offsets[level : level + 2])

    def sum_over_subtrees(self, values: Tensor) -> Tensor:
        """Sum `values` [documents, dimension] over each node's codes: [nodes, dimension]. The root's sum stays 0."""
        sums = values.new_zeros(len(self), values.shape[1])
        for leaves in self.leaf.split(_CODE_CHUNK_SIZE):
            for ancestors in self.ancestors[leaves].T[1:]:  # [codes], level by level
                sums.index_add_(0, ancestors[ancestors >= 0], values[self.document[leaves[ancestors >= 0]]])
        return sums

    def get_children(self, nodes: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Return the children [nodes, fanout] of `nodes` at depth `level`, padded with the first, and their mask."""
        offsets = torch.arange(self.fanouts[level], device=nodes.device)
        child_mask = offsets < self.child_count[nodes, None]
        return self.first_child[nodes, None] + offsets * child_mask, child_mask
