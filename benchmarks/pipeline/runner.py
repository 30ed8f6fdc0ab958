"""Executes `run`, `index` and `evaluate`, from the dataset to result.json. Start reading at `run_plan`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bmi_plugin import BmiError
from bmi_plugin.benchmarks.datasets.collection import Collection, read_collection
from bmi_plugin.benchmarks.datasets.records import Query
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset
from bmi_plugin.benchmarks.evaluation.evaluator import evaluate_ranker
from bmi_plugin.benchmarks.evaluation.measures import parse_measures, validate_labels
from bmi_plugin.benchmarks.pipeline.job import Job
from bmi_plugin.benchmarks.pipeline.plan import Plan, check_components, check_early_stopping
from bmi_plugin.benchmarks.pipeline.provenance import (
    build_identity,
    describe_costs,
    describe_data,
    describe_environment,
    get_relevance_rules,
    hash_inputs,
)
from bmi_plugin.benchmarks.pipeline.reproduction import OriginalRun, describe_relevance_changes
from bmi_plugin.benchmarks.pipeline.stages import Stages
from bmi_plugin.benchmarks.pipeline.tokenizer_coverage import check_tokenizer_coverage
from bmi_plugin.benchmarks.results.files import DOCIDS_FILE
from bmi_plugin.benchmarks.results.output_directory import lock_job_directory, stage_files
from bmi_plugin.benchmarks.results.ownership import check_output_directory
from bmi_plugin.benchmarks.results.result_file import write_result
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.benchmarks.results.schema import (
    DROPPED_GENERATED_KEY,
    FORMAT_VERSION,
    LEAK_COUNT_KEY,
    Command,
    IndexDescription,
    JobIdentity,
    RunResult,
    TrainingSummary,
)
from bmi_plugin.benchmarks.settings import SearchSettings
from bmi_plugin.options import drop_none_values
from bmi_plugin.runtime.context import RunContext

logger = logging.getLogger(__name__)


def run_plan(context: RunContext, plan: Plan, out: Path | None, original: OriginalRun | None = None) -> Path:
    """Execute `run`, and return its directory: `out`, or a new one in runs/. `original` is the run being repeated."""
    plan.check_docid_kind()
    parse_measures(plan.settings.measures, plan.settings.depth)
    with _prepare_job(context, plan, "run", out) as (plan, stages, output_directory):
        if original is not None:
            settings = build_identity(plan, "run").settings
            if differences := original.list_differences(settings, stages.collection, describe_environment(context)):
                logger.info(f"Differences from {original.path}: {'; '.join(differences)}.")
        write_run(plan, stages, output_directory, original=original)
    return output_directory


@contextmanager
def _prepare_job(
    context: RunContext, plan: Plan, command: Command, out: Path | None
) -> Iterator[tuple[Plan, Stages, Path]]:
    """Lock the output directory, read the dataset and validate the plan. The fastest checks come first."""
    settings, is_training = plan.settings, command == "run"
    with context.timer.measure_stage("data"):
        dataset_source = resolve_dataset(
            settings.dataset, settings.train_dataset, settings.columns, settings.encoding, progress=context.progress
        )
    has_queries = bool(dataset_source.splits)
    if not has_queries and (is_training or plan.strategy.uses_embeddings):
        plan = plan.use_fallback_sources()
    name_parts = plan.get_name_parts() if is_training else [Path(settings.dataset).name, str(plan.strategy), "index"]
    with lock_job_directory(context, out, name_parts, build_identity(plan, command).to_dict()) as output_directory:
        with context.timer.measure_stage("load"):
            check_components([plan], is_training)
        with context.timer.measure_stage("data"):
            collection = read_collection(
                dataset_source, settings.max_docs, settings.subset_seed, column_names=plan.document_columns
            )
        check_output_directory(output_directory, build_identity(plan, command, collection).to_dict())
        if is_training:
            check_early_stopping([plan], len(collection.held_out["dev"]))
        log_collection(settings.dataset, collection)
        if not has_queries and plan.uses_samples:
            source_names = " and ".join(source.name for source in plan.sources if source.name != "real")
            logger.info(f"With no queries there is nothing to evaluate. Training uses {source_names or 'no'} samples.")
        with context.timer.measure_stage("load"):
            check_tokenizer_coverage([plan], collection, is_training)
        yield plan, Stages(collection, context), output_directory


def write_run(plan: Plan, stages: Stages, out: Path, original: OriginalRun | None = None) -> None:
    """Index, train and evaluate a validated `plan`, and write the files into `out`, which the caller has locked."""
    collection = stages.collection
    queries = get_evaluation_queries(collection, plan.settings)
    with _start_job(plan, "run", stages, out) as job:
        ranker, training = job.train_ranker(
            lambda checkpoints: stages.train_ranker(plan, job.docids, job.measure_dev_recall, checkpoints),
            job.create_history(),
        )
        evaluation = job.evaluate_queries(ranker, queries)
        job.save_ranker(ranker)
        result = job.build_result(training, evaluation)
        result.input_hashes = hash_inputs(plan, job.corpus)
        if original is not None:
            result.reproduction = original.summarize_reproduction(result, collection)
        write_result(job.staging_directory, result)


def get_evaluation_queries(collection: Collection, settings: SearchSettings) -> Sequence[Query]:
    """Return the queries that a run evaluates. Raises `BmiError` if a measure does not support their labels."""
    queries = (
        collection.get_queries(settings.split) if collection.has_test_split else collection.held_out[settings.split]
    )
    validate_labels(queries, parse_measures(settings.measures, settings.depth))
    return queries


@contextmanager
def _start_job(plan: Plan, command: Command, stages: Stages, output_directory: Path) -> Iterator[Job]:
    """Assign and stage the docids. The staged files move into `output_directory` if the block succeeds."""
    context, collection = stages.context, stages.collection
    with stage_files(context, output_directory) as staging_directory:
        docids = stages.get_docids(plan)
        docids.write(staging_directory / DOCIDS_FILE)
        identity = build_identity(plan, command, collection)
        yield Job(
            context, plan, identity, collection, stages.get_corpus(plan), docids, output_directory, staging_directory
        )


def index_plan(context: RunContext, plan: Plan, out: Path | None) -> Path:
    """Execute `index`, and return its directory: `out`, or a new one in runs/."""
    with (
        _prepare_job(context, plan, "index", out) as (plan, stages, output_directory),
        _start_job(plan, "index", stages, output_directory) as job,
    ):
        write_result(job.staging_directory, job.build_result())
    return output_directory


def evaluate_run(
    context: RunContext, run: Run, overrides: Mapping[str, Any], dataset: Path | str | None, out: Path | None
) -> dict[str, Any]:
    """Evaluate `run` with overridden `SearchSettings`, and return the content of result.json.

    `dataset` is the new location of a dataset that has moved. Files are written only if `out` is set.
    """
    stored = run.metadata
    defaults = stored.settings.model_dump(include={"beam", "depth", "measures"})
    settings = SearchSettings.build(defaults | drop_none_values(overrides), "evaluate")
    parse_measures(settings.measures, settings.depth)
    identity = JobIdentity(
        format_version=FORMAT_VERSION,
        command="evaluate",
        evaluated_run=str(run.folder.resolve()),
        settings=stored.settings.model_copy(update=settings.model_dump()),
    )
    with ExitStack() as stack:
        if out is not None:
            stack.enter_context(lock_job_directory(context, out, (), identity.to_dict()))
        with context.timer.measure_stage("load"):
            ranker = run.load_ranker(context)
        collection = load_run_collection(context, run, dataset)
        queries = collection.get_queries(settings.split)
        run.warn_of_unknown_tokens(ranker, [query.text for query in queries])
        data = describe_data(collection, run.docids)
        if DROPPED_GENERATED_KEY in stored.counts:  # the query sources are not sampled again
            data.counts[DROPPED_GENERATED_KEY] = stored.counts[DROPPED_GENERATED_KEY]
        identity.data_hash = collection.data_hash
        staging_directory = None
        if out is not None:
            check_output_directory(out, identity.to_dict())
            staging_directory = stack.enter_context(stage_files(context, out))
        result = RunResult.from_sections(
            identity,
            evaluate_ranker(context, ranker, run.docids, queries, settings, run.seen_doc_ids, staging_directory),
            TrainingSummary(training=stored.training, resumed_from_step=stored.resumed_from_step),
            IndexDescription(tree=stored.tree),
            data,
            describe_costs(context),
            describe_environment(context),
        )
        if staging_directory is not None:
            write_result(staging_directory, result)
    return result.to_dict()


def load_run_collection(
    context: RunContext, run: Run, dataset: Path | str | None = None, column_names: Sequence[str] = ()
) -> Collection:
    """Read the collection of `run`, with its updates. `dataset` is its new location, if it has moved.

    Raises `BmiError` if the documents or training queries differ: a held-out query might then have been trained on.
    """
    stored, settings = run.metadata, run.metadata.settings
    name, stored_hashes = str(dataset or settings.dataset), stored.hashes.to_dict()
    with context.timer.measure_stage("data"):
        is_version_1 = stored.split_version == 1
        dataset_source = resolve_dataset(
            name, settings.train_dataset, settings.columns, settings.encoding, is_version_1, context.progress
        )
        collection = read_collection(
            dataset_source, settings.max_docs, settings.subset_seed, stored.split_version, column_names
        )
        leak_counts = {
            stored_hashes[split]: stored.counts.get(LEAK_COUNT_KEY.format(split), 0) for split in collection.held_out
        }
        collection = replace(collection, stored_overlaps=leak_counts)
        if settings.updates:
            collection = collection.apply_changes(run.changes)
    for key, description in (("documents", "documents"), ("train", "training queries")):
        if collection.hashes[key] != stored_hashes[key]:
            raise BmiError(f"The {description} of {name} are not those that {run.folder} was trained on.")
    if changes := describe_relevance_changes(stored.relevance, get_relevance_rules(collection)):
        logger.info(f"The stored measures of {run.folder} follow another relevance rule: {'; '.join(changes)}.")
    return collection


def log_collection(name: str, collection: Collection) -> None:
    """Log the sizes of the dataset `name`, and any relevance threshold above 1."""
    dev_count, test_count = len(collection.held_out["dev"]), len(collection.held_out["test"])
    logger.info(
        f"{Path(name).name}: {len(collection.documents):,} documents, "
        f"{len(collection.training):,} training pairs, {dev_count:,} dev and {test_count:,} test queries."
    )
    rules = get_relevance_rules(collection)
    if thresholds := [f"{rule.threshold} in {split}" for split, rule in rules.items() if rule.threshold > 1]:
        logger.info(f"By the collection's official rule, the lowest relevant label is {', '.join(thresholds)}.")
