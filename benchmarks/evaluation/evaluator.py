"""Ranks held-out queries with a trained ranker, and computes the quality figures of result.json."""

from collections import ChainMap, Counter
from collections.abc import Sequence, Set
from pathlib import Path

from bmi_plugin import Budget, Corpus, DocidTable, GenerativeRanker, Ranker
from bmi_plugin.benchmarks.datasets.collection import sample_evenly
from bmi_plugin.benchmarks.datasets.records import Query
from bmi_plugin.benchmarks.evaluation.bottleneck import JudgedQuery, compute_bottleneck_curve, count_error_depths
from bmi_plugin.benchmarks.evaluation.chance_test import compare_with_chance
from bmi_plugin.benchmarks.evaluation.measures import (
    Ranking,
    aggregate_by_exposure,
    aggregate_scores,
    parse_measures,
    score_queries,
    score_ranking,
)
from bmi_plugin.benchmarks.results import files
from bmi_plugin.benchmarks.results.files import QueryResult
from bmi_plugin.benchmarks.results.schema import Evaluation
from bmi_plugin.benchmarks.settings import SearchSettings
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.truncation import Truncation

_MAX_SAMPLED_QUERIES, _MAX_SAMPLED_QUERIES_IN_LONG_RUN = 500, 1000
_LONG_RUN_STEPS, _LONG_RUN_MINUTES = 1000, 5
_MONITOR_BEAM = 5
_SAMPLE_DEPTH = 10


def compute_dev_recall(
    context: RunContext,
    ranker: Ranker,
    dev_queries: Sequence[Query],
    docids: DocidTable,
    max_query_count: int = _MAX_SAMPLED_QUERIES,
) -> float:
    """Estimate Rec@1 quickly, from at most `max_query_count` of `dev_queries` and a beam of 5."""
    queries = sample_evenly(dev_queries, max_query_count)
    with context.hide_progress(), context.truncations.capture_records():
        ranking, _ = _rank_queries(context, ranker, docids, queries, _MONITOR_BEAM, depth=1)
    return score_ranking(ranking, queries, parse_measures(depth=1))["Rec@1"]


def choose_dev_query_count(budget: Budget) -> int:
    """Return the maximum number of dev queries for each evaluation during training."""
    is_long = (budget.steps or 0) >= _LONG_RUN_STEPS or (budget.minutes or 0) >= _LONG_RUN_MINUTES
    return _MAX_SAMPLED_QUERIES_IN_LONG_RUN if is_long else _MAX_SAMPLED_QUERIES


def evaluate_ranker(
    context: RunContext,
    ranker: Ranker,
    docids: DocidTable,
    queries: Sequence[Query],
    settings: SearchSettings,
    seen_doc_ids: Set[str],
    directory: Path | None,
) -> Evaluation:
    """Rank and score `queries`. With a `directory`, write run.trec, qrels.trec and answers.jsonl into it."""
    with context.timer.measure_stage("search"):
        ranking, nodes_scored = _rank_queries(context, ranker, docids, queries, settings.beam, settings.depth)
    with context.timer.measure_stage("evaluate"):
        measures = parse_measures(settings.measures, settings.depth)
        scores = score_queries(ranking, queries, measures)
        query_results = [
            _build_query_result(query, ranking[query.query_id], query_scores)
            for query, query_scores in zip(queries, scores, strict=True)
        ]
        if directory is not None:
            files.write_trec(directory, ranking)
            files.write_qrels(directory, {query.query_id: query.labels for query in queries})
            files.write_query_results(directory, query_results)
        relevant_sets = [set(query.relevant) for query in queries]
        evaluation = compare_with_chance(list(ranking.values()), relevant_sets, len(docids.doc_ids))
        evaluation.measures = aggregate_scores(scores, measures)
        evaluation.measures_by_exposure = aggregate_by_exposure(scores, queries, measures, seen_doc_ids)
        evaluation.nodes_scored = float(nodes_scored / len(queries))
        # A model may decode text in tokens of its own, or terms in any order, so digits have no probabilities.
        if isinstance(ranker, GenerativeRanker) and docids.kind == "digits":
            row_by_id = {doc_id: row for row, doc_id in enumerate(docids.doc_ids)}
            judged_queries = [
                JudgedQuery(query.text, [row_by_id[doc_id] for doc_id in query.relevant if doc_id in row_by_id])
                for query in queries
            ]
            top_rows = [None if result.best is None else row_by_id[result.best] for result in query_results]
            with context.truncations.capture_records():  # the search has already counted these queries
                evaluation.bottleneck = compute_bottleneck_curve(docids, judged_queries, ranker)
            evaluation.error_depth_counts = count_error_depths(docids, judged_queries, top_rows)
    return evaluation


