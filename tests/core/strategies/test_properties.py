"""Property tests of the built-in strategies."""

from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bmi_plugin import DocidTable, Document, Sample
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.testing import MadeUpCorpus
from property_support import IDS, TEXTS
from support import build_strategy

PHRASES = st.lists(st.sampled_from(["a", "b", "tide", "東京", "é", "0"]), max_size=5).map(" ".join)
FILE_STRATEGIES = {"codes", "embeddings"}


@st.composite
def generate_corpora(draw):
    texts = draw(st.dictionaries(IDS, PHRASES | TEXTS, min_size=1, max_size=25))
    queries = draw(st.lists(st.builds(Sample, PHRASES, st.integers(0, len(texts) - 1)), max_size=20))
    return MadeUpCorpus([Document(doc_id, text) for doc_id, text in texts.items()], queries)


@pytest.mark.parametrize("name", sorted(get_registry().strategies.classes.keys() - FILE_STRATEGIES))
@settings(max_examples=25)
@given(generate_corpora(), st.integers(2, 6), st.integers(1, 6), st.integers(0, 2**32 - 1))
def test_any_corpus_gets_valid_codes(name, corpus, k, c, seed):
    has_tree_options = "k" in get_registry().strategies.get_class(name).model_fields
    strategy = build_strategy(f"{name}(k={k},c={c})" if has_tree_options else name)
    table = DocidTable.from_assignments(corpus.documents.ids, strategy.assign(corpus, seed), name, strategy.docid_kind)
    codes = [code for _, code in table.rows()]
    assert all(code and all(type(digit) is int and digit >= 0 for digit in code) for code in codes)
    assert not any(other[: len(code)] == code for code, other in permutations(codes, 2))
