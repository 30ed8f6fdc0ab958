"""The built-in strategies and hierarchical k-means."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from bmi_plugin import BmiError, Corpus, Document, Sample
from bmi_plugin.benchmarks.performance.clustering import (
    cluster_recursively,
    cluster_with_scikit_learn,
    compute_squared_errors,
)
from bmi_plugin.benchmarks.performance.synthetic import generate_clustered_vectors
from bmi_plugin.clustering import kmeans
from bmi_plugin.clustering.hierarchical import hierarchical_kmeans
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.sources.extracted import Openings, Passages, Real
from support import WORDS, build_docid_table

STRATEGIES = ["atomic", "naive", "random", "lsh", "hkm", "bmi", "bmi-kl", "bmi-multi", "rq", "pq"]


def assign_codes(name, corpus, seed=0):
    return list(get_registry().strategies.build_component(name).assign(corpus, seed))


def create_documents(texts):
    return [Document(f"d{row}", text) for row, text in enumerate(texts)]


def assert_unique_and_prefix_free(codes):
    prefixes = {code[:length] for code in codes for length in range(len(code))}
    assert len(set(codes)) == len(codes)
    assert not prefixes & set(codes)


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize(
    "texts",
    [["w1 w2 w3"] * 1000, [""] * 40, ["w1"], ["", "w1", "w1", "w2 w3"] * 20],
    ids=["identical", "empty", "one", "mixed"],
)
def test_codes_are_valid_and_shallow_on_degenerate_corpora(name, texts, tiny_t5):
    codes = assign_codes(name, Corpus(create_documents(texts), [], [Real(), Passages(count=2)], tiny_t5))
    assert len(codes) == len(texts)
    table = build_docid_table(codes)
    assert table.collision_count == 0 or name in ("rq", "pq")
    codes = [code for _, code in table.rows()]
    assert_unique_and_prefix_free(codes)
    assert max(map(len, codes)) <= 5


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60), st.integers(2, 5), st.integers(1, 5))
def test_any_points_give_valid_codes_within_k_and_c(points, k, c):
    codes = hierarchical_kmeans(np.array(points, dtype=np.float32)[:, None], k, c, seed=0)
    assert_unique_and_prefix_free(codes)
    assert all(digit < k for code in codes for digit in code[:-1])
    assert all(code[-1] < max(k, c) for code in codes)


@pytest.mark.parametrize("offset", [0, 1000])
def test_the_squared_error_matches_scikit_learn(offset):
    vectors = generate_clustered_vectors(6000, 32)
    actual = compute_squared_errors(vectors, hierarchical_kmeans(vectors + offset, 30, 30, seed=0))
    expected = compute_squared_errors(vectors, cluster_recursively(vectors, cluster_with_scikit_learn))
    assert len(actual) == 2
    assert actual == pytest.approx(expected, rel=0.02)


def test_codes_do_not_depend_on_the_thread_count(monkeypatch):
    vectors = generate_clustered_vectors(20_000, 8)
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(kmeans, "get_thread_count", lambda count=thread_count: count)
        results.append(hierarchical_kmeans(vectors, 10, 30, seed=0))
    assert results[0] == results[1] != hierarchical_kmeans(vectors, 10, 30, seed=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_vector_is_rejected(value):
    with pytest.raises(ValueError, match="not finite"):
        hierarchical_kmeans(np.array([[0.0], [value], [1.0]]), 2, 2, seed=0)


def test_a_k_above_the_candidate_limit_uses_faiss_initialization(monkeypatch):
    monkeypatch.setattr(kmeans, "_MAX_CANDIDATES", 8)
    assert len({code[0] for code in hierarchical_kmeans(generate_clustered_vectors(500, 8), 20, 500, seed=0)}) == 20


def test_a_single_document_leaf_gets_no_last_digit_and_the_root_is_always_split():
    codes = hierarchical_kmeans(np.array([[0.0], [0.1], [0.2], [9.0]]), k=2, leaf_size=30, seed=0)
    group = codes[0][0]
    assert codes == [(group, 0), (group, 1), (group, 2), (1 - group,)]


@pytest.mark.parametrize("name", ["atomic", "naive", "random"])
def test_random_codes_are_independent_of_row_order(name):
    documents = create_documents([""] * 500)
    codes = assign_codes(name, Corpus(documents, index_encoder="no model is needed"))
    assert assign_codes(name, Corpus(documents[::-1])) == codes[::-1]
    assert assign_codes(name, Corpus(documents), seed=1) != codes
    assert abs(np.corrcoef(range(500), [code[0] for code in codes])[0, 1]) < 0.15


def test_random_splits_evenly_and_naive_pads_its_digits():
    corpus = Corpus(create_documents([""] * 120))
    assert set(Counter(code[0] for code in assign_codes("random(k=4,c=5)", corpus)).values()) == {30}
    assert sorted(assign_codes("naive", corpus)) == [tuple(map(int, f"{number:03}")) for number in range(120)]


def test_bmi_groups_by_query_and_hkm_by_text(tiny_t5):
    rng = random.Random(0)
    topic, intent = [row % 4 for row in range(64)], [row // 16 for row in range(64)]

    def sample_text(start):
        return " ".join(rng.sample(WORDS[start : start + 7], 6))

    documents = create_documents([sample_text(10 * label) for label in topic])
    queries = [Sample(sample_text(100 + 10 * intent[row]), row) for row in range(64) for _ in range(3)]
    corpus = Corpus(documents, queries, [Real()], tiny_t5)
    by_query, by_text = ([code[0] for code in assign_codes(name, corpus)] for name in ("bmi(k=4)", "hkm(k=4)"))
    assert adjusted_rand_score(intent, by_query) == adjusted_rand_score(topic, by_text) == 1
    assert adjusted_rand_score(topic, by_query) < 0.1


def test_lsh_gives_similar_texts_similar_hashes(tiny_t5):
    texts = [" ".join([*WORDS[20 * (row % 2) : 20 * (row % 2) + 19], WORDS[100 + row]]) for row in range(40)]
    codes = assign_codes("lsh(digits=2)", Corpus(create_documents(texts), index_encoder=tiny_t5))
    assert all(digit < 32 for code in codes for digit in code[:2])
    assert not {code[:2] for code in codes[::2]} & {code[:2] for code in codes[1::2]}
    assert build_docid_table(codes).shape()["root_branches"] < 16


def test_the_mean_is_unweighted_and_a_document_without_samples_uses_its_text(tiny_t5):
    documents = create_documents(["w1 w2", "w3 w4", "w5"])
    queries = [Sample("w7", 0), Sample("w8 w9", 0), Sample("w10", 1)]
    means = Corpus(documents, queries, [Real(), Openings()], tiny_t5).mean_query_embeddings()
    embeddings = Corpus(create_documents(["w7", "w8 w9", "w10", "w5"]), index_encoder=tiny_t5).document_embeddings()
    np.testing.assert_allclose(means, [(embeddings[0] + embeddings[1]) / 2, embeddings[2], embeddings[3]], atol=1e-5)


def test_bmi_can_average_a_subset_of_the_sources(tiny_t5):
    documents = create_documents([" ".join(WORDS[row : row + 9]) for row in range(30)])
    queries = [Sample(WORDS[100 + row % 7], row) for row in range(30)]
    both_sources, real_only = (
        Corpus(documents, queries, sources, tiny_t5) for sources in ([Real(), Passages()], [Real()])
    )
    assert (
        assign_codes("bmi(k=4,sources=real)", both_sources)
        == assign_codes("bmi(k=4)", real_only)
        != assign_codes("bmi(k=4)", both_sources)
    )
    assert assign_codes("bmi(k=4,sources=Passages+real)", both_sources) == assign_codes("bmi(k=4)", both_sources)
    with pytest.raises(BmiError, match="'passages', but --queries has only real"):
        assign_codes("bmi(sources=passages)", real_only)
