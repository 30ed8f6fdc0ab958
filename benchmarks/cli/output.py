"""Prints the results of the commands on standard output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box, filesize
from rich.table import Table

from bmi_plugin.benchmarks import performance, reporting
from bmi_plugin.benchmarks.comparison.grid import list_experiments
from bmi_plugin.benchmarks.reporting.notes import (
    describe_codebooks,
    describe_collapse,
    describe_collisions,
    describe_relevance,
    describe_training_data,
    describe_tree,
    format_count,
)
from bmi_plugin.benchmarks.results.files import MOVE_REASONS, MOVED_FILE
from bmi_plugin.benchmarks.settings import SAMPLE_CAVEAT, SAMPLE_DATASET
from bmi_plugin.benchmarks.terminal import create_console, remove_control_characters
from bmi_plugin.option_syntax import format_value
from bmi_plugin.runtime.timer import format_duration
from bmi_plugin.runtime.truncation import describe_truncations

if TYPE_CHECKING:
    from bmi_plugin.benchmarks.pipeline.cache_maintenance import CacheStatus
    from bmi_plugin.benchmarks.reporting.publish import Comparison
    from bmi_plugin.benchmarks.results.run import Hit, Run
    from bmi_plugin.benchmarks.results.schema import ReproductionSummary, RunResult
    from bmi_plugin.discovery.registry import Registry
    from bmi_plugin.interfaces.component import Component

_GROUP_LABELS = {"old_before": "old documents, before the update"}
_MIN_PRINTED_SECONDS = 0.5
_EXAMPLE_DOCID_COUNT = 3
_MAX_TITLE_LENGTH, _MAX_SNIPPET_LENGTH = 40, 100


def print_lines(*lines: str) -> None:
    """Print each line literally, without wrapping."""
    console = create_console()
    for line in lines:
        console.print(remove_control_characters(line), soft_wrap=True)


def print_run(run: Run) -> None:
    print_result(run.metadata)
    print_lines(f"Saved in {run.folder}")


def print_index(run: Run) -> None:
    _print_docid_summary(run.metadata)
    if run.metadata.tree and run.metadata.tree.kind != "digits":
        doc_ids = run.docids.doc_ids[:_EXAMPLE_DOCID_COUNT]
        _print_table(
            ["document", "docid"], ([doc_id, run.docids.format_docids(row)] for row, doc_id in enumerate(doc_ids))
        )
    print_lines(f"Saved in {run.folder}")


def print_update(run: Run) -> None:
    print_result(result := run.metadata)
    assert result.update is not None
    added, removed, after_split, after_queries = (result.update.document_counts[reason] for reason in MOVE_REASONS)
    logged = format_count(result.update.logged_query_count, "logged query", "logged queries")
    print_lines(f"Added {format_count(added, 'document')}, removed {removed:,}, and read {logged}.")
    if result.tree and result.tree.kind == "digits":
        print_lines(
            f"Other documents with new codes: {after_split:,} after leaf splits, {after_queries:,} after new queries."
        )
    print_lines(f"Saved in {run.folder}. {MOVED_FILE} lists the changed codes.")


def print_result(result: RunResult) -> None:
    """Print the measures, warnings, tree statistics and durations of a run or an evaluation."""
    settings = result.settings
    if result.measures:
        _print_measures(result)
        print_lines(*describe_relevance(result))
    elif result.command == "run":
        print_lines(f"There are no {settings.split} queries, so there is nothing to evaluate. Try `bmi-bench search`.")
    if result.is_at_chance:
        evidence = f"these {settings.split} queries" if result.measures else "its training samples"
        causes = "It may need more training, or there are" if settings.queries else "There may be"
        print_lines(
            f"Warning: on {evidence} the retriever is not clearly better than chance, which gives "
            f"Rec@1 {result.chance_recall:.3f}. {causes} too few queries for a significant result."
        )
    if result.training.get("converged") is False:
        print_lines("Training had not converged: dev Rec@1 was still rising. A larger budget may improve the measures.")
    print_lines(*describe_training_data(result))
    _print_docid_summary(result)
    if result.reproduction:
        _print_reproduction(result, result.reproduction)
    durations = [
        f"{stage} {format_duration(seconds)}"
        for stage, seconds in result.seconds.items()
        if seconds >= _MIN_PRINTED_SECONDS
    ]
    duration_text = ", ".join(durations) or format_duration(sum(result.seconds.values()))
    print_lines(f"{result.hardware.device}, {result.hardware.precision}: {duration_text}")
    if settings.dataset == SAMPLE_DATASET and result.measures:
        print_lines(SAMPLE_CAVEAT)


def print_comparison(comparison: Comparison) -> None:
    """Print the brief tables, the verdict and any recommendation for each dataset, and then the failed runs."""
    for leaderboard, recommendation in zip(comparison.leaderboards, comparison.recommendations, strict=True):
        for table in filter(None, reporting.build_tables(leaderboard, brief=True).values()):
            print_lines("")
            _print_table(table.header, table.rows, table.numeric)
            print_lines("", table.caption)
        print_lines("", leaderboard.verdict())
        if recommendation:
            print_lines("", recommendation.sentence, *filter(None, [recommendation.command]))
    print_lines(*(f"Failed: {label}: {cause}" for label, cause in comparison.failures), f"Report: {comparison.page}")


def print_hits(hits: Sequence[Hit]) -> None:
    rows = [
        [str(rank), f"{hit.score:.2f}", hit.doc_id, hit.code, _format_snippet(hit)] for rank, hit in enumerate(hits, 1)
    ]
    _print_table(["rank", "score", "document", "code", "text"], rows)


def print_cache(cache: CacheStatus) -> None:
    if cache.freed_bytes:
        print_lines(f"Freed {filesize.decimal(cache.freed_bytes)}.")
    rows = [[category, f"{usage.entries:,}", filesize.decimal(usage.bytes)] for category, usage in cache.held.items()]
    _print_table(["category", "entries", "size"], rows, [False, True, True])
    print_lines("", f"{cache.folder} holds {filesize.decimal(sum(usage.bytes for usage in cache.held.values()))}.")


def print_components(registry: Registry) -> None:
    """Print every component with its options, and the names of the presets and the packaged experiments."""
    for flag, catalog in (
        ("--docid", registry.strategies),
        ("--queries", registry.sources),
        ("--retriever", registry.retrievers),
        ("--format", registry.formats),
    ):
        _print_table([flag, catalog.component_type], _iterate_component_rows(catalog.classes.values()))
        print_lines("")
    print_lines(
        f"--preset: {', '.join(registry.list_presets())}",
        f"compare: {', '.join(list_experiments())}",
        "Write options in parentheses: --docid 'bmi(k=10,c=50)'",
    )


def print_speed(report: performance.SpeedReport) -> None:
    print_lines("{name}, {threads} threads, {device}, {precision}".format(**report["hardware"]))
    _print_table(performance.TABLE_HEADER, map(performance.format_row, report["rows"]))
    print_lines(*(f"Failed: {stage}: {cause}" for stage, cause in report["failures"].items()))


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]], is_numeric: Sequence[bool] = ()) -> None:
    """`is_numeric` marks the columns to align right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, align_right in zip(header, is_numeric or [False] * len(header), strict=True):
        table.add_column(remove_control_characters(name), justify="right" if align_right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(remove_control_characters, row))
    create_console().print(table)


