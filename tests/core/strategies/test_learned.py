"""The strategy rqvae, and its balanced assignment."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score
from torch import nn

from bmi_plugin.clustering import rqvae
from bmi_plugin.clustering.sinkhorn import assign_balanced
from bmi_plugin.data.sequences import EmbeddedSource
from support import VectorCorpus, build_strategy

VECTORS = np.random.default_rng(0).normal(size=(120, 6)).astype("f")


@pytest.fixture(autouse=True)
def small_autoencoder(monkeypatch):
    monkeypatch.setattr(rqvae, "_HIDDEN_SIZES", (32,))


def assign_codes(options, vectors=VECTORS, seed=0):
    return build_strategy(f"rqvae({options})").assign(VectorCorpus(vectors), seed)


def test_digits_encode_coarse_then_fine_structure_far_from_the_origin():
    coarse, fine = np.arange(64) % 2, np.arange(64) // 2 % 2
    codes = assign_codes("digits=2,bits=1,steps=20", 1000 + np.c_[fine, 10 * coarse] + VECTORS[:64, :2] / 100)
    assert adjusted_rand_score(coarse, [code[0] for code in codes]) == 1
    assert adjusted_rand_score(2 * coarse + fine, [2 * first + second for first, second in codes]) == 1


def test_codes_depend_only_on_the_seed_and_the_global_state_is_restored():
    initial_thread_count, results = torch.get_num_threads(), []
    for thread_count in (2, initial_thread_count):
        torch.set_num_threads(thread_count)
        state = torch.manual_seed(len(results)).get_state()
        results.append(assign_codes("bits=3,steps=10"))
        assert torch.get_rng_state().equal(state)
        assert torch.get_num_threads() == thread_count
    assert results[0] == results[1] != assign_codes("bits=3,steps=10", seed=1)


def test_mean_query_embeddings_can_be_quantized():
    corpus = VectorCorpus(VECTORS[::-1], [EmbeddedSource("real", np.arange(120), VECTORS)])
    assert build_strategy("rqvae(steps=2,on=queries)").assign(corpus, 0) == assign_codes("steps=2")


def test_rows_outside_the_training_sample_are_encoded_in_blocks(monkeypatch):
    monkeypatch.setattr(rqvae, "_MAX_TRAINING_ROWS", 50)
    expected = assign_codes("bits=2,steps=1")
    monkeypatch.setattr(rqvae, "_BLOCK_SIZE", 7)
    assert assign_codes("bits=2,steps=1") == expected
    assert len(expected) == 120


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(1, 3), st.sampled_from([1, 8]), st.booleans())
def test_any_tiny_collection_gets_digits_in_range(points, digit_count, bits, balanced):
    codes = assign_codes(f"digits={digit_count},bits={bits},balanced={balanced},steps=3", np.c_[points])
    assert np.shape(codes) == (len(points), digit_count)
    assert 0 <= np.min(codes) <= np.max(codes) < min(2**bits, len(points))


def test_the_loss_and_its_gradients_equal_those_of_a_loop_over_codebooks():
    torch.manual_seed(0)
    batch = torch.from_numpy(VECTORS)
    model = rqvae.RqVae(batch, 3, 5, 4, balanced=False)
    nn.init.normal_(model.codebooks)
    actual = rqvae.compute_loss(model.decoder, batch, *model.quantize_latents(model.encoder(batch))[1:])

    latents = residuals = model.encoder(batch)
    expected = 0
    for codebook in model.codebooks:
        entries = codebook[(residuals[:, None] - codebook).square().sum(2).argmin(1)]
        expected += ((entries - residuals.detach()) ** 2 + 0.25 * (residuals - entries.detach()) ** 2).mean() / 3
        residuals = residuals - entries.detach()
    expected += (model.decoder(latents - residuals.detach()) - batch).square().mean()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected)))


def test_dead_entries_are_restarted(monkeypatch):
    def initialize_far_from_the_data(model, latents, seed):
        model.codebooks.data[:, 1:] = 100

    monkeypatch.setattr(rqvae.RqVae, "initialize_codebooks", initialize_far_from_the_data)
    assert {code[0] for code in assign_codes("digits=1,bits=2,steps=20")} == {0, 1, 2, 3}


def test_balancing_removes_most_collisions():
    nearest, balanced = (assign_codes(f"digits=2,bits=4,steps=6,balanced={value}") for value in (False, True))
    assert 120 - len(set(balanced)) < (120 - len(set(nearest))) / 3


@pytest.mark.parametrize(("point_count", "capacity"), [(3, 1), (6, 1), (24, 4)])
def test_sinkhorn_approximates_the_optimal_assignment_of_each_group(point_count, capacity):
    generator = torch.Generator().manual_seed(0)
    distances = torch.rand(2 * point_count, 6, generator=generator) + torch.arange(6) / 10
    groups = torch.tensor([7, 3]).repeat(point_count)
    entries = assign_balanced(distances, groups)
    expected = torch.zeros_like(entries)
    for group in (7, 3):
        columns = linear_sum_assignment(distances[groups == group].repeat_interleave(capacity, 1))[1]
        expected[groups == group] = torch.from_numpy(columns // capacity)
    assert (entries == expected).float().mean() >= 0.9 > (distances.argmin(1) == expected).float().mean()
