"""TIGER's RQ-VAE: an autoencoder whose latent vector is quantized by one codebook for each digit."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bmi_plugin.clustering.kmeans import cluster_groups
from bmi_plugin.clustering.sinkhorn import assign_balanced
from bmi_plugin.data.docids import Code
from bmi_plugin.runtime.device import use_seed, use_single_thread
from bmi_plugin.runtime.progress import UpdateProgress
from bmi_plugin.storage.arrays import read_rows, split_range

_HIDDEN_SIZES = (512, 256, 128)
_LEARNING_RATE, _COMMITMENT_WEIGHT = 1e-3, 0.25
_BATCH_SIZE, _MAX_TRAINING_ROWS, _BLOCK_SIZE = 256, 2**15, 2**12
_SAMPLES_PER_ENTRY = 64  # an entry is dead if it is unused for this many times the codebook size in samples


def learn_codes(
    vectors: np.ndarray,
    *,
    digit_count: int,
    bits: int,
    latent_size: int,
    steps: int,
    balanced: bool,
    seed: int,
    update_progress: UpdateProgress = lambda completed, status="": None,
) -> list[Code]:
    """Train an RQ-VAE on a sample of `vectors`, and return a code for each row. Codes can collide."""
    # Training amplifies rounding errors, and those depend on the thread count.
    with use_seed(seed), use_single_thread():
        sample = torch.from_numpy(read_rows(vectors, torch.randperm(len(vectors))[:_MAX_TRAINING_ROWS].numpy())).float()
        model = RqVae(sample, digit_count, min(2**bits, len(sample)), latent_size, balanced)
        train_rqvae(model, sample, steps, seed, update_progress)
        return list(map(tuple, model.assign_digits(model.encode_in_blocks(vectors)).tolist()))


class RqVae(nn.Module):
    """An RQ-VAE for vectors that are distributed like `sample`. With `balanced`, Sinkhorn assigns the last digit."""

    def __init__(self, sample: Tensor, digit_count: int, entry_count: int, latent_size: int, balanced: bool) -> None:
        super().__init__()
        self.balanced = balanced
        # Without standardization, the mean of anisotropic embeddings dominates the loss, and the codebooks collapse.
        self.mean = sample.mean(0)
        self.scale = sample.var(0, correction=0).mean().sqrt().clamp(min=1e-12)
        sizes = (sample.shape[1], *_HIDDEN_SIZES, latent_size)
        self.encoder, self.decoder = _create_mlp(sizes), _create_mlp(sizes[::-1])
        self.codebooks = nn.Parameter(torch.zeros(digit_count, entry_count, latent_size))

    def standardize_vectors(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) / self.scale

    @torch.no_grad()
    def encode_in_blocks(self, vectors: np.ndarray) -> Tensor:
        """Map `vectors` [rows, dimension] to [rows, latent size]."""
        blocks = (torch.from_numpy(read_rows(vectors, rows)).float() for rows in split_range(len(vectors), _BLOCK_SIZE))
        return torch.cat([self.encoder(self.standardize_vectors(block)) for block in blocks])

    @torch.no_grad()
    def initialize_codebooks(self, latents: Tensor, seed: int) -> None:
        """Set each codebook to the k-means centroids of the residuals that the previous codebooks leave."""
        for codebook in self.codebooks:
            (labels,) = map(
                torch.tensor, cluster_groups(latents.numpy(), [np.arange(len(latents))], len(codebook), seed)
            )
            codebook.scatter_reduce_(0, labels[:, None].expand_as(latents), latents, "mean", include_self=False)
            latents = latents - codebook[labels]

    @torch.no_grad()
    def assign_digits(self, latents: Tensor) -> Tensor:
        """Return [rows, digits]. Balancing spreads the rows with a common prefix, or a training batch, over entries."""
        digits = torch.zeros(len(latents), len(self.codebooks), dtype=torch.int64)
        residuals = latents.clone()
        for position, codebook in enumerate(self.codebooks):
            is_balanced = self.balanced and position == len(self.codebooks) - 1
            groups = torch.zeros(len(latents), dtype=torch.int64)
            if is_balanced and not self.training:
                groups = digits.unique(dim=0, return_inverse=True)[1]
            for rows in groups.argsort(stable=True).split(_BLOCK_SIZE):
                distances = torch.cdist(residuals[rows], codebook).square()  # [rows, entries]
                digits[rows, position] = (
                    assign_balanced(distances, groups[rows]) if is_balanced else distances.argmin(1)
                )
            residuals -= codebook[digits[:, position]]
        return digits

    def quantize_latents(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the digits [rows, digits], and their residuals and entries, both [rows, digits, latent size]."""
        digits = self.assign_digits(latents)
        entries = self.codebooks[torch.arange(len(self.codebooks)), digits]
        return digits, latents[:, None] - (entries.cumsum(1) - entries).detach(), entries


def train_rqvae(model: RqVae, sample: Tensor, steps: int, seed: int, update_progress: UpdateProgress) -> None:
    """Train `model` on `sample` [rows, dimension], without quantization for the first half of `steps`."""
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    digit_count, entry_count, _ = model.codebooks.shape
    # k-means on the latents of an untrained encoder gives first digits that are harder to predict from a query.
    warmup_steps, restart_interval = steps // 2, ceil(_SAMPLES_PER_ENTRY * entry_count / _BATCH_SIZE)
    is_unused = torch.ones(digit_count, entry_count, dtype=torch.bool)
    for step in range(steps):
        if step == warmup_steps:
            model.initialize_codebooks(model.encode_in_blocks(sample.numpy()), seed)
        batch = model.standardize_vectors(sample[torch.randperm(len(sample))[:_BATCH_SIZE]])
        latents = model.encoder(batch)
        if step < warmup_steps:
            loss = functional.mse_loss(model.decoder(latents), batch)
        else:
            digits, residuals, entries = model.quantize_latents(latents)
            loss = compute_loss(model.decoder, batch, residuals, entries)
            is_unused.scatter_(1, digits.T, False)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step >= warmup_steps and (step + 1 - warmup_steps) % restart_interval == 0:
            _restart_entries(model.codebooks, is_unused, residuals)
            is_unused.fill_(True)
        update_progress(step + 1)
    model.eval()


def compute_loss(decoder: nn.Module, batch: Tensor, residuals: Tensor, entries: Tensor) -> Tensor:
    """Return the sum of the reconstruction, codebook and commitment losses, for the output of `quantize_latents`."""
    latents = residuals[:, 0]
    quantized = latents + (entries.sum(1) - latents).detach()  # the straight-through estimator
    return (
        functional.mse_loss(decoder(quantized), batch)
        + functional.mse_loss(entries, residuals.detach())
        + _COMMITMENT_WEIGHT * functional.mse_loss(residuals, entries.detach())
    )


@torch.no_grad()
def _restart_entries(codebooks: Tensor, is_dead: Tensor, residuals: Tensor) -> None:
    """Move each dead entry, which would never get a gradient again, to a random residual of its position."""
    positions, entries = is_dead.nonzero().unbind(1)
    codebooks[positions, entries] = residuals[torch.randint(len(residuals), positions.shape), positions]


def _create_mlp(sizes: Sequence[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        layers += [linear := nn.Linear(input_size, output_size), nn.ReLU()]
        nn.init.xavier_normal_(linear.weight)
        nn.init.zeros_(linear.bias)
    return nn.Sequential(*layers[:-1])
