"""Executes `export`: writes the docids and training files of a run or an index for another code base."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bmi_plugin import BmiError, Corpus, Document, Export, Format, Sample
from bmi_plugin.benchmarks.datasets.collection import Collection
from bmi_plugin.benchmarks.datasets.records import normalize_query
from bmi_plugin.benchmarks.pipeline.plan import get_sample_seed
from bmi_plugin.benchmarks.pipeline.runner import load_run_collection
from bmi_plugin.benchmarks.results.files import DOCIDS_FILE
from bmi_plugin.benchmarks.results.output_directory import lock_job_directory, stage_files
from bmi_plugin.benchmarks.results.result_file import write_result
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.benchmarks.results.schema import FORMAT_VERSION, ExportOrigin, StoredExport
from bmi_plugin.benchmarks.settings import ExportSettings
from bmi_plugin.data.docids import KIND_DESCRIPTIONS
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.option_syntax import split_list
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.truncation import describe_truncations

_REQUIRED_SOURCES = ("passages", "openings")  # they need no model, and a code base may require their files


class ExportResult(NamedTuple):
    """The output directory of an export, and the relative paths of its files."""

    folder: Path
    files: list[str]
    notes: list[str]
    """Messages for the user, such as the flags to train with."""


def export_run(
    context: RunContext,
    run: Run,
    settings: ExportSettings,
    dataset: Path | str | None,
    recode_directory: Path | None,
    out: Path | None,
) -> ExportResult:
    """Write `run` in `settings.format`, or copy the files of `recode_directory` with the run's codes."""
    stored = run.metadata
    if stored.command not in ("run", "index") or stored.settings.docid is None:
        raise BmiError(f"{run.folder} has no docids: export a directory that `index` or a generative `run` wrote.")
    export_format = get_registry().formats.build_component(settings.format).bind_context(context)
    export_format.check()
    _check_docid_kind(export_format, run)
    export_format.check_codes(run.docids)
    if recode_directory is not None and out is not None and out.resolve() == recode_directory.resolve():
        raise BmiError(f"--recode does not modify {recode_directory}: choose another --out.")
    recode_path = None if recode_directory is None else str(recode_directory.resolve())
    result = StoredExport(
        format_version=FORMAT_VERSION,
        command="export",
        settings=settings.model_dump() | {"format": str(export_format), "recode": recode_path},
        origin=ExportOrigin(data_hash=stored.data_hash, codes_hash=stored.hashes.codes, settings=stored.settings),
    )
    name_parts = run.folder.resolve().name, export_format.name
    with (
        lock_job_directory(context, out, name_parts, result.to_dict()) as output_directory,
        stage_files(context, output_directory) as staging_directory,
    ):
        collection = load_run_collection(context, run, dataset)
        if recode_directory is None:
            export, notes = _build_export(context, run, collection, settings)
            notes += export_format.write(export, staging_directory)
        else:
            _reject_leaked_queries(export_format, recode_directory, collection)
            notes = export_format.recode(recode_directory, run.docids, staging_directory)
        if collection.training != collection.training_history or stored.has_leak:
            notes.append(f"Warning: {run.folder} was built with dev or test queries, which may affect its docids.")
        result.notes = notes + describe_truncations(context.truncations.records)
        paths = [path for path in staging_directory.rglob("*") if path.is_file()]
        result.files = sorted(path.relative_to(staging_directory).as_posix() for path in paths)
        write_result(staging_directory, result)
    return ExportResult(output_directory, result.files, result.notes)


def _check_docid_kind(export_format: Format, run: Run) -> None:
    if (kind := run.docids.kind) not in export_format.docid_kinds:
        names = [other.name for other in get_registry().formats.classes.values() if kind in other.docid_kinds]
        alternative = f"Use --format {' or '.join(names)}, or read" if names else "Read"
        raise BmiError(
            f"The format {export_format.name} cannot represent {KIND_DESCRIPTIONS[kind]}. "
            f"{alternative} them from {run.folder / DOCIDS_FILE}."
        )


def _reject_leaked_queries(export_format: Format, recode_directory: Path, collection: Collection) -> None:
    held_out, training = (
        set(map(normalize_query, export_format.real_queries(recode_directory, is_held_out)))
        for is_held_out in (True, False)
    )
    if leaked := (held_out - training) & {normalize_query(sample.text) for sample in collection.training_history}:
        raise BmiError(
            f"The index had {len(leaked):,} of the evaluation queries in {recode_directory} as training queries, "
            f"such as {min(leaked)!r:.60}. Use the same splits in the dataset, and index it again."
        )


def _build_export(
    context: RunContext, run: Run, collection: Collection, settings: ExportSettings
) -> tuple[Export, list[str]]:
    """Return the export and its notes."""
    catalog, stored_settings = get_registry().sources, run.metadata.settings
    labels = split_list(settings.queries or stored_settings.full_labels.queries or "")
    sources = [catalog.build_component(label) for label in labels]
    source_names = {source.name for source in sources}
    sources += [catalog.build_component(name) for name in _REQUIRED_SOURCES if name not in source_names]
    seed = get_sample_seed(stored_settings)
    generated: list[Sample] = []
    passages: list[Sample] = []
    opening_by_row: dict[int, str] = {}
    for source in sources:
        source.check()
        if source.name == "real":  # `Export.real` always has the training queries
            continue
        filtered_source = collection.leak_filter.wrap_source(source.bind_context(context))
        corpus = Corpus(collection.documents, collection.training, [filtered_source], seed=seed, context=context)
        samples = _normalize_samples(corpus.samples())
        if source.name == "openings":
            opening_by_row |= {row: text for text, row in samples}
        elif source.quotes_documents:
            passages += samples
        else:
            generated += samples
    documents = [
        Document(doc_id, _collapse_whitespace(text), _collapse_whitespace(title))
        for doc_id, text, title in collection.documents
    ]
    row_by_id = {document.doc_id: row for row, document in enumerate(documents)}
    openings = [
        Sample(opening_by_row.get(row) or _collapse_whitespace(doc_id), row) for doc_id, row in row_by_id.items()
    ]

    queries = collection.held_out[settings.split]
    held_out = [
        (query.query_id, Sample(text, row_by_id[doc_id]))
        for query in queries
        if (text := _collapse_whitespace(query.text))
        for doc_id in query.relevant
        if doc_id in row_by_id
    ]
    answerable_count = len({query_id for query_id, _ in held_out})
    notes = [
        f"{len(collection.training):,} real and {len(generated):,} generated queries, and {len(passages):,} passages. "
        f"For evaluation, {len(held_out):,} rows from {answerable_count:,} of the {len(queries):,} "
        f"{settings.split} queries."
    ]
    if dropped_hashes := collection.leak_filter.get_dropped_hashes(sources, seed):
        notes.append(f"Generated queries dropped as held out: {len(dropped_hashes):,}.")
    if self_match_count := sum(query.is_self_match for query in queries):
        notes.append(f"{self_match_count:,} of those queries are also documents: exclude each from its own ranking.")
    if not generated:
        notes.append("For generated queries too, give --queries real,generated,passages.")
    real = _normalize_samples(collection.training)
    return Export(run.docids, documents, real, generated, passages, openings, held_out), notes


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())


def _normalize_samples(samples: Iterable[Sample]) -> list[Sample]:
    """Put each text on one line, and drop the empty ones."""
    return [Sample(line, row) for text, row in samples if (line := _collapse_whitespace(text))]
