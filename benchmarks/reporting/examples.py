"""Example documents and queries for the report: the docid trees and the pairwise comparisons."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bmi_plugin.benchmarks.datasets.collection import sample_evenly
from bmi_plugin.benchmarks.reporting.leaderboard import Leaderboard, System
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.data.docids import DocidTable

# These limits keep the page at a few megabytes for any collection size.
_MAX_NODES_PER_PAGE = 40_000
_MAX_NODES_PER_TREE = 4000
_MAX_CHILDREN = 100
_MAX_QUERY_CHARACTERS = 300
_SAMPLES_PER_NODE = 3
_MAX_QUERY_EXAMPLES = 8
_MAX_LABEL_CHARACTERS = 500

_TreePath = tuple[int | str, ...]


class QueryExample(NamedTuple):
    query: str
    relevant_text: str
    ranks: tuple[str, str]
    """The ranks of the winner and of the loser, each with one entry per seed."""
    loser_top_hit: str


class PairwiseComparison(NamedTuple):
    winner: str
    loser: str
    win_count: int
    examples: list[QueryExample]


def compare_with_baseline(system: System, texts: Mapping[str, str]) -> list[PairwiseComparison]:
    """Return the queries where `system` gains most on its baseline in reciprocal rank, then those where it loses most.

    `texts` maps document ids to display text.
    """
    assert system.baseline is not None
    comparisons = []
    for winner, loser in ((system, system.baseline), (system.baseline, system)):
        margins = (1 / winner.ranks).mean(0) - (1 / loser.ranks).mean(0)
        win_count, examples = int((margins > 1e-9).sum()), []
        for index in np.argsort(-margins, kind="stable")[: min(win_count, _MAX_QUERY_EXAMPLES)]:
            query_result = loser.runs[loser.ranks[:, index].argmax()].answers[index]
            relevant_text = next(texts[doc_id] for doc_id in query_result.relevant if doc_id in texts)
            ranks = _format_ranks(winner.ranks[:, index]), _format_ranks(loser.ranks[:, index])
            examples.append(
                QueryExample(
                    query_result.text[:_MAX_QUERY_CHARACTERS],
                    relevant_text,
                    ranks,
                    texts.get(query_result.best or "", ""),
                )
            )
        comparisons.append(PairwiseComparison(winner.label, loser.label, win_count, examples))
    return comparisons


def build_tree_data(leaderboard: Leaderboard) -> dict[str, Any]:
    """Return the JSON for tree.js: each docid table's tree for the first seed. Nodes index shared lists of texts."""
    systems_by_hash: dict[str, System] = {}
    for system in leaderboard.generative:
        systems_by_hash.setdefault(system.runs[0].metadata.hashes.codes, system)
    node_budget = min(_MAX_NODES_PER_TREE, _MAX_NODES_PER_PAGE // max(1, len(systems_by_hash)))
    document_indices: dict[int, int] = {}
    query_indices: dict[int, int] = {}
    roots = [
        {"label": system.label, "root": _build_tree(system.runs[0], node_budget, document_indices, query_indices)}
        for system in systems_by_hash.values()
    ]
    records, query_results = leaderboard.first.documents, leaderboard.first.answers
    return {
        "trees": roots,
        "documents": [[records[row][field] for field in ("doc_id", "title", "preview")] for row in document_indices],
        "queries": [query_results[index].text[:_MAX_QUERY_CHARACTERS] for index in query_indices],
    }


def _build_tree(
    run: Run, node_budget: int, document_indices: dict[int, int], query_indices: dict[int, int]
) -> dict[str, Any]:
    """Build the tree of `run` breadth-first until `node_budget` is exhausted.

    Sampled rows and queries are added to `document_indices` and `query_indices`, which index the shared lists.
    """
    row_by_doc_id = {doc_id: row for row, doc_id in enumerate(run.docids.doc_ids)}
    separator = "-" if run.docids.kind == "digits" else " "
    queries_by_row = defaultdict(list)
    for index, query_result in enumerate(run.answers):
        for doc_id in query_result.relevant:
            queries_by_row[row_by_doc_id.get(doc_id)].append(index)

    def build_node(prefix: _TreePath, subtree_codes: Sequence[tuple[int, _TreePath]]) -> dict[str, Any]:
        rows = list(dict.fromkeys(row for row, _ in subtree_codes))
        node_queries = list(dict.fromkeys(index for row in rows for index in queries_by_row.get(row, ())))
        return {
            "code": separator.join(map(str, prefix))[:_MAX_LABEL_CHARACTERS],
            "documentCount": len(rows),
            "queryCount": len(node_queries),
            "hitCount": sum(run.answers[index].rank == 1 for index in node_queries),
            "documents": [
                document_indices.setdefault(row, len(document_indices))
                for row in sample_evenly(rows, _SAMPLES_PER_NODE)
            ],
            "queries": [
                [query_indices.setdefault(index, len(query_indices)), run.answers[index].rank]
                for index in sample_evenly(node_queries, _SAMPLES_PER_NODE)
            ],
        }

    root = build_node((), rows := _list_tree_paths(run.docids))
    pending: deque[tuple[dict[str, Any], _TreePath, Sequence[tuple[int, _TreePath]]]] = deque([(root, (), rows)])
    while pending:
        parent, prefix, subtree_codes = pending.popleft()
        codes_by_prefix = defaultdict(list)
        for row, code in subtree_codes:
            if len(code) > len(prefix):
                codes_by_prefix[code[: len(prefix) + 1]].append((row, code))
        child_prefixes = sorted(codes_by_prefix)[:_MAX_CHILDREN] if node_budget > 0 else []
        node_budget -= len(child_prefixes)
        parent |= {
            "children": [build_node(child_prefix, codes_by_prefix[child_prefix]) for child_prefix in child_prefixes],
            "hiddenCount": len(codes_by_prefix) - len(child_prefixes),
        }
        pending += [
            (child_node, child_prefix, codes_by_prefix[child_prefix])
            for child_node, child_prefix in zip(parent["children"], child_prefixes, strict=True)
        ]
    return root


def _list_tree_paths(docids: DocidTable) -> Sequence[tuple[int, _TreePath]]:
    """Return (document row, digits or words) for each code. A term set has no order, so it is a single node."""
    if docids.texts is None:
        return docids.rows()
    return [
        (row, words if docids.kind == "text" else (" ".join(words),))
        for row, texts in enumerate(docids.texts)
        for words in texts
    ]


def get_document_texts(run: Run) -> Mapping[str, str]:
    """Return the title and preview of each document in `run`, by document id."""
    return {record["doc_id"]: f"{record['title'] or record['doc_id']}: {record['preview']}" for record in run.documents}


def _format_ranks(ranks: np.ndarray) -> str:
    return ", ".join(f"{rank:.0f}" if np.isfinite(rank) else "miss" for rank in ranks)
