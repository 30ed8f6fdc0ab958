import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import normalize
from torch.nn import functional

from bmi_plugin.adapters.nci.model import NciModel
from bmi_plugin.adapters.nci.retriever import Nci
from bmi_plugin.adapters.probe.ranking import compute_ranking_loss
from bmi_plugin.adapters.probe.synthetic_queries import QuerySynthesizer
from bmi_plugin.adapters.probe.training import FrozenSamples
from bmi_plugin.adapters.sampling.pool import SamplePool
from bmi_plugin.adapters.sampling.stream import SampleStream
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.storage.arrays import RaggedArray
from bmi_plugin.training.batches import Batch
from support import build_docid_table

CODES = [(0, 0, 0), (0, 0, 1), (0, 1), (1,), (2, 0), (2, 1)]


def build_model(encoder, **options):
    torch.manual_seed(0)
    config = Nci(size="micro", encoder=encoder, **options)
    model = NciModel(config, TextEncoder(config.get_encoder_spec()), build_docid_table(CODES))
    torch.nn.init.normal_(model.node_vectors.vectors)
    return model


def build_pool(rows):
    return SamplePool.from_tokens(rows, RaggedArray(np.ones(len(rows), np.int32), np.ones(len(rows), np.int64)))


@pytest.mark.parametrize("decoder", [True, False])
@torch.no_grad()
def test_a_score_is_the_log_probability_minus_the_leaf_penalty(tiny_bert, decoder, shape_mode):
    model, query = build_model(tiny_bert, decoder=decoder), "w1 w2 w3"
    log_probs = torch.tensor(model.digit_log_probs([query] * 6, range(6))).sum(1)
    assert log_probs.exp().sum() == pytest.approx(1, abs=1e-4)
    features = model.encode_queries(TokenBatch.pad(model.encoder.tokenize([query]), "cpu")).features
    expected = log_probs + 20 * (torch.cosine_similarity(features, model.node_vectors.vectors[model.trie.leaf]) - 1)
    assert dict(model.rank([query], 50, 50).hits[0]) == pytest.approx(dict(enumerate(expected.tolist())), abs=1e-3)
    assert [row for row, _ in model.rank([query], 50, 2).hits[0]] == expected.topk(2).indices.tolist()
    unranked_hits = build_model(tiny_bert, decoder=decoder, ranking=False).rank([query], 50, 50).hits[0]
    assert dict(unranked_hits) == pytest.approx(dict(enumerate(log_probs.tolist())), abs=1e-3)


def test_the_ranking_loss_equals_a_loop_and_does_not_depend_on_the_shards(tiny_bert):
    model, stream = build_model(tiny_bert), SampleStream(build_pool(np.array([0, 0, 1, 3, 5, 5, 5, 2])), 8, [0])
    positions = next(stream.iterate_batches())
    rows = stream.pool.rows[stream.get_pool_indices(positions)]
    features = functional.normalize(torch.randn(8, model.node_vectors.vectors.shape[1]))
    logits = 20 * features @ functional.normalize(model.node_vectors.vectors[model.trie.leaf]).T
    expected = torch.stack(
        [logits[index, [row, *rows[rows != row]]].log_softmax(0)[0] for index, row in enumerate(rows)]
    )
    for shard in (positions, positions[1::2]):
        loss = compute_ranking_loss(model.node_vectors, model.trie, features[shard], stream, Batch(shard, positions))
        torch.testing.assert_close(loss, -expected[shard].mean())


def test_the_synthesizer_fits_the_least_squares_slope_and_reproduces_its_queries():
    rng = np.random.default_rng(0)
    documents, rows = rng.normal(size=(30, 8)), rng.integers(30, size=200)
    queries = normalize(normalize(documents)[rows] + rng.normal(0.5, 0.3, (200, 8)))
    synthesizer = QuerySynthesizer.fit(documents, queries, rows)
    design = np.c_[normalize(documents)[rows].ravel(), np.tile(np.eye(8), (200, 1))]  # an intercept for each dimension
    assert synthesizer.slope == pytest.approx(LinearRegression().fit(design, queries.ravel()).coef_[0])
    np.testing.assert_allclose(synthesizer.draw_embeddings(rows, np.arange(200, 400)), queries, atol=1e-9)


def test_only_the_given_share_of_spans_gets_synthetic_embeddings(monkeypatch):
    pool = build_pool(np.zeros(400, np.int64))
    pool.sampler_indices[100:] = 0
    monkeypatch.setattr(SamplePool, "draw_token_ids", lambda self, indices, rng: self.token_ids[indices])
    stream, synthesizer = SampleStream(pool, 400, [0]), QuerySynthesizer(np.ones((1, 1)), 1.0, np.zeros((1, 1)))
    positions = next(stream.iterate_batches())
    samples = FrozenSamples(None, pool, np.zeros((400, 1)), None, synthesizer, 0.75)
    is_synthetic = samples.get_embeddings(stream, Batch(positions, positions))[:, 0] == 1
    is_query = stream.get_pool_indices(positions) < 100
    assert not is_synthetic[is_query].any()
    assert is_synthetic[~is_query].mean() == pytest.approx(0.75, abs=0.05)
