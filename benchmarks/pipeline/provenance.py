"""Builds the sections of result.json that describe a job's identity, data, costs and environment."""

import platform
from collections.abc import Iterable, Set
from importlib.metadata import version
from itertools import chain

from bmi_plugin import Corpus, DocidTable
from bmi_plugin.benchmarks.datasets.collection import Collection
from bmi_plugin.benchmarks.datasets.leakage import hash_query
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset_name
from bmi_plugin.benchmarks.pipeline.plan import Plan
from bmi_plugin.benchmarks.results.schema import (
    DROPPED_GENERATED_KEY,
    FORMAT_VERSION,
    LEAK_COUNT_KEY,
    Command,
    Costs,
    DataDescription,
    DataHashes,
    Environment,
    HardwareDescription,
    JobIdentity,
    RelevanceRule,
    StoredSettings,
    StoredTruncation,
)
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.storage.hashing import hash_values

_LIBRARIES = (
    *("bmi-plugin", "torch", "transformers", "faiss-cpu", "scikit-learn"),
    *("numpy", "ir_datasets", "ir_measures", "bm25s"),
)


def build_identity(plan: Plan, command: Command, collection: Collection | None = None) -> JobIdentity:
    """Return the identity of a job. It has no data hash until there is a `collection`."""
    settings = StoredSettings.model_validate(plan.describe())
    settings.dataset = resolve_dataset_name(settings.dataset)
    settings.train_dataset = settings.train_dataset and resolve_dataset_name(settings.train_dataset)
    identity = JobIdentity(format_version=FORMAT_VERSION, command=command, settings=settings)
    if collection is not None:
        identity.data_hash = collection.data_hash
    return identity


def describe_data(
    collection: Collection,
    docids: DocidTable,
    sampled_queries: Iterable[str] = (),
    dropped_hashes: Set[int] = frozenset(),
) -> DataDescription:
    """Describe `collection`, and count its held-out queries that were trained on.

    `sampled_queries` were trained on besides the real ones. `dropped_hashes` are those that `LeakFilter` removed.
    """
    held_out_hashes = {
        split: [hash_query(query.text) for query in queries] for split, queries in collection.held_out.items()
    }
    training_texts = chain((sample.text for sample in collection.training_history), sampled_queries)
    leaked_hashes = set(chain(*held_out_hashes.values())).intersection(map(hash_query, training_texts))
    if collection.split_version == 1:  # version 1 had no filter
        leaked_hashes.update(dropped_hashes)
    counts = collection.get_counts()
    if dropped_hashes:
        counts[DROPPED_GENERATED_KEY] = len(dropped_hashes)
    for split, text_hashes in held_out_hashes.items():
        stored_count = collection.stored_overlaps.get(collection.hashes[split], 0)
        leak_count = sum(text_hash in leaked_hashes for text_hash in text_hashes)
        counts[LEAK_COUNT_KEY.format(split)] = max(stored_count, leak_count)
    return DataDescription(
        split_origins=collection.source_names,
        split_version=collection.split_version,
        relevance=get_relevance_rules(collection),
        counts=counts,
        hashes=DataHashes(**collection.hashes, codes=docids.compute_digest()),
    )


def get_relevance_rules(collection: Collection) -> dict[str, RelevanceRule]:
    return {split: RelevanceRule.model_validate(rule) for split, rule in collection.describe_relevance().items()}


def hash_inputs(plan: Plan, corpus: Corpus) -> dict[str, str]:
    """Return, by setting, a hash of the code, models and files that its components read."""
    fingerprints = {
        setting: [component.fingerprint() for component in components]
        for setting, components in plan.get_components().items()
    }
    if plan.document_columns:
        fingerprints["docid"] += map(corpus.get_column, plan.document_columns)
    if plan.uses_index_encoder and corpus.used_index_encoder:
        fingerprints["index_encoder"] = corpus.used_index_encoder.fingerprint()
    return {setting: hash_values(values) for setting, values in fingerprints.items() if values}


def describe_costs(context: RunContext) -> Costs:
    return Costs(
        truncations=[StoredTruncation.from_truncation(record) for record in sorted(context.truncations.records)],
        seconds={stage: round(seconds, 3) for stage, seconds in context.timer.seconds.items()},
    )


def describe_environment(context: RunContext) -> Environment:
    hardware = HardwareDescription.model_validate(context.hardware.describe_device())
    hardware.processes = context.processes.world_size
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    return Environment(hardware=hardware, versions=versions)
