import math

import numpy as np
import pytest
import torch

from bmi_plugin import BmiError
from bmi_plugin.adapters.decoding.likelihood import compute_document_log_probs
from bmi_plugin.adapters.nci import head, output_cache
from bmi_plugin.adapters.nci.config import MODEL_SIZES
from bmi_plugin.adapters.nci.consistency import compute_consistency_loss, crop_text
from bmi_plugin.adapters.nci.model import NciModel
from bmi_plugin.adapters.nci.retriever import Nci
from bmi_plugin.benchmarks import run
from bmi_plugin.benchmarks.performance.reference_nci import ReferenceNci
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.tokenization import TokenBatch
from support import assert_same_weights, build_docid_table, write_tiny_model

DOCIDS = build_docid_table([(0, 0, 0), (0, 0, 7), (0, 2), (3,), (5, 2, 0), (5, 2, 1), (5, 2, 7), (0, 1, 1), (0, 1, 0)])
QUERIES = ["w1 w2 w3 w4 w5", "w6", "w7 w8", "w9 w9 w9", "w1", "w10 w11"]
VARIANTS = [{}, {"pawa": False}, {"end_step": True, "length_penalty": 0.8}]


def build_model(encoder, docids=DOCIDS, **overrides):
    torch.manual_seed(0)
    config = Nci(**{"size": "tiny", "encoder": encoder, "warm_start": False, "init": "random", **overrides})
    return config, NciModel(config, TextEncoder(config.get_encoder_spec()), docids)


def tokenize_texts(model, texts):
    return TokenBatch.pad(model.encoder.tokenize(texts), "cpu")


@pytest.mark.parametrize("use_grid", [False, True], ids=["dynamic shapes", "fixed shapes"])
@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
def test_scores_and_gradients_equal_those_of_the_reference_model(tiny_t5, overrides, use_grid):
    config, model = build_model(tiny_t5, **overrides)
    reference, rows = ReferenceNci(model, config, DOCIDS), [1, 3, 6, 1, 2, 8]
    tokens = tokenize_texts(model, QUERIES)
    actual = compute_document_log_probs(model.create_scorer(tokens), model.trie, torch.tensor(rows), None, use_grid)
    expected = reference.compute_log_probs(tokens, rows)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = [
        dict(zip(names, torch.autograd.grad(scores.sum(), weights), strict=True)) for scores in (actual, expected)
    ]
    assert any("pawa" in name for name in names) == config.pawa
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("cache_fraction", [0, 0.1], ids=["no cache", "cache"])
@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
@torch.no_grad()
def test_search_equals_exhaustive_reference_scoring(tiny_t5, overrides, cache_fraction, shape_mode, monkeypatch):
    monkeypatch.setattr(head, "_CACHE_MEMORY_FRACTION", cache_fraction)
    monkeypatch.setattr(head, "_DEDUPLICATION_THRESHOLD", 1)
    monkeypatch.setattr(output_cache, "_FILL_CHUNK_SIZE", 1)
    config, model = build_model(tiny_t5, **overrides)
    reference = ReferenceNci(model, config, DOCIDS)
    model.rank(QUERIES, beam=1, depth=1)  # fills only some entries of the output caches
    for text, hits in zip(QUERIES[:3], model.rank(QUERIES[:3], beam=50, depth=50).hits, strict=True):
        expected = {
            row: reference.compute_log_probs(tokenize_texts(model, [text]), [row]).item()
            / len(code) ** config.length_penalty
            for row, code in enumerate(reference.codes)
        }
        assert dict(hits) == pytest.approx(expected, abs=1e-4)
        assert [row for row, _ in hits] == sorted(expected, key=expected.get, reverse=True)


def test_an_identity_initialization_passes_the_mean_encoder_state_to_the_output(tiny_bert):
    _, model = build_model(tiny_bert, init="identity", size="micro")
    tokens, history = tokenize_texts(model, QUERIES), []
    compute_document_log_probs(model.build_scorer(model.encode_queries(tokens), history), model.trie, torch.arange(6))
    means = model.encoder.pool(model.encoder(tokens), tokens)
    assert torch.cosine_similarity(history[0].states[:, : means.shape[1]], means).min() > 0.8


def test_training_mode_clears_the_output_caches(tiny_t5):
    _, model = build_model(tiny_t5)
    previous_hits = model.rank(QUERIES, 50, 50).hits
    model.train()
    torch.nn.init.zeros_(model.head.pawa.position_projections["1"].weight)
    assert model.rank(QUERIES, 50, 50).hits != previous_hits


@pytest.mark.parametrize("size", MODEL_SIZES)
def test_every_size_gives_normalized_probabilities_with_a_bert_encoder(tiny_bert, size):
    _, model = build_model(tiny_bert, size=size)
    assert sum(math.exp(score) for _, score in model.rank(["w1"], 50, 50).hits[0]) == pytest.approx(1, abs=1e-4)


