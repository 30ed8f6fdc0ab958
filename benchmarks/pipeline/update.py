"""Executes `update`: derives a new run from a stored run and a set of changes, without training from scratch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bmi_plugin import BmiError, Budget, Corpus, DocidTable, Ranker, Revision, TrainingTask
from bmi_plugin.benchmarks.datasets.changes import Additions, QueryLog, Removals, read_changes
from bmi_plugin.benchmarks.datasets.collection import Collection
from bmi_plugin.benchmarks.datasets.reader import Reader
from bmi_plugin.benchmarks.datasets.records import Changes
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset_name
from bmi_plugin.benchmarks.evaluation.measures import aggregate_group, parse_measures
from bmi_plugin.benchmarks.pipeline.job import Job
from bmi_plugin.benchmarks.pipeline.model_locations import MODEL_SETTINGS, relocate_models
from bmi_plugin.benchmarks.pipeline.plan import Plan
from bmi_plugin.benchmarks.pipeline.runner import load_run_collection, log_collection
from bmi_plugin.benchmarks.pipeline.stages import Stages, build_docid_table
from bmi_plugin.benchmarks.pipeline.tokenizer_coverage import check_change_coverage
from bmi_plugin.benchmarks.results import files
from bmi_plugin.benchmarks.results.files import CodeChange, QueryResult
from bmi_plugin.benchmarks.results.output_directory import lock_job_directory, stage_files
from bmi_plugin.benchmarks.results.result_file import write_result
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.benchmarks.results.schema import (
    FORMAT_VERSION,
    GroupMeasures,
    JobIdentity,
    RunResult,
    StoredSettings,
    UpdateSummary,
)
from bmi_plugin.benchmarks.settings import UpdateSettings
from bmi_plugin.data.docids import has_changed_branch
from bmi_plugin.interfaces.updated_corpus import UpdatedCorpus
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.history import TrainingHistory


def update_run(
    context: RunContext,
    run: Run,
    change_inputs: tuple[Additions | None, Removals | None, QueryLog | None],
    settings: UpdateSettings,
    dataset: Path | str | None,
    out: Path | None,
) -> Path:
    """Apply `change_inputs` to `run`, and return the directory of the new run: `out`, or a new one in runs/."""
    stored, has_model = run.metadata, run.metadata.command == "run"
    if stored.command not in ("run", "index"):
        raise BmiError(f"{run.folder} was written by `{stored.command}`: only a run or an index can be updated.")
    if out is not None and out.resolve().is_relative_to(run.folder.resolve()):
        raise BmiError(f"An update does not modify {run.folder}: choose an --out outside it.")
    max_unknown = stored.max_unknown if settings.max_unknown is None else settings.max_unknown
    plan = Plan.from_stored_settings(stored.settings, "update", {"max_unknown": max_unknown})
    plan = relocate_models(plan, settings, stored.model_hashes)
    reader = Reader(settings.columns, settings.encoding, inherited_columns=stored.settings.columns)

    old_collection = load_run_collection(context, run, dataset, plan.document_columns)
    with context.timer.measure_stage("data"):
        changes, skipped_counts = read_changes(old_collection, *change_inputs, reader)
        cumulative_changes = run.changes.merge(changes)
        collection = old_collection.original.apply_changes(cumulative_changes)
    with context.timer.measure_stage("load"):
        check_change_coverage(plan, changes, has_model)
    identity = _build_identity(stored, plan, collection, settings, dataset)

    with (
        lock_job_directory(context, out, [run.folder.resolve().name, "updated"], identity.to_dict()) as directory,
        stage_files(context, directory) as staging_directory,
    ):
        log_collection(stored.settings.dataset, collection)
        old_corpus = base_corpus = Stages(old_collection.original, context).get_corpus(plan)
        if old_collection is not old_collection.original:
            old_corpus = UpdatedCorpus(
                base_corpus, old_collection.documents, old_collection.training, old_collection.columns
            )
        corpus = UpdatedCorpus(base_corpus, collection.documents, collection.training, collection.columns)
        revision = Revision(old_corpus, run.docids, *_match_rows(old_collection, collection, changes), settings.margin)
        docids = _update_docids(plan, collection, corpus, revision)
        docids.write(staging_directory / files.DOCIDS_FILE)
        code_changes = _list_code_changes(revision, docids, plan.retriever.uses_docids)
        files.write_update(staging_directory, cumulative_changes, code_changes)

        job = Job(context, plan, identity, collection, corpus, docids, directory, staging_directory, stored)
        if has_model:
            task = TrainingTask(corpus, docids, plan.settings.seed, Budget(settings.steps, settings.minutes))
            ranker, training = job.train_ranker(
                lambda checkpoints: _adapt_ranker(run, plan, replace(task, checkpoints=checkpoints), revision),
                TrainingHistory(),
            )
            evaluation = job.evaluate_queries(ranker, collection.held_out[plan.settings.split])
            job.save_ranker(ranker)
            result = job.build_result(training, evaluation)
        else:
            result = job.build_result()
        reason_counts = Counter(change.reason for change in code_changes)
        result.update = UpdateSummary(
            document_counts={reason: reason_counts[reason] for reason in files.MOVE_REASONS},
            logged_query_count=len(changes.log),
            skipped_counts=dict(skipped_counts),
        )
        if result.measures:
            query_results = files.read_query_results(staging_directory / files.ANSWERS_FILE)
            result.update.measures_by_age = _aggregate_by_age(run, plan, query_results, changes)
        write_result(staging_directory, result)
    return directory


def _build_identity(
    stored: RunResult, plan: Plan, collection: Collection, update: UpdateSettings, dataset: Path | str | None
) -> JobIdentity:
    settings = stored.settings.model_copy()
    settings.dataset = resolve_dataset_name(str(dataset or settings.dataset))
    update_record = update.model_dump(exclude={"max_unknown", *MODEL_SETTINGS}) | {"from": stored.data_hash}
    settings.updates = [*settings.updates, update_record]
    if update.model_fields_set.intersection(MODEL_SETTINGS):
        relocated = StoredSettings.model_validate(plan.describe())
        for name in ("index_encoder", "queries", "retriever", "full_labels"):
            setattr(settings, name, getattr(relocated, name))
    return JobIdentity(
        format_version=FORMAT_VERSION, command=stored.command, settings=settings, data_hash=collection.data_hash
    )


def _match_rows(old: Collection, new: Collection, changes: Changes) -> tuple[list[int | None], list[int]]:
    """Return each document's row in `old`, and the rows in `new` of the retained documents that have logged queries."""
    removed_ids, logged_ids = set(changes.removed), {doc_id for _, doc_id in changes.log}
    old_rows = {doc_id: row for row, doc_id in enumerate(old.documents.ids) if doc_id not in removed_ids}
    logged_rows = [row for row, doc_id in enumerate(new.documents.ids) if doc_id in logged_ids and doc_id in old_rows]
    return [old_rows.get(doc_id) for doc_id in new.documents.ids], logged_rows


