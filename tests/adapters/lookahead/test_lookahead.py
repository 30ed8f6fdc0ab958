"""Look-ahead decoding, compared with exhaustive scoring."""

import random

import numpy as np
import pytest
from hypothesis import given, settings

from bmi_plugin import BmiError, Budget, Corpus, Document, Sample, TrainingTask, benchmarks
from bmi_plugin.adapters.baselines.bm25 import Bm25Index
from bmi_plugin.adapters.baselines.retrievers import Bm25
from bmi_plugin.adapters.decoding.ranker import TrieRanker
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.lookahead import add_lookahead, index_words
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.sources.extracted import Passages, Real
from support import WORDS, assert_same_hits, build_docid_table, generate_code_tables

QUERIES = ["w3 w17 w4 w199", "w5", "the", "?"]


class BiasedRanker(TrieRanker):
    """Prefers the first child of each node, for every query."""

    def create_scorer(self, tokens, texts=()):
        return lambda step: step.log_softmax(-0.3 * step.expand_to_rows(step.children))


@pytest.fixture(scope="module")
def encoder(tiny_t5):
    return TextEncoder(EncoderSpec.resolve(tiny_t5))


def build_retriever(label):
    return get_registry().retrievers.build_component(label)


def generate_documents(count):
    rng = random.Random(0)
    return [Document(f"d{row}", " ".join(rng.choices(WORDS[:20], k=rng.randint(3, 9)))) for row in range(count)]


def rank_exhaustively(model, documents, weight):
    """Add the scores of bm25s to the model's log-probability of every document."""
    lexical_rankings = Bm25Index.build(Bm25(), documents).rank(QUERIES, 1, len(documents)).hits
    rankings = zip(model.rank(QUERIES, 1000, len(documents)).hits, map(dict, lexical_rankings), strict=True)
    return [
        sorted(((row, score + weight * bm25_scores.get(row, 0)) for row, score in hits), key=lambda hit: -hit[1])
        for hits, bm25_scores in rankings
    ]


@settings(max_examples=10)
@given(generate_code_tables())
def test_a_large_beam_equals_exhaustive_scoring_on_any_trie(encoder, shape_mode, docids):
    documents = generate_documents(len(docids.doc_ids))
    for end_step in (False, True):
        model = BiasedRanker(encoder, Trie(docids, end_step))
        expected = [hits[:3] for hits in rank_exhaustively(model, documents, 2.5)]
        assert_same_hits(
            add_lookahead(model, index_words(Corpus(documents)), 2.5).rank(QUERIES, 1000, 3).hits, expected
        )


def test_a_beam_of_one_follows_document_words_and_training_queries(encoder):
    documents = [Document(f"d{row}", WORDS[row]) for row in range(8)]
    model = BiasedRanker(encoder, Trie(build_docid_table(list(np.ndindex(2, 2, 2)))))
    index = index_words(Corpus(documents, [Sample("w100", 6)], [Real()]))
    for ranker, expected_rows in ((model, [0, 0]), (add_lookahead(model, index, 1), [7, 6])):
        assert [hits[0][0] for hits in ranker.rank(["w7", "w100"], 1, 1).hits] == expected_rows


def test_the_option_leaves_the_model_unchanged_and_survives_saving(tiny_t5, tmp_path):
    documents, docids = generate_documents(20), build_docid_table(list(np.ndindex(4, 5)))
    task = TrainingTask(Corpus(documents, [], [Passages(count=2)], tiny_t5), docids, 0, Budget(1))
    model = build_retriever(f"nci(encoder={tiny_t5},size=micro)").fit(task)[0]
    retriever = build_retriever(f"nci(encoder={tiny_t5},size=micro,lookahead=2)")
    retriever.fit(task)[0].save(tmp_path)
    ranker = retriever.load(tmp_path, docids)
    assert_same_hits(ranker.rank(QUERIES, 100, 20).hits, rank_exhaustively(model, documents, 2))
    np.testing.assert_allclose(ranker.digit_log_probs(["w1"], [7]), model.digit_log_probs(["w1"], [7]), atol=1e-4)
    (tmp_path / "lookahead.safetensors").write_bytes(b"truncated")
    with pytest.raises(BmiError, match="is damaged"):
        retriever.load(tmp_path, docids)


def test_a_run_is_labelled_and_can_be_continued_and_updated(quick_settings):
    run = benchmarks.run(**quick_settings | {"retriever": "probe(lookahead=50)"})
    assert "lookahead=50" in run.settings["retriever"]
    assert benchmarks.run(continue_from=run.folder, steps=1).measures["Rec@1"] == 1
    updated = benchmarks.update(run.folder, add=[Document("new", "w190 w191")], steps=1)
    (hit,) = updated.search("w191", depth=1)
    assert hit.doc_id == "new"
    assert hit.score > 0  # a log-probability alone is negative


def test_a_length_penalty_is_rejected():
    with pytest.raises(BmiError, match="lookahead requires length_penalty=0"):
        build_retriever("nci(lookahead=1,end_step=true,length_penalty=0.8)")


def test_hf_looks_ahead_along_titles_and_rejects_term_sets(dataset, tiny_t5):
    settings = {"dataset": dataset, "retriever": f"hf(model={tiny_t5},lookahead=50)", "steps": 1}
    assert benchmarks.run(docid="title", beam=1, **settings).search("w141", depth=1, beam=1)[0].doc_id == "d23"
    with pytest.raises(BmiError, match=r"lookahead=50.* cannot decode the term sets"):
        benchmarks.run(docid="terms", **settings)