def test_a_position_with_a_large_vocabulary_has_no_pawa(tiny_t5):
    _, model = build_model(tiny_t5, build_docid_table([(row % 2, row) for row in range(600)]))
    assert model.head.pawa is None
    assert len(model.rank(["w1"], 600, 600).hits[0]) == 600


@pytest.mark.full
def test_with_a_warm_start_the_decoder_affects_scores_only_after_training(quick_settings):
    def train_and_score(retriever, steps):
        trained = run(**quick_settings | {"retriever": retriever, "steps": steps, "docid": "bmi(k=3,c=3)"})
        return trained, {hit.doc_id: hit.score for hit in trained.search("w1 w8", depth=24)}

    assert train_and_score("nci(size=tiny)", 0)[1] == pytest.approx(
        train_and_score("nci(size=tiny,decoder=false)", 0)[1], abs=1e-5
    )
    trained, with_pawa = train_and_score("nci(size=tiny)", 5)
    trained.ranker.head.pawa = None
    assert {hit.doc_id: hit.score for hit in trained.search("w1 w8", depth=24)} != pytest.approx(with_pawa, abs=1e-4)


def test_the_warm_start_also_works_with_an_end_step(quick_settings):
    settings = quick_settings | {"docid": "bmi(k=3,c=3)", "retriever": "nci(size=tiny,end_step=true)", "steps": 0}
    assert run(**settings).measures["Rec@1"] > 0.7


@pytest.mark.full
def test_a_random_decoder_learns_a_small_corpus(quick_settings):
    settings = quick_settings | {
        "docid": "random(k=5,c=5)",
        "retriever": "nci(size=tiny,warm_start=false,batch=32,encoder_rate=3e-3)",
    }
    assert run(**settings | {"steps": 0}).measures["Rec@1"] < 0.25
    assert run(**settings | {"steps": 120}).measures["Rec@1"] > 0.9


def test_consistency_loss_has_the_expected_value():
    # After scaling by 4 ** -0.5, a state's dot product is 1 with its positive and 0 with both negatives.
    states = torch.tensor([[2.0, 0, 0, 0], [0, 2, 0, 0], [2, 0, 0, 0], [0, 2, 0, 0]])
    assert compute_consistency_loss([(states, None)]).item() == pytest.approx(-math.log(math.e / (math.e + 2)))
    padded, active_mask = states[[0, 1, 0, 2, 3, 0]], torch.tensor([True, True, False] * 2)
    assert compute_consistency_loss([(padded, active_mask)]) == pytest.approx(
        compute_consistency_loss([(states, None)])
    )


def test_a_crop_is_at_least_half_of_the_text():
    rng = np.random.default_rng(0)
    crops = {crop_text("abcdefgh", rng) for _ in range(200)}
    assert crops == {"abcdefgh"[start:end] for start in range(8) for end in range(start + 4, 9)}


@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
def test_digit_probabilities_sum_to_one_over_the_codes_in_the_trie(tiny_t5, overrides):
    config, model = build_model(tiny_t5, **overrides)
    count = len(DOCIDS.rows())
    log_probs = model.digit_log_probs(["w1 w2"] * count, range(count))
    for length in (1, 2, 3):
        prefix_log_probs = {
            code[:length]: sum(log_probs[index][:length]) for index, (_, code) in enumerate(DOCIDS.rows())
        }
        assert sum(map(math.exp, prefix_log_probs.values())) == pytest.approx(1, abs=1e-5)
    if not config.end_step:
        search_scores = dict(model.rank(["w1 w2"], 50, 50).hits[0])
        assert dict(enumerate(map(sum, log_probs))) == pytest.approx(search_scores, abs=1e-4)


@pytest.mark.full
def test_dsi_is_nci_without_pawa(quick_settings):
    settings = quick_settings | {"docid": "bmi(k=3,c=3)", "size": "tiny"}
    dsi_run, nci_run = (run(**settings | {"retriever": name}) for name in ("dsi", "nci(pawa=false)"))
    assert dsi_run.ranker.head.pawa is None
    assert_same_weights(dsi_run.folder, nci_run.folder)


def test_layers_keeps_the_encoders_first_layers_and_half_as_many_in_the_decoder(quick_settings, tmp_path):
    encoder = write_tiny_model(tmp_path / "deep", "t5", layers=4)
    settings = quick_settings | {"retriever": "nci(warm_start=false)", "encoder": encoder, "steps": 0}
    full, truncated = (run(**settings, size=size).ranker for size in ("tiny(layers=4)", "tiny(layers=2)"))
    assert [len(model.encoder.model.encoder.block) for model in (full, truncated)] == [4, 2]
    assert [len(model.decoder.layers) for model in (full, truncated)] == [2, 1]
    truncated_state = truncated.encoder.state_dict()
    torch.testing.assert_close(truncated_state, {key: full.encoder.state_dict()[key] for key in truncated_state})
    with pytest.raises(BmiError, match="has only 4"):
        run(**settings, size="tiny(layers=5)")
