"""Beam search over term sets, compared with the scores of all permutations."""

import random
from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bmi_plugin.adapters.decoding.beam_search import beam_search
from bmi_plugin.adapters.decoding.term_sets import TermSets, TermTree

SEPARATOR, END, QUERY_COUNT = 7, 8, 2
TERMS = [(), (1,), (1, 2), (1, 2, 1), (2,), (3, 1)]  # some are token prefixes of others
term_set_lists = st.lists(
    st.lists(st.sampled_from(TERMS), max_size=4, unique=True), min_size=1, max_size=7, unique_by=frozenset
)


def score_prefix(query, prefix):
    """A log-probability of the last token that depends on the query and on the order of the earlier tokens."""
    return -3 * random.Random(hash((query, prefix))).random()


def search_term_sets(codes, rows, min_terms, beam, depth):
    term_sets = TermSets(codes, rows, SEPARATOR, END, min_terms)
    tree, prefixes = TermTree(term_sets), [[()]]

    def score_step(step):
        token_ids = term_sets.token_ids[tree.token]
        row_tokens = token_ids[step.expand_to_rows(step.nodes)].tolist()
        pairs = zip(step.parent_rows.tolist(), row_tokens, strict=True)
        prefixes.append([(*prefixes[-1][row], token) if step.level else () for row, token in pairs])
        children = token_ids[step.expand_to_rows(step.children)].tolist()
        rows = zip(step.query_indices.tolist(), prefixes[-1], children, strict=True)
        return torch.tensor([[score_prefix(query, (*prefix, token)) for token in row] for query, prefix, row in rows])

    return beam_search(score_step, tree, QUERY_COUNT, beam, depth).list_hits(depth, merge_codes=False)


def rank_exhaustively(query, codes, rows, min_terms):
    scores = {}
    for row, code in zip(rows, codes, strict=True):
        for permutation in permutations(code):
            tokens = ()
            for count, term in enumerate(permutation, 1):
                tokens += (*term, SEPARATOR)
                if count >= min_terms and sum(set(permutation[:count]) <= set(other) for other in codes) == 1:
                    break
            else:
                tokens += (END,)
            score = sum(score_prefix(query, tokens[: index + 1]) for index in range(len(tokens)))
            scores[row] = max(score, scores.get(row, score))
    return sorted(scores.items(), key=lambda hit: -hit[1])


@settings(max_examples=40)
@given(term_set_lists, st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 3, 10]))
def test_a_large_beam_equals_the_best_permutations(codes, codes_per_document, min_terms, depth):
    rows = [index // codes_per_document for index in range(len(codes))]
    for query, hits in enumerate(search_term_sets(codes, rows, min_terms, 1000, depth)):
        expected = rank_exhaustively(query, codes, rows, min_terms)[:depth]
        assert [row for row, _ in hits] == [row for row, _ in expected]
        assert dict(hits) == pytest.approx(dict(expected), abs=1e-4)


@settings(max_examples=25)
@given(term_set_lists, st.integers(1, 3), st.integers(1, 4))
def test_a_small_beam_returns_distinct_documents_with_at_most_their_best_scores(codes, min_terms, beam):
    rows = list(range(len(codes)))
    for query, hits in enumerate(search_term_sets(codes, rows, min_terms, beam, 10)):
        best_scores = dict(rank_exhaustively(query, codes, rows, min_terms))
        assert len(dict(hits)) == len(hits) > 0
        assert all(score <= best_scores[row] + 1e-4 for row, score in hits)
