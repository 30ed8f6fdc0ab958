"""Validates a grid, executes its pending runs, and writes the report."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mean
from time import perf_counter

from bmi_plugin import BmiError
from bmi_plugin.benchmarks.comparison.calibration import calibrate_steps
from bmi_plugin.benchmarks.comparison.dataset_runs import DatasetRuns, replace_budget
from bmi_plugin.benchmarks.comparison.grid import Grid
from bmi_plugin.benchmarks.datasets.collection import read_collection
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset
from bmi_plugin.benchmarks.evaluation.measures import parse_measures
from bmi_plugin.benchmarks.pipeline.plan import Plan, check_components, check_early_stopping
from bmi_plugin.benchmarks.pipeline.runner import evaluate_run, log_collection, write_run
from bmi_plugin.benchmarks.pipeline.stages import Stages
from bmi_plugin.benchmarks.pipeline.tokenizer_coverage import check_tokenizer_coverage
from bmi_plugin.benchmarks.reporting.factors import build_labels, find_baseline, get_factors
from bmi_plugin.benchmarks.reporting.manifest import Failure, Manifest
from bmi_plugin.benchmarks.reporting.notes import format_count
from bmi_plugin.benchmarks.reporting.publish import Comparison, write_report
from bmi_plugin.benchmarks.results.output_directory import lock_output_directory, stage_files
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.errors import get_first_line
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.timer import format_duration
from bmi_plugin.storage.files import WriteError

logger = logging.getLogger(__name__)

_MIN_HARD_LINK_BYTES = 2**20


def run_grid(context: RunContext, grid: Grid, output_directory: Path, evaluates_on_test: bool = False) -> Comparison:
    """Execute the pending runs of `grid` in `output_directory` and return their comparison.

    With `evaluates_on_test`, the configuration recommended on dev is evaluated on test.
    Raises BmiError if every run fails.
    """
    with lock_output_directory(
        context, output_directory, lambda directory: Manifest.load_or_create(directory, "compare")
    ):
        manifest = context.run_on_main_process(lambda: Manifest.load_or_create(output_directory, "compare"))
        return _run_locked_grid(context, grid, output_directory, manifest, evaluates_on_test)


def _run_locked_grid(
    context: RunContext, grid: Grid, output_directory: Path, manifest: Manifest, evaluates_on_test: bool
) -> Comparison:
    datasets = _prepare_datasets(context, grid, output_directory)
    with stage_files(context, output_directory) as staging_directory:
        manifest.write(staging_directory)
    runner = _GridRunner(context, manifest, sum(len(dataset_runs.plans) for dataset_runs in datasets), grid.report.by)
    runs_by_dataset = [runner.run_dataset(dataset_runs) for dataset_runs in datasets]
    if not any(runs_by_dataset):
        raise BmiError(f"Every run failed. The first error: {runner.failures[0].cause}")
    manifest.failures = runner.failures
    collections = {
        run: dataset_runs.collection
        for dataset_runs, runs in zip(datasets, runs_by_dataset, strict=True)
        for run in runs
    }

    def evaluate_on_test(run: Run) -> dict[str, float] | None:
        has_queries = collections[run].held_out["test"]
        return (
            evaluate_run(context, Run(run.folder), {"split": "test"}, None, None)["measures"] if has_queries else None
        )

    nonempty_groups = [runs for runs in runs_by_dataset if runs]
    return context.run_on_main_process(
        lambda: write_report(
            context,
            nonempty_groups,
            grid.report,
            output_directory,
            manifest,
            evaluate_on_test if evaluates_on_test else None,
        )
    )


def _prepare_datasets(context: RunContext, grid: Grid, output_directory: Path) -> list[DatasetRuns]:
    """Validate the settings and components, cheapest check first, and then read the datasets."""
    plans = next(iter(grid.plans.values()))  # the plans differ only in the dataset
    settings = plans[0].settings
    grid.report.check_measure(parse_measures(settings.measures, settings.depth))
    find_baseline(grid.report.baseline, [get_factors(plan.describe()) for plan in plans])
    sources = {
        name: resolve_dataset(
            name, settings.train_dataset, settings.columns, settings.encoding, progress=context.progress
        )
        for name in grid.plans
    }
    check_components(plans)
    for note in grid.skipped_pairings:
        logger.warning(note)
    column_names = [name for plan in plans for name in plan.document_columns]
    datasets = []
    for name, source in sources.items():
        collection = read_collection(source, settings.max_docs, settings.subset_seed, column_names=column_names)
        collection.get_queries(settings.split)
        check_early_stopping(grid.plans[name], len(collection.held_out["dev"]))
        log_collection(name, collection)
        check_tokenizer_coverage(grid.plans[name], collection)
        datasets.append(DatasetRuns(collection, grid.plans[name], output_directory, context))
    return datasets


class _GridRunner:
    def __init__(self, context: RunContext, manifest: Manifest, run_count: int, measure: str) -> None:
        self.context, self.manifest, self.measure = context, manifest, measure
        self.run_count, self.run_number = run_count, 0
        self.failures: list[Failure] = []
        self._weight_paths_by_checksum: dict[str, Path] = {}

    def run_dataset(self, dataset_runs: DatasetRuns) -> list[Run]:
        stages, runs = Stages(dataset_runs.collection, self.context), []
        steps = self._choose_steps(dataset_runs, stages)
        # If no plan could be calibrated, each run keeps the time limit.
        plans = dataset_runs.plans if steps is None else [replace_budget(plan, steps) for plan in dataset_runs.plans]
        completed_runs = list(map(dataset_runs.load_completed_run, plans))
        pending_count, durations = completed_runs.count(None), list[float]()
        logger.info(_describe_budget(plans, steps, pending_count))
        labels = build_labels([get_factors(plan.describe()) for plan in plans])
        for plan, label, completed_run in zip(plans, labels, completed_runs, strict=True):
            self.run_number += 1
            if completed_run is not None:
                runs.append(completed_run)
                continue
            name = f"{Path(plan.settings.dataset).name}, {label}" + f", seed {plan.settings.seed}" * plan.uses_samples
            pending_count, start_time = pending_count - 1, perf_counter()
            try:
                runs.append(run := self._execute_run(plan, stages, dataset_runs.get_run_directory(plan)))
            except WriteError:
                raise
            except self.context.processes.recoverable_errors as error:
                # A plugin can raise any exception, which must not abort the remaining runs.
                cause = (
                    str(error) if isinstance(error, BmiError) else f"{type(error).__name__}: {get_first_line(error)}"
                )
                self.failures.append(Failure(name, cause))
                logger.warning(f"[{self.run_number}/{self.run_count}] {name} failed: {cause}")
                continue
            durations.append(perf_counter() - start_time)
            # The first run also computes the shared samples and embeddings, so it would inflate the estimate.
            remaining_seconds = pending_count * mean(durations[1:]) if len(durations) > 1 else 0
            estimate = f", about {format_duration(remaining_seconds)} left" if remaining_seconds else ""
            score = run.measures[self.measure]
            logger.info(f"[{self.run_number}/{self.run_count}] {name}: {self.measure} {score:.3f}{estimate}")
        return runs

    def _choose_steps(self, dataset_runs: DatasetRuns, stages: Stages) -> int | None:
        """Return the step count of all runs on one dataset. A calibrated count is stored for reuse."""
        if (minutes := dataset_runs.settings.minutes) is None:
            return (
                dataset_runs.compute_default_steps(stages)
                if dataset_runs.settings.steps is None
                else dataset_runs.settings.steps
            )
        if (key := dataset_runs.compute_calibration_key()) not in self.manifest.steps:
            if (steps := calibrate_steps(dataset_runs.plans, stages, minutes)) is None:
                return None
            self.manifest.steps[key] = steps
            with stage_files(self.context, dataset_runs.output_directory) as staging_directory:
                self.manifest.write(staging_directory)
        return self.manifest.steps[key]

    def _execute_run(self, plan: Plan, stages: Stages, run_directory: Path) -> Run:
        self.context.reset_statistics()
        with lock_output_directory(self.context, run_directory):
            write_run(plan, stages, run_directory)
        run = Run(run_directory)
        self.context.run_on_main_process(lambda: self._link_equal_weights(run))
        return run

    def _link_equal_weights(self, run: Run) -> None:
        """Deduplicate large weight files, such as a frozen encoder's. Hard links keep each directory self-contained."""
        for name, checksum in run.metadata.checksums.items():
            if name.endswith(".safetensors") and (path := run.folder / name).stat().st_size >= _MIN_HARD_LINK_BYTES:
                original_path = self._weight_paths_by_checksum.setdefault(checksum, path)
                if original_path != path:
                    with suppress(OSError):  # some file systems do not support hard links
                        path.with_suffix(".link").hardlink_to(original_path)
                        path.with_suffix(".link").replace(path)


def _describe_budget(plans: Sequence[Plan], steps: int | None, pending_count: int) -> str:
    trained_count, budget = sum(plan.retriever.is_trained for plan in plans), ""
    if steps is not None and trained_count:
        budget = (
            f" of {steps:,} steps"
            if trained_count == len(plans)
            else f" ({trained_count:,} trained for {steps:,} steps)"
        )
    return f"{format_count(len(plans), 'run')}{budget}, {len(plans) - pending_count:,} of them already completed."
