"""Batched beam search, constrained to valid docids."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bmi_plugin.adapters.decoding.constraint import Constraint
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.term_sets import TermTree
from bmi_plugin.adapters.decoding.trie import Trie

# Scores of valid codes are clamped to this, so that -inf always marks padding.
_MIN_SCORE = -1e30
# A prefix loses this much priority for each better one in its group, so that every group gets a slot before any gets
# two. A group gets at most the given fraction of the beam, because near-duplicate documents need many steps.
_GROUP_PENALTY, _MAX_GROUP_FRACTION = 1e3, 1 / 16


class SearchResult(NamedTuple):
    """The output of a search, as tensors on the device."""

    documents: Tensor  # [queries, codes], in descending score order. A document with several codes can repeat
    scores: Tensor  # [queries, codes], -inf on padding
    nodes_scored: Tensor  # scalar

    def list_hits(self, depth: int, merge_codes: bool) -> list[list[tuple[int, float]]]:
        """Return each query's top `depth` (row, score) pairs. `merge_codes` sums a document's code probabilities."""
        counts = (self.scores > -torch.inf).sum(1).tolist()
        rankings = [
            list(zip(rows[:count], scores, strict=False))
            for rows, scores, count in zip(self.documents.tolist(), self.scores.tolist(), counts, strict=True)
        ]
        return [(_sum_over_codes(hits) if merge_codes else hits)[:depth] for hits in rankings]


def beam_search(
    scorer: Scorer,
    constraint: Constraint,
    query_count: int,
    beam: int,
    depth: int,
    length_penalty: float = 0.0,
    fixed_shapes: bool = False,
) -> SearchResult:
    """Return enough codes to rank `depth` documents for each query, scored by log p / length ** length_penalty.

    Finished codes keep their slots in the beam. Without `fixed_shapes`, they need no further computation.
    `fixed_shapes` and `length_penalty` apply only to a `Trie`.
    """
    device, codes_per_document = constraint.document.device, constraint.max_codes_per_document
    max_finished = depth if codes_per_document == 1 else max(beam, depth * codes_per_document)
    # The beam state. Each tensor is [queries, slots].
    parent_rows = torch.arange(query_count, device=device)[:, None]
    scores, nodes = torch.zeros(query_count, 1, device=device), torch.zeros_like(parent_rows)
    active_mask = scores == 0
    finished_scores, finished_nodes = scores[:, :0], nodes[:, :0]
    nodes_scored = nodes.new_zeros(())
    for level in range(constraint.max_depth):
        if fixed_shapes and isinstance(constraint, Trie):
            step = Step.from_grid(constraint, level, nodes, active_mask, parent_rows)
            child_mask = step.expand_to_rows(step.child_mask) & active_mask.view(-1, 1)  # [rows, fanout]
            row_scores = scores.flatten()
        else:
            queries, slots = active_mask.nonzero().unbind(1)
            if not len(queries):
                break
            row_nodes, parent_rows = nodes[queries, slots], parent_rows[queries, slots]
            step = Step.from_rows(constraint, level, query_count, queries, row_nodes, parent_rows)
            child_mask, row_scores = step.expand_to_rows(step.child_mask), scores[queries, slots]
        nodes_scored += child_mask.sum()
        log_probs = (row_scores[:, None] + scorer(step)).nan_to_num_(_MIN_SCORE).clamp_(min=_MIN_SCORE)
        # These four are [queries, candidates].
        log_probs = step.scatter_to_grid(log_probs.masked_fill_(~child_mask, -torch.inf), -torch.inf).flatten(1)
        penalized = log_probs / (level + 1) ** length_penalty if length_penalty else log_probs
        candidates = step.scatter_to_grid(step.expand_to_rows(step.children), 0).flatten(1)
        is_leaf = step.scatter_to_grid(step.expand_to_rows(constraint.document[step.children] >= 0), False).flatten(1)

        if constraint.has_leaves[level + 1]:
            finished_scores = torch.cat([finished_scores, penalized.where(is_leaf, -torch.inf)], 1)
            finished_nodes = torch.cat([finished_nodes, candidates], 1)
            if constraint.group is not None:
                is_repeated = _rank_within_groups(finished_scores, finished_nodes, constraint.document) > 0
                finished_scores.masked_fill_(is_repeated, -torch.inf)
            finished_scores, indices = _select_top(finished_scores, max_finished)
            finished_nodes = finished_nodes.gather(1, indices)
        if level + 1 == constraint.max_depth:
            break
        priorities = penalized.masked_fill(is_leaf, -torch.inf)
        if isinstance(constraint, TermTree):
            is_dominated = constraint.find_dominated(candidates, priorities, finished_nodes, finished_scores)
            priorities.masked_fill_(is_dominated, -torch.inf)
        if constraint.group is not None:  # otherwise the permutations of a few documents would fill the beam
            ranks = _rank_within_groups(priorities, candidates, constraint.group)
            priorities = (priorities - _GROUP_PENALTY * ranks).where(ranks <= _MAX_GROUP_FRACTION * beam, -torch.inf)
        top_scores, indices = _select_top(torch.cat([finished_scores, priorities], 1), beam)
        indices = indices - finished_scores.shape[1]  # [queries, beam], negative for finished codes
        active_mask = (indices >= 0) & (top_scores > -torch.inf)
        indices = indices.clamp(min=0)
        nodes, scores = candidates.gather(1, indices), log_probs.gather(1, indices)
        if finished_scores.shape[1] == max_finished:
            # Log-probabilities never increase, so a prefix below the last finished code cannot enter the ranking.
            active_mask &= scores / constraint.max_depth**length_penalty > finished_scores[:, -1:]
        first_rows = torch.searchsorted(step.query_indices, torch.arange(query_count, device=device))
        parent_rows = first_rows[:, None] + indices // child_mask.shape[1]
    return SearchResult(constraint.document[finished_nodes], finished_scores, nodes_scored)


def _select_top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the top `count` values of each row of `scores`, and their indices."""
    top = scores.topk(min(count, scores.shape[1]))
    return top.values, top.indices


def _rank_within_groups(scores: Tensor, nodes: Tensor, node_groups: Tensor) -> Tensor:
    """Count the query's better candidates in each candidate's group. `scores` and `nodes` are [queries, candidates]."""
    queries, columns = (scores > -torch.inf).nonzero().unbind(1)
    order = scores[queries, columns].argsort(descending=True, stable=True)
    queries, columns = queries[order], columns[order]
    keys, order = (node_groups[nodes[queries, columns]] * len(scores) + queries).sort(stable=True)
    ranks = torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)
    return torch.zeros_like(nodes).index_put_((queries[order], columns[order]), ranks)


def _sum_over_codes(hits: list[tuple[int, float]]) -> list[tuple[int, float]]:
    scores_by_row: dict[int, float] = {}
    for row, score in hits:
        scores_by_row[row] = float(np.logaddexp(scores_by_row[row], score)) if row in scores_by_row else score
    return sorted(scores_by_row.items(), key=lambda hit: -hit[1])
