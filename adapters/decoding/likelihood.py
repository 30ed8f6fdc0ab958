"""The log-likelihood of target codes under a scorer, with a sampled softmax at a root with very many children."""

from dataclasses import replace
from math import log

import numpy as np
import torch
from torch import Tensor

from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.runtime.device import to_device

SAMPLED_SOFTMAX_THRESHOLD = 10_000
"""A root with more children than this is trained with a sampled softmax."""
_NEGATIVE_COUNT = 1536


def sample_root_candidates(trie: Trie, documents: np.ndarray, rng: np.random.Generator) -> Tensor | None:
    """Return the root's children that lead to `documents`, then random negatives; or None for a full softmax."""
    if trie.fanouts[0] <= SAMPLED_SOFTMAX_THRESHOLD or trie.end_step:
        return None
    device = trie.leaf.device
    leaves, _ = get_leaves(trie, to_device(documents, device))
    negatives = to_device(1 + rng.integers(trie.fanouts[0], size=_NEGATIVE_COUNT), device)
    return torch.cat([trie.ancestors[leaves.flatten(), 1], negatives])


def compute_document_log_probs(
    scorer: Scorer, trie: Trie, documents: Tensor, root_candidates: Tensor | None = None, fixed_shapes: bool = False
) -> Tensor:
    """Return log p(document | query) for `documents` [queries], summed over each document's codes."""
    leaves, leaf_mask = get_leaves(trie, documents)
    code_log_probs = compute_path_log_probs(scorer, trie, leaves, leaf_mask, root_candidates, fixed_shapes).sum(2)
    return code_log_probs.masked_fill(~leaf_mask, -torch.inf).logsumexp(1)


def compute_path_log_probs(
    scorer: Scorer, trie: Trie, leaves: Tensor, leaf_mask: Tensor, root_candidates: Tensor | None, fixed_shapes: bool
) -> Tensor:
    """Return log p of each step from the root to each of `leaves` [queries, leaves]: [queries, leaves, max_depth].

    The result is 0 past the end of a path, and where `leaf_mask` is False.
    """
    query_count, paths_per_query = leaves.shape
    paths = trie.ancestors[leaves.flatten()]  # [paths, max_depth + 1]
    log_probs = torch.zeros(trie.max_depth, len(paths), device=leaves.device)
    path_indices = torch.arange(len(paths), device=leaves.device)
    for level in range(trie.max_depth):
        is_active = (leaf_mask.flatten() & (paths[:, level + 1] >= 0))[path_indices]
        if fixed_shapes:
            step = Step.from_grid(trie, level, paths[:, level].view_as(leaves), is_active.view_as(leaves), path_indices)
        else:
            parent_rows = is_active.nonzero()[:, 0]
            path_indices = path_indices[parent_rows]
            if not len(path_indices):
                break
            query_indices = path_indices // paths_per_query
            step = Step.from_rows(trie, level, query_count, query_indices, paths[path_indices, level], parent_rows)
        targets = paths[path_indices, level + 1]
        if level == 0 and root_candidates is not None:
            target_log_probs = _compute_sampled_log_probs(scorer, step, targets, root_candidates)
        else:
            columns = targets - step.expand_to_rows(step.children[:, 0])
            target_log_probs = scorer(step).gather(1, (columns * is_active if fixed_shapes else columns)[:, None])[:, 0]
        log_probs[level, path_indices] = (
            target_log_probs.masked_fill(~is_active, 0) if fixed_shapes else target_log_probs
        )
    return log_probs.T.unflatten(0, (query_count, paths_per_query))


def get_leaves(trie: Trie, documents: Tensor) -> tuple[Tensor, Tensor]:
    """Return the leaves [documents, max codes], padded with each document's first leaf, and their mask."""
    offsets = torch.arange(trie.max_codes_per_document, device=documents.device)
    leaf_mask = offsets < trie.code_count[documents, None]
    return trie.leaf[trie.first_code[documents, None] + offsets * leaf_mask], leaf_mask


def _compute_sampled_log_probs(scorer: Scorer, step: Step, targets: Tensor, candidates: Tensor) -> Tensor:
    """Return log p(target) at the root, with the normalizer estimated from the sampled negatives."""
    scores = scorer(replace(step, children=candidates[None], child_mask=candidates[None] > 0))  # [rows, candidates]
    is_target = candidates == targets[:, None]
    target_scores = scores.gather(1, is_target.byte().argmax(1, keepdim=True))[:, 0]
    # In-batch documents are excluded: they are not a uniform sample, and would penalize popular documents.
    negative_scores = scores[:, -_NEGATIVE_COUNT:].masked_fill(is_target[:, -_NEGATIVE_COUNT:], -torch.inf)
    log_negative_mass = negative_scores.logsumexp(1) + log(step.children.shape[1] / _NEGATIVE_COUNT)
    return target_scores - torch.logaddexp(target_scores, log_negative_mass)