def _print_measures(result: RunResult) -> None:
    settings = result.settings
    initialization = f" ({result.training['start']} start)" if "start" in result.training else ""
    origin = result.split_origins[settings.split]
    if Path(origin).is_absolute():
        origin = "/".join(Path(origin).parts[-2:])
    title = f"{settings.retriever}{initialization} on {origin}"
    print_lines("", f"{settings.docid} with {title}, beam {settings.beam}" if result.tree else title)
    groups = result.measures_by_exposure | (result.update.measures_by_age if result.update else {})
    rows = [("all", sum(group.query_count for group in result.measures_by_exposure.values()), result.measures)]
    rows += [
        (_GROUP_LABELS.get(name, f"{name} documents"), group.query_count, group.measures)
        for name, group in groups.items()
        if group.query_count
    ]
    _print_table(
        [settings.split, "queries", *result.measures],
        ([label, f"{count:,}", *(f"{value:.3f}" for value in measures.values())] for label, count, measures in rows),
        [False, True, *[True] * len(result.measures)],
    )
    print_lines("")


def _print_docid_summary(result: RunResult) -> None:
    print_lines(*describe_truncations(truncation.to_truncation() for truncation in result.truncations))
    if result.tree:
        print_lines(describe_tree(result.tree), *describe_codebooks(result.tree))
        print_lines(*describe_collisions(result.tree), *describe_collapse(result.tree))


def _print_reproduction(result: RunResult, reproduction: ReproductionSummary) -> None:
    differences = list(reproduction.differences)
    if result.settings.minutes is not None:
        differences.append("the step count and the learning rates, which depend on elapsed time under --minutes")
    summary = "the settings, data, code, versions and hardware are the same"
    if differences:
        summary = f"these differ: {'; '.join(differences)}"
    print_lines(f"Compared with {reproduction.original_path}, {summary}.")
    if reproduction.original_measures != result.measures:
        measures = ", ".join(f"{name} {value:.3f}" for name, value in reproduction.original_measures.items())
        print_lines(f"Its measures were {measures or 'none'}.")
    elif result.measures:
        print_lines("The measures are the same.")


def _format_snippet(hit: Hit) -> str:
    """A long title is truncated, because passages often share a title and differ only in their text."""
    title = hit.title
    if len(title) > _MAX_TITLE_LENGTH and hit.preview:
        title = f"{title[: _MAX_TITLE_LENGTH - 3]}..."
    return f"{title}: {hit.preview}".removeprefix(": ")[:_MAX_SNIPPET_LENGTH]


def _iterate_component_rows(classes: Iterable[type[Component]]) -> Iterator[list[str]]:
    for component_class in classes:
        yield [component_class.name, (component_class.__doc__ or "").strip().partition("\n")[0]]
        for name, field in component_class.model_fields.items():
            default = "" if field.is_required() else format_value(field.default)
            yield [f"  {name}={default}", f"  {field.description or ''}"]
