"""The stages that several runs on one collection can share: samples, embeddings and docids."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from bmi_plugin import BmiError, Corpus, DocidTable, Ranker, Revision, Strategy, TrainingTask
from bmi_plugin.benchmarks.datasets.collection import Collection
from bmi_plugin.benchmarks.pipeline.plan import Plan, get_sample_seed
from bmi_plugin.clustering.duplicates import count_distinct_vectors
from bmi_plugin.errors import describe_exception
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.truncation import SharedResult
from bmi_plugin.storage.fingerprints import get_module_file
from bmi_plugin.training.checkpoints import CheckpointStore


def build_docid_table(strategy: Strategy, corpus: Corpus, seed: int, revision: Revision | None = None) -> DocidTable:
    """Assign the docids, or update them by `revision`. A plugin's exception becomes a `BmiError` that names it."""
    try:
        assignments = strategy.assign(corpus, seed) if revision is None else strategy.update(corpus, revision, seed)
        previous = revision and (revision.earlier_docids, revision.earlier_rows)
        table = DocidTable.from_assignments(
            corpus.documents.ids, assignments, str(strategy), strategy.docid_kind, previous
        )
        if revision is None:  # an update inserts documents without quantizing them
            table = replace(table, codebook_sizes=strategy.codebook_sizes)
        return _add_vector_counts(table, strategy, corpus)
    except (BmiError, OSError):
        raise
    except Exception as error:
        cause = describe_exception(error, get_module_file(type(strategy).__module__))
        raise BmiError(f"{strategy} failed: {cause}") from error


def _add_vector_counts(table: DocidTable, strategy: Strategy, corpus: Corpus) -> DocidTable:
    """Return `table` with the counts for `strategy.points`. A strategy that used no vectors loads no model here."""
    overrides_points = type(strategy).points is not Strategy.points
    if not (overrides_points or (strategy.uses_embeddings and corpus.used_index_encoder)):
        return table
    # The strategy has already recorded the truncations that affect its codes.
    with corpus.context.truncations.capture_records():
        return replace(table, vector_counts=count_distinct_vectors(strategy.points(corpus)))


class _CachedDocids(NamedTuple):
    table: SharedResult[DocidTable]
    elapsed_seconds: float


class Stages:
    """Computes the corpus and the docids of plans on `collection`, and caches them for later plans."""

    def __init__(self, collection: Collection, context: RunContext) -> None:
        self.collection, self.context = collection, context
        self._corpus_cache: dict[Hashable, Corpus] = {}
        self._docid_cache: dict[Hashable, _CachedDocids] = {}

    def get_corpus(self, plan: Plan) -> Corpus:
        """Return the corpus of `plan`, whose query sources drop the texts of held-out queries."""
        documents, training_queries = self.collection.documents, self.collection.training
        if not plan.uses_samples:
            return Corpus(documents, training_queries, context=self.context)
        index_encoder, seed = plan.settings.index_encoder, get_sample_seed(plan.settings)
        key = (*map(str, plan.sources), index_encoder, seed)
        if key not in self._corpus_cache:
            leak_filter = self.collection.leak_filter
            sources = [leak_filter.wrap_source(source.bind_context(self.context)) for source in plan.sources]
            # Only the latest corpus is cached, because it holds the features of every sample.
            corpus = Corpus(
                documents, training_queries, sources, index_encoder, seed, self.context, self.collection.columns
            )
            self._corpus_cache = {key: corpus}
        return self._corpus_cache[key]

    def get_docids(self, plan: Plan) -> DocidTable:
        """Return the docids of `plan`. For a retriever that uses none, each code is the document's row."""
        doc_ids, timer = self.collection.documents.ids, self.context.timer
        if not plan.retriever.uses_docids:
            return DocidTable(doc_ids, tuple(((row,),) for row in range(len(doc_ids))))
        settings = plan.describe()
        key = tuple(settings[name] for name in ("docid", "queries", "index_encoder", "seed", "sample_seed"))
        if key in self._docid_cache:
            with timer.measure_stage("index"):  # a run that reuses docids reports their cost too
                timer.add_elapsed(self._docid_cache[key].elapsed_seconds)
        else:
            previous_seconds = timer.seconds["index"]
            table = SharedResult(lambda: self._assign_docids(plan), self.context.truncations)
            self._docid_cache[key] = _CachedDocids(table, timer.seconds["index"] - previous_seconds)
        return self._docid_cache[key].table.get_value(self.context.truncations)

    def _assign_docids(self, plan: Plan) -> DocidTable:
        with self.context.timer.measure_stage("index"):
            corpus, strategy = self.get_corpus(plan), plan.strategy.bind_context(self.context)
            table = build_docid_table(strategy, corpus, plan.settings.seed)
        return self.context.processes.broadcast(table)

    def train_ranker(
        self,
        plan: Plan,
        docids: DocidTable,
        monitor: Callable[[Ranker], float | None] = lambda ranker: None,
        checkpoints: CheckpointStore | None = None,
    ) -> tuple[Ranker, Mapping[str, Any]]:
        """Fit the retriever of `plan` to `docids`, and return the ranker and its training statistics."""
        task = TrainingTask(self.get_corpus(plan), docids, plan.settings.seed, plan.budget, monitor, checkpoints)
        with self.context.timer.measure_stage("train"):
            return plan.retriever.bind_context(self.context).fit(task)
