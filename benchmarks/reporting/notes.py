"""Sentences about one run, for the terminal, the table captions and the HTML report."""

from bmi_plugin.benchmarks.results.result_file import describe_leak
from bmi_plugin.benchmarks.results.schema import DROPPED_GENERATED_KEY, RunResult, TreeStatistics

_DUPLICATE_FRACTION_TO_WARN = 0.05
_COLLAPSED_USAGE_FRACTION, _COLLISION_FRACTION_TO_WARN = 0.2, 0.1
_EXCLUDED_QUERY_TYPES = {"training_queries_dropped_as_held_out": "training", DROPPED_GENERATED_KEY: "generated"}


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def format_query_count(count: int, query_type: str) -> str:
    return format_count(count, f"{query_type} query", f"{query_type} queries")


def describe_tree(tree: TreeStatistics) -> str:
    lengths = f"{tree.min_depth} to {tree.max_depth}"
    if tree.kind == "terms":  # they form no tree
        text = f"{format_count(tree.codes, 'term set')}: {lengths} terms (mean {tree.mean_depth:.2f})"
    elif tree.kind == "text":
        text = (
            f"{format_count(tree.codes, 'text docid')}: {lengths} words (mean {tree.mean_depth:.2f}), "
            f"{format_count(tree.root_branches, 'distinct first word')}"
        )
    else:
        text = (
            f"{format_count(tree.codes, 'code')}: depth {lengths} (mean {tree.mean_depth:.2f}), "
            f"balance {tree.balance:.2f} over {format_count(tree.root_branches, 'branch', 'branches')}, "
            f"largest leaf {tree.largest_leaf:,}"
        )
    if tree.distinct_vectors is not None:
        text += f", {format_count(tree.distinct_vectors, 'distinct vector')}"
    return text


def describe_collisions(tree: TreeStatistics | None) -> list[str]:
    """Return a sentence if the strategy gave several documents the same docid."""
    if tree is None or not tree.collisions:
        return []
    return [f"Collisions: {tree.collisions:,} of {tree.codes:,} docids equaled another, and were numbered."]


def describe_codebooks(tree: TreeStatistics) -> list[str]:
    """Return a sentence on the usage of each digit's codebook, if the strategy is a quantizer."""
    usages = [f"{usage.used:,} of {usage.size:,} (perplexity {usage.perplexity:.1f})" for usage in tree.codebooks or ()]
    return [f"Codebook entries used, by digit: {', '.join(usages)}."] if usages else []


def describe_collapse(tree: TreeStatistics | None) -> list[str]:
    """Return a warning for duplicate vectors, or else for collapsed codebooks, which duplicates also cause."""
    return _describe_duplicate_vectors(tree) or _describe_collapsed_codebooks(tree)


def _describe_collapsed_codebooks(tree: TreeStatistics | None) -> list[str]:
    if tree is None or not tree.codebooks:
        return []
    # If the earlier digits already separate the documents, a later codebook has nothing left to encode.
    has_many_collisions = (tree.collisions or 0) >= _COLLISION_FRACTION_TO_WARN * tree.codes
    collapses = [
        f"digit {position} has a perplexity of {usage.perplexity:.1f} over {usage.size:,} entries"
        for position, usage in enumerate(tree.codebooks if has_many_collisions else tree.codebooks[:1], 1)
        if usage.perplexity < _COLLAPSED_USAGE_FRACTION * min(usage.size, tree.codes)
    ]
    if not collapses:
        return []
    return [f"Warning: codebook collapse: {', '.join(collapses)}. Such a digit separates few documents."]


def _describe_duplicate_vectors(tree: TreeStatistics | None) -> list[str]:
    """Return a warning if many documents repeat another's vector. A few do in most real collections."""
    if tree is None or tree.distinct_vectors is None or tree.largest_duplicate_group is None:
        return []
    if tree.documents - tree.distinct_vectors < _DUPLICATE_FRACTION_TO_WARN * tree.documents:
        return []
    if tree.distinct_vectors == 1:
        return [f"Warning: all {tree.documents:,} documents have identical vectors, so their codes are arbitrary."]
    return [
        f"Warning: {tree.documents:,} documents have only {tree.distinct_vectors:,} distinct vectors, and up to "
        f"{tree.largest_duplicate_group:,} share one. The digits that separate identical vectors are arbitrary."
    ]


def describe_relevance(result: RunResult) -> list[str]:
    """Return a sentence for each rule of the evaluated split that differs from the default."""
    split = result.settings.split
    rule, sentences = result.relevance[split], []
    if rule.threshold > 1:
        sentences.append(f"In the {split} split, a document is relevant if its label is at least {rule.threshold}.")
    if count := len(rule.self_matches):
        sentences.append(
            f"Excluded from the rankings: the query's own document, for {format_query_count(count, split)}."
        )
    if split == "dev" and (count := result.counts.get("dev_queries_dropped_as_test_queries", 0)):
        sentences.append(f"Not evaluated: {format_query_count(count, split)} with the text of a test query.")
    return sentences


def describe_training_data(result: RunResult) -> list[str]:
    """Return sentences on what was excluded from training, and a warning for held-out queries that were not."""
    if result.settings.queries is None:
        return []
    sentences = []
    if (threshold := result.relevance["train"].threshold) > 1:
        sentences.append(f"Training pairs have a label of at least {threshold}.")
    exclusions = [
        format_query_count(result.counts[key], query_type)
        for key, query_type in _EXCLUDED_QUERY_TYPES.items()
        if result.counts.get(key)
    ]
    if exclusions:
        sentences.append(f"Excluded from training: {' and '.join(exclusions)} with the text of a dev or test query.")
    return sentences + describe_leak(result)
