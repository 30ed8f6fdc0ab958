"""Executes `run --continue-from`: trains the model of a finished run for an additional budget, as a new run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bmi_plugin import BmiError, Ranker, Retriever, TrainingTask
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset_name
from bmi_plugin.benchmarks.evaluation.measures import parse_measures
from bmi_plugin.benchmarks.pipeline.job import Job
from bmi_plugin.benchmarks.pipeline.plan import Plan, check_early_stopping
from bmi_plugin.benchmarks.pipeline.provenance import hash_inputs
from bmi_plugin.benchmarks.pipeline.reproduction import OriginalRun
from bmi_plugin.benchmarks.pipeline.runner import get_evaluation_queries, load_run_collection, log_collection
from bmi_plugin.benchmarks.pipeline.stages import Stages
from bmi_plugin.benchmarks.results.files import DOCIDS_FILE
from bmi_plugin.benchmarks.results.output_directory import lock_job_directory, stage_files
from bmi_plugin.benchmarks.results.result_file import write_result
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.benchmarks.results.schema import FORMAT_VERSION, Continuation, JobIdentity, StoredSettings
from bmi_plugin.benchmarks.settings import BudgetSettings, SearchSettings
from bmi_plugin.options import drop_none_values
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.history import TrainingHistory
from bmi_plugin.storage.hashing import hash_values

_REPLACEABLE_SETTINGS = {"early_stopping", *SearchSettings.model_fields}
_ACCEPTED_SETTINGS = {"dataset", "max_unknown", *BudgetSettings.model_fields, *_REPLACEABLE_SETTINGS}


def continue_run(context: RunContext, run: Run, overrides: Mapping[str, Any], out: Path | None) -> Path:
    """Train `run` for the budget in `overrides`, and return the new run's directory: `out`, or a new one in runs/."""
    stored = run.metadata
    _check_continuable(run, out)
    plan = _build_plan(run, drop_none_values(overrides))
    collection = load_run_collection(context, run, plan.settings.dataset, plan.document_columns)
    for split in collection.held_out:
        if collection.hashes[split] != getattr(stored.hashes, split):
            raise BmiError(f"The {split} queries of {plan.settings.dataset} are not those of {run.folder}.")
    check_early_stopping([plan], len(collection.held_out["dev"]))
    queries = get_evaluation_queries(collection, plan.settings)
    settings = _build_settings(run, plan)
    first_step, earlier_points = settings.continuations[-1].first_step, run.history
    identity = JobIdentity(
        format_version=FORMAT_VERSION, command="run", settings=settings, data_hash=collection.data_hash
    )
    with (
        lock_job_directory(context, out, [run.folder.resolve().name, "continued"], identity.to_dict()) as directory,
        stage_files(context, directory) as staging_directory,
    ):
        log_collection(settings.dataset, collection)
        run.docids.write(staging_directory / DOCIDS_FILE)
        corpus = Stages(collection, context).get_corpus(plan)
        job = Job(context, plan, identity, collection, corpus, run.docids, directory, staging_directory, stored)
        # With the same dev queries, the new points are comparable with the earlier ones.
        query_count = stored.training.get("dev_queries", job.create_history().dev_query_count)
        task = TrainingTask(
            corpus, run.docids, plan.settings.seed, plan.budget, job.measure_dev_recall, first_step=first_step
        )
        ranker, training = job.train_ranker(
            lambda checkpoints: _continue_training(run, plan, replace(task, checkpoints=checkpoints)),
            TrainingHistory(earlier_points, query_count, first_step=0 if earlier_points else first_step),
        )
        evaluation = job.evaluate_queries(ranker, queries)
        job.save_ranker(ranker)
        for stage in ("index", "train"):  # reports show these as the cost of the model
            with context.timer.measure_stage(stage):
                context.timer.add_elapsed(stored.seconds.get(stage, 0.0))
        result = job.build_result(training, evaluation)
        result.tree = stored.tree  # docids.tsv has no collision or vector counts
        result.input_hashes = stored.input_hashes | hash_inputs(plan, corpus)
        result.model_hashes = stored.model_hashes | result.model_hashes
        write_result(staging_directory, result)
    return directory


def _check_continuable(run: Run, out: Path | None) -> None:
    run.check_has_model()
    retriever = run.retriever
    if not retriever.is_trained:
        raise BmiError(f"{run.folder} cannot be continued: its retriever, {retriever.name}, is not trained.")
    if type(retriever).continue_training is Retriever.continue_training:
        raise BmiError(f"{run.folder} cannot be continued: {retriever.name} does not implement continue_training.")
    if run.metadata.settings.updates:
        raise BmiError(f"{run.folder} is an updated run: continue the first run, and then repeat each `update`.")
    if out is not None and out.resolve().is_relative_to(run.folder.resolve()):
        raise BmiError(f"--continue-from does not modify {run.folder}: choose an --out outside it.")


def _build_plan(run: Run, overrides: Mapping[str, Any]) -> Plan:
    """Return the plan with the additional budget. Raises `BmiError` if one of `overrides` conflicts with `run`."""
    if overrides.keys().isdisjoint(BudgetSettings.model_fields):
        raise BmiError("--continue-from requires the additional budget: specify --steps or --minutes.")
    original = OriginalRun(run.folder, run.metadata)

    def describe_plan(settings: Mapping[str, Any]) -> dict[str, Any]:
        return original.build_plan(settings).describe() | {"encoder": None, "size": None}  # the labels include these

    for name, value in overrides.items():
        if name not in _ACCEPTED_SETTINGS and describe_plan({name: value}) != describe_plan({}):
            raise BmiError(f"--{name.replace('_', '-')}={value} conflicts with the settings of {run.folder}: omit it.")
    plan = original.build_plan(drop_none_values({"max_unknown": run.max_unknown}) | dict(overrides))
    parse_measures(plan.settings.measures, plan.settings.depth)
    return plan


def _build_settings(run: Run, plan: Plan) -> StoredSettings:
    stored = run.metadata
    continuation = Continuation(
        steps=plan.settings.steps,
        minutes=plan.settings.minutes,
        first_step=stored.training.get("steps", 0),
        origin_hash=hash_values([stored.checksums]),
    )
    changes = plan.settings.model_dump(include=_REPLACEABLE_SETTINGS, exclude_none=True) | {
        "dataset": resolve_dataset_name(plan.settings.dataset),
        "continuations": [*stored.settings.continuations, continuation],
    }
    return stored.settings.model_copy(update=changes)


def _continue_training(run: Run, plan: Plan, task: TrainingTask) -> tuple[Ranker, dict[str, Any]]:
    context = task.context
    with context.timer.measure_stage("load"):
        ranker = run.load_ranker(context)
    with context.timer.measure_stage("train"):
        ranker, statistics = plan.retriever.bind_context(context).continue_training(ranker, task)
    inherited = {name: value for name, value in run.metadata.training.items() if name not in ("best_step", "converged")}
    totals = {
        name: task.first_step + statistics[name] for name in ("steps", "best_step") if statistics.get(name) is not None
    }
    return ranker, inherited | dict(statistics) | totals
