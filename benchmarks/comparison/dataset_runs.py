"""The grid runs on one dataset: their deduplication, directories and shared training budget."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bmi_plugin import BmiError
from bmi_plugin.benchmarks.datasets.collection import Collection
from bmi_plugin.benchmarks.pipeline.plan import Plan
from bmi_plugin.benchmarks.pipeline.stages import Stages
from bmi_plugin.benchmarks.results.files import DOCIDS_FILE, DOCUMENTS_FILE, MODEL_DIRECTORY, TREC_RUN_FILE
from bmi_plugin.benchmarks.results.naming import slugify
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.storage.fingerprints import hash_product
from bmi_plugin.storage.hashing import hash_values

# The data hashes and the component options already cover these settings.
_REDUNDANT_SETTINGS = ("dataset", "train_dataset", "columns", "encoding", "preset", "encoder", "size")


def hash_plan(plan: Plan, ignored_settings: Sequence[str] = ()) -> str:
    """Return a hash that is equal for equivalent plans on one collection, ignoring `ignored_settings`."""
    return hash_values([plan.describe() | dict.fromkeys([*_REDUNDANT_SETTINGS, *ignored_settings])])


def replace_budget(plan: Plan, steps: int | None) -> Plan:
    """Return a copy of `plan` that trains for `steps` and has no time limit."""
    return replace(plan, settings=plan.settings.model_copy(update={"steps": steps, "minutes": None}))


class DatasetRuns:
    """The distinct `plans` of a grid on one `collection`, with their run directories in `output_directory`."""

    def __init__(
        self, collection: Collection, plans: Sequence[Plan], output_directory: Path, context: RunContext
    ) -> None:
        self.collection, self.output_directory, self.context = collection, output_directory, context
        plans_by_hash: dict[str, Plan] = {}
        for plan in plans:
            plans_by_hash.setdefault(hash_plan(plan), plan)
        self.plans = list(plans_by_hash.values())
        self.settings = plans[0].settings
        self._fingerprints: dict[str, Any] = {}
        # Library versions can differ between machines, so all processes use the hash of the main process.
        self._code_hash = self.context.run_on_main_process(hash_product)

    def get_run_directory(self, plan: Plan) -> Path:
        """Return the run directory of `plan`. Its name includes a hash of every input, so stale runs are not reused."""
        components: list[Any] = [component for group in plan.get_components().values() for component in group]
        if plan.uses_index_encoder:
            components.append(EncoderSpec.resolve(plan.settings.index_encoder))
        for component in components:
            if repr(component) not in self._fingerprints:
                self._fingerprints[repr(component)] = component.fingerprint()
        fingerprints = [self._fingerprints[repr(component)] for component in components]
        fingerprints += [self.collection.columns[name] for name in plan.document_columns]
        key = hash_values(
            [hash_plan(plan), self.collection.hashes, fingerprints, self.context.hardware, self._code_hash]
        )
        seed_parts = [f"seed{plan.settings.seed}"] * plan.uses_samples
        return self.output_directory / f"{slugify(*plan.get_name_parts(), *seed_parts)}-{key[:10]}"

    def load_completed_run(self, plan: Plan) -> Run | None:
        """Return the stored run of `plan`, or None if it is missing, incomplete or corrupt."""
        with suppress(BmiError):
            run = Run(self.get_run_directory(plan))
            _ = run.history  # raises BmiError if the file is damaged
            if run.answers and all(
                run.get_verified_path(name) for name in (DOCIDS_FILE, DOCUMENTS_FILE, MODEL_DIRECTORY, TREC_RUN_FILE)
            ):
                return run
        return None

    def compute_default_steps(self, stages: Stages) -> int | None:
        """Return the maximum default step count of the trained retrievers, or None if none has one."""
        step_counts = []
        for plan in self.plans:
            if plan.retriever.is_trained:
                # A query source that fails here fails again in its runs, which report the error.
                with suppress(*self.context.processes.recoverable_errors):
                    step_counts.append(plan.retriever.default_steps(len(stages.get_corpus(plan).get_sample_rows())))
        return max((steps for steps in step_counts if steps is not None), default=None)

    def compute_calibration_key(self) -> str:
        """Return the manifest key of the calibrated step count. Calibrating once per key keeps runs reusable."""
        retrievers = sorted({str(plan.retriever) for plan in self.plans if plan.retriever.is_trained})
        return hash_values(
            [self.collection.hashes, self.settings.minutes, retrievers, self.context.hardware, self._code_hash]
        )
