"""Balanced assignment of points to codebook entries by the Sinkhorn algorithm."""

import torch
from torch import Tensor

# Epsilon is relative to the largest cost. It is halved after each stage, because a small one alone converges slowly.
_INITIAL_EPSILON, _STAGE_COUNT, _ITERATIONS_PER_STAGE = 0.16, 7, 10


def assign_balanced(distances: Tensor, groups: Tensor) -> Tensor:
    """Return an entry [points] for `distances` [points, entries], so that each group uses the entries about evenly.

    `groups` [points] are integer labels. An entry's capacity in a group is the group's size over the entry count, and
    at least 1. It is an upper bound, so the points of a small group keep their nearest entries unless they collide.
    """
    costs = (distances - distances.amin(1, keepdim=True)).double()  # the kernel reaches exp(-400)
    kernel = (-costs / costs.max().clamp(min=1e-30) / _INITIAL_EPSILON).exp()
    _, groups, group_sizes = groups.unique(return_inverse=True, return_counts=True)
    capacities = (group_sizes[:, None] / kernel.shape[1]).clamp(min=1)  # [groups, 1]
    scales = kernel.new_ones(len(capacities), kernel.shape[1])  # [groups, entries]
    for stage in range(_STAGE_COUNT):
        if stage:
            kernel, scales = kernel.square(), scales.square()
        for _ in range(_ITERATIONS_PER_STAGE):
            plan = scales[groups].mul_(kernel)
            loads = torch.zeros_like(scales).index_add_(0, groups, plan.div_(plan.sum(1, keepdim=True)))
            scales.mul_(capacities).div_(loads).clamp_(max=1)
    return (kernel * scales[groups]).argmax(1)
