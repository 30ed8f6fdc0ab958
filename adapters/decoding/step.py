"""One decoding step: the interface through which both training and search call a model.

On a CPU, a step holds only the active rows, and each distinct node once. With fixed shapes, it holds a full
grid of rows, so that the host never synchronizes with the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bmi_plugin.adapters.decoding.constraint import Constraint
from bmi_plugin.adapters.decoding.trie import Trie


@dataclass(frozen=True)
class Step:
    """A batch of rows, ordered by query. A row is a pair of a query and a trie node at depth `level`."""

    level: int
    query_count: int
    slot_count: int  # the maximum number of rows for one query
    query_indices: Tensor  # [rows]
    parent_rows: Tensor  # [rows]: the row of the previous step that each row extends
    nodes: Tensor  # [distinct nodes]
    node_indices: Tensor  # [rows]: indices into `nodes`
    children: Tensor  # [distinct nodes, fanout]
    child_mask: Tensor  # [distinct nodes, fanout], False on padding
    next_level: slice  # all nodes at depth `level + 1`
    grid_indices: Tensor | None = None  # [rows]: indices into the flat [queries, slots] grid, or None if it is full
    active_mask: Tensor | None = None  # [rows], only with fixed shapes: False on rows that pad the grid

    @classmethod
    def from_rows(
        cls,
        constraint: Constraint,
        level: int,
        query_count: int,
        query_indices: Tensor,
        row_nodes: Tensor,
        parent_rows: Tensor,
    ) -> Self:
        """Create a step from the active rows only. The three tensors are [rows]."""
        query_indices = query_indices.contiguous()
        rows = torch.arange(len(query_indices), device=query_indices.device)
        slots = rows - torch.searchsorted(query_indices, query_indices)
        slot_count = int(slots.max()) + 1
        grid_indices = None if len(rows) == query_count * slot_count else query_indices * slot_count + slots
        nodes, node_indices = row_nodes.unique(return_inverse=True)
        targets = *constraint.get_children(nodes, level), constraint.get_level_slice(level + 1)
        return cls(
            level, query_count, slot_count, query_indices, parent_rows, nodes, node_indices, *targets, grid_indices
        )

    @classmethod
    def from_grid(cls, trie: Trie, level: int, row_nodes: Tensor, active_mask: Tensor, parent_rows: Tensor) -> Self:
        """Create a step with fixed shapes. The three tensors are [queries, slots]."""
        query_count, slot_count = row_nodes.shape
        rows = torch.arange(row_nodes.numel(), device=row_nodes.device)
        nodes, node_indices = row_nodes.masked_fill(~active_mask, trie.padding_nodes[level]).flatten(), rows
        if level == 0:
            nodes, node_indices = nodes[:1], torch.zeros_like(rows)
        sources = rows // slot_count, parent_rows.flatten(), nodes, node_indices
        targets = *trie.get_children(nodes, level), trie.get_level_slice(level + 1)
        return cls(level, query_count, slot_count, *sources, *targets, active_mask=active_mask.flatten())

    @property
    def has_fixed_shapes(self) -> bool:
        return self.active_mask is not None

    def scatter_to_grid(self, values: Tensor, padding_value: float) -> Tensor:
        """Map [rows, ...] to [queries, slots, ...]."""
        if self.grid_indices is not None:
            grid = values.new_full((self.query_count * self.slot_count, *values.shape[1:]), padding_value)
            values = grid.index_copy_(0, self.grid_indices, values)
        return values.unflatten(0, (self.query_count, -1))

    def gather_from_grid(self, grid: Tensor) -> Tensor:
        """Map [queries, slots, ...] to [rows, ...]."""
        values = grid.flatten(0, 1)
        return values if self.grid_indices is None else values.index_select(0, self.grid_indices)

    def expand_to_rows(self, values: Tensor) -> Tensor:
        """Map [distinct nodes, ...] to [rows, ...]."""
        return values.index_select(0, self.node_indices)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Normalize `logits` [rows, fanout] over each row's children, excluding the padding."""
        return logits.masked_fill(~self.expand_to_rows(self.child_mask), -torch.inf).log_softmax(1)


Scorer = Callable[[Step], Tensor]
"""Returns log p(child), [rows, fanout]. It belongs to one batch of queries, and is called once for each level."""