def evaluate_on_samples(context: RunContext, ranker: Ranker, corpus: Corpus) -> Evaluation:
    """Run only the chance test, on training samples. It is the fallback for a dataset without held-out queries."""
    rows = corpus.get_sample_rows()
    if not (indexes := sample_evenly(range(len(rows)), _MAX_SAMPLED_QUERIES)):
        return Evaluation()
    with context.timer.measure_stage("evaluate"), context.hide_progress(), context.truncations.capture_records():
        rankings = ranker.rank([corpus.get_sample_text(index) for index in indexes], _SAMPLE_DEPTH, _SAMPLE_DEPTH)
    ranked_rows = [[row for row, _ in hits] for hits in rankings.hits]
    return compare_with_chance(ranked_rows, [{int(rows[index])} for index in indexes], len(corpus.documents))


def _rank_queries(
    context: RunContext, ranker: Ranker, docids: DocidTable, queries: Sequence[Query], beam: int, depth: int
) -> tuple[Ranking, int]:
    """Return the ranking and the number of scored nodes. Each process ranks one shard of `queries`."""
    processes = context.processes
    shard = queries[processes.rank :: processes.world_size]
    shard_ranking: dict[str, list[str]] = {}
    nodes_scored, truncated_by_limit = 0, Counter[str]()
    for is_self_match in (False, True):
        if not (group := [query for query in shard if query.is_self_match == is_self_match]):
            continue
        extra_slots = int(is_self_match)  # the excluded document can occupy a slot in the beam and in the ranking
        with context.truncations.capture_records() as truncations:
            rankings = ranker.rank([query.text for query in group], beam + extra_slots, depth + extra_slots)
        for query, hits in zip(group, rankings.hits, strict=True):
            doc_ids = [docids.doc_ids[row] for row, _ in hits]
            if is_self_match:
                doc_ids = [doc_id for doc_id in doc_ids if doc_id != query.query_id][:depth]
            shard_ranking[query.query_id] = doc_ids
        nodes_scored += rankings.nodes_scored
        truncated_by_limit.update({truncation.limit: truncation.truncated_count for truncation in truncations})
    shard_results = processes.all_gather((shard_ranking, nodes_scored, truncated_by_limit))
    shard_rankings, node_counts, truncated_counts = zip(*shard_results, strict=True)
    for limit, truncated_count in sum(truncated_counts, Counter[str]()).items():
        context.truncations.add_records(Truncation("evaluated queries", limit, truncated_count, len(queries)))
    merged_ranking = ChainMap(*shard_rankings)
    return {query.query_id: merged_ranking[query.query_id] for query in queries}, sum(node_counts)


def _build_query_result(query: Query, doc_ids: Sequence[str], scores: dict[str, float]) -> QueryResult:
    relevant = set(query.relevant)
    rank = next((rank for rank, doc_id in enumerate(doc_ids, 1) if doc_id in relevant), None)
    return QueryResult(query.query_id, query.text, query.relevant, doc_ids[0] if doc_ids else None, rank, scores)