def _update_docids(plan: Plan, collection: Collection, corpus: Corpus, revision: Revision) -> DocidTable:
    if not plan.retriever.uses_docids:
        return Stages(collection, corpus.context).get_docids(plan)
    strategy = plan.strategy.bind_context(corpus.context)
    with corpus.context.timer.measure_stage("index"):
        return build_docid_table(strategy, corpus, plan.settings.seed, revision)


def _list_code_changes(revision: Revision, docids: DocidTable, uses_docids: bool) -> list[CodeChange]:
    old_docids = revision.earlier_docids
    retained_rows, logged_rows = set(revision.earlier_rows), set(revision.requeried)
    changes = [
        CodeChange(doc_id, "removed", old_docids.format_docids(row), "")
        for row, doc_id in enumerate(old_docids.doc_ids)
        if row not in retained_rows
    ]
    for row, (doc_id, old_row) in enumerate(zip(docids.doc_ids, revision.earlier_rows, strict=True)):
        if old_row is None:
            changes.append(CodeChange(doc_id, "added", "", docids.format_docids(row)))
        elif uses_docids and (old := old_docids.codes[old_row]) != (new := docids.codes[row]):
            reason = "queries" if row in logged_rows and has_changed_branch(old[0], new[0]) else "split"
            changes.append(CodeChange(doc_id, reason, old_docids.format_docids(old_row), docids.format_docids(row)))
    return changes


def _adapt_ranker(run: Run, plan: Plan, task: TrainingTask, revision: Revision) -> tuple[Ranker, dict[str, Any]]:
    context = task.context
    with context.timer.measure_stage("load"):
        old_ranker = run.load_ranker(context)  # a private copy, because `adapt` modifies it
    with context.timer.measure_stage("train"):
        ranker, statistics = plan.retriever.bind_context(context).adapt(old_ranker, task, revision)
    inherited = {name: value for name, value in run.metadata.training.items() if name in ("start", "encoder")}
    return ranker, inherited | dict(statistics)


def _aggregate_by_age(
    old_run: Run, plan: Plan, query_results: Sequence[QueryResult], changes: Changes
) -> dict[str, GroupMeasures]:
    """Aggregate the queries for which an added document is relevant, the others, and the others before the update."""
    measures = parse_measures(plan.settings.measures, plan.settings.depth)
    previous_results = old_run.answers if old_run.measures else []
    added_ids = {document.doc_id for document in changes.added}
    old_query_ids = {result.query_id for result in query_results if added_ids.isdisjoint(result.relevant)}
    groups = {
        "new": [result.measures for result in query_results if result.query_id not in old_query_ids],
        "old": [result.measures for result in query_results if result.query_id in old_query_ids],
        "old_before": [result.measures for result in previous_results if result.query_id in old_query_ids],
    }
    return {name: aggregate_group(scores, measures) for name, scores in groups.items()}
