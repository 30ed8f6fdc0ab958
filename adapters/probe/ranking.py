"""The ranking objective, which makes the leaf vectors of different branches comparable.

The likelihood normalizes over siblings, so it gives a high probability to the best leaf of a wrong branch too.
"""

import numpy as np
import torch
from torch import Tensor

from bmi_plugin.adapters.decoding.step import Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.probe.node_vectors import LOGIT_SCALE, NodeVectors
from bmi_plugin.adapters.sampling.stream import SampleStream
from bmi_plugin.runtime.device import to_device
from bmi_plugin.training.batches import Batch

_MAX_NEGATIVE_COUNT = 512


def compute_ranking_loss(
    node_vectors: NodeVectors, trie: Trie, features: Tensor, stream: SampleStream, batch: Batch
) -> Tensor:
    """Return the cross-entropy of each sample's leaf among the leaves of the batch's other documents.

    `features` [samples, dimension] belongs to the batch's local samples.
    """
    positions = np.r_[batch.local_indices, batch.global_indices[:_MAX_NEGATIVE_COUNT]]
    rows = to_device(stream.pool.rows[stream.get_pool_indices(positions)], features.device)
    sizes = [len(features), len(rows) - len(features)]
    target_rows, negative_rows = rows.split(sizes)
    targets, negatives = node_vectors.get_unit_vectors(trie.leaf[trie.first_code[rows]]).split(sizes)
    target_logits = LOGIT_SCALE * (features * targets).sum(1, keepdim=True)  # [samples, 1]
    negative_logits = (LOGIT_SCALE * features @ negatives.T).float()  # [samples, negatives]
    negative_logits = negative_logits.masked_fill(target_rows[:, None] == negative_rows, -torch.inf)
    return -torch.cat([target_logits, negative_logits], 1).log_softmax(1)[:, 0].mean()


def compute_leaf_penalties(trie: Trie, step: Step, logits: Tensor) -> Tensor:
    """Return the distance of each leaf's logit from the maximum, and 0 for an internal node: [rows, fanout].

    A penalty is never negative, so the score of a prefix still bounds the scores of its codes.
    """
    is_leaf = step.expand_to_rows((trie.child_count[step.children] == 0) & step.child_mask)
    return (LOGIT_SCALE - logits).where(is_leaf, 0)
