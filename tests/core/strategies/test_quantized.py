"""The strategies rq and pq."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from bmi_plugin.data.sequences import EmbeddedSource
from support import VectorCorpus, build_docid_table, build_strategy


def test_rq_encodes_coarse_then_fine_structure_and_pq_one_subvector_per_digit():
    coarse, fine = np.arange(64) % 2, np.arange(64) // 2 % 2
    corpus = VectorCorpus(np.c_[fine, 10 * coarse] + np.random.default_rng(0).normal(0, 0.01, (64, 2)))
    for name, expected_labels in (("rq", (coarse, fine)), ("pq", (fine, coarse))):
        codes = build_strategy(f"{name}(digits=2,bits=1)").assign(corpus, 0)
        for position, expected in enumerate(expected_labels):
            assert adjusted_rand_score(expected, [code[position] for code in codes]) == 1
        assert sorted(code[2] for _, code in build_docid_table(codes).rows()) == sorted([*range(16)] * 4)


@pytest.mark.parametrize("name", ["rq", "pq"])
def test_quantizers_depend_on_the_seed_and_accept_mean_query_embeddings(name):
    texts, queries = np.random.default_rng(0).normal(size=(2, 100, 7))
    corpus = VectorCorpus(texts, [EmbeddedSource("real", np.arange(100), queries.astype("f"))])
    codes = build_strategy(f"{name}(bits=3,on=queries)").assign(corpus, 1)
    assert codes == build_strategy(f"{name}(bits=3)").assign(VectorCorpus(queries), 1)
    assert codes != build_strategy(f"{name}(bits=3)").assign(VectorCorpus(queries), 2)


def test_rq_spreads_high_dimensional_residuals_over_its_codebooks():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(16, 128)).repeat(25, 0) + rng.normal(size=(400, 128)) * rng.uniform(0.5, 1.5, (400, 1))
    codes = np.array(build_strategy("rq(bits=4)").assign(VectorCorpus(vectors), 0))
    assert max(np.bincount(digits).max() for digits in codes.T) < 150  # 262 with plain k-means
