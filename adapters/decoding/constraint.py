"""The interface through which beam search reads the valid continuations of a prefix."""

from typing import Protocol

from torch import Tensor


class Constraint(Protocol):
    """A tree of valid prefixes whose root is node 0. It may create the nodes of a level in `get_children`."""

    document: Tensor  # [nodes]: the document row of a leaf, or -1 for an internal node
    group: Tensor | None
    """[nodes]: equal for prefixes that reach the same documents, or None if each code has only one path.

    With groups, a document has the score of its best leaf.
    """
    max_depth: int
    has_leaves: list[bool]
    """For each depth, False if it has no leaf."""
    max_codes_per_document: int
    """The maximum number of leaves whose probabilities are summed for one document."""

    def get_children(self, nodes: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Return the children [nodes, fanout] of `nodes` at depth `level`, padded with the first, and their mask."""

    def get_level_slice(self, level: int) -> slice:
        """Return the range of the nodes at depth `level`."""
