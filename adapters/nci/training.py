"""Trains the NCI model: fits the node vectors of the warm start, then trains all parameters jointly."""

from contextlib import nullcontext
from time import perf_counter

import numpy as np
from torch import Tensor

from bmi_plugin import Budget, TrainingTask
from bmi_plugin.adapters.decoding.objective import compute_batch_loss
from bmi_plugin.adapters.decoding.replay import Replay
from bmi_plugin.adapters.decoding.training_task import TrainingSummary, require_samples, summarize_training
from bmi_plugin.adapters.nci.config import Seq2SeqConfig
from bmi_plugin.adapters.nci.consistency import StepStates, compute_consistency_loss, crop_text
from bmi_plugin.adapters.nci.model import NciModel
from bmi_plugin.adapters.nci.optimizers import create_optimizers
from bmi_plugin.adapters.probe.config import compute_node_step_count
from bmi_plugin.adapters.probe.query_features import Embeddings
from bmi_plugin.adapters.probe.ranking import compute_ranking_loss
from bmi_plugin.adapters.probe.synthetic_queries import MAX_QUERY_COUNT, MIN_QUERY_COUNT, QuerySynthesizer
from bmi_plugin.adapters.probe.training import FrozenSamples, fit_node_vectors
from bmi_plugin.adapters.sampling.pool import SamplePool
from bmi_plugin.adapters.sampling.stream import SampleStream, resolve_query_share
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.runtime.device import use_seed
from bmi_plugin.storage.arrays import RaggedArray
from bmi_plugin.training.batches import Batch
from bmi_plugin.training.loop import TrainingLoop, TrainingStatistics

# The warm start takes this many times the probe's steps on spans alone. More epochs of queries would overfit.
_MAX_STEP_MULTIPLIER = 3


def train_nci(config: Seq2SeqConfig, task: TrainingTask) -> tuple[NciModel, TrainingSummary]:
    """Return an NCI model trained on `task`, and its summary. Raise `BmiError` if the corpus has no samples."""
    require_samples(task)
    summary: TrainingSummary = {"start": "warm" if config.warm_start else "random", "encoder": config.encoder_name}
    with use_seed(task.seed):
        with task.context.timer.measure_stage("load"):
            encoder = TextEncoder(config.get_encoder_spec(), task.context)
            model = NciModel(config, encoder, task.docids).to(task.context.hardware.device)
        with task.context.timer.measure_stage("samples"):
            pool = SamplePool.from_corpus(task.corpus, encoder, config.resample)
        start_time = perf_counter()
        if (node_vectors := model.node_vectors) is not None:
            pooled = task.corpus.get_sample_embeddings(config.get_warm_start_spec())
            node_vectors.fit_corpus(encoder, task.corpus, pooled, pool)
            synthesizer = _fit_synthesizer(config, task, pool, pooled)
            samples = FrozenSamples(encoder, pool, pooled, config.query_share, synthesizer, config.synthetic_share)
            start_time = perf_counter()  # embedding does not count toward the budget
            span_share = 1 - resolve_query_share(pool.is_query, config.query_share)
            step_count = compute_node_step_count(len(pool), 1 + (_MAX_STEP_MULTIPLIER - 1) * span_share)
            budget = get_warm_start_budget(task.budget)._replace(steps=step_count)
            summary["warm_start_steps"] = fit_node_vectors(node_vectors, model.trie, samples, task, budget).steps
        budget = compute_remaining_budget(task.budget, start_time, config.default_steps(len(pool)))
        statistics = train_jointly(config, model, task, pool, budget)
    return model, {**summary, **summarize_training(model, statistics)}


def _fit_synthesizer(
    config: Seq2SeqConfig, task: TrainingTask, pool: SamplePool, pooled: Embeddings
) -> QuerySynthesizer | None:
    """Return None if `pool` has no spans, or too few queries to represent their variation."""
    indices = np.flatnonzero(pool.is_query)
    if not config.synthetic_share or not MIN_QUERY_COUNT <= len(indices) < len(pool):
        return None
    indices = np.random.default_rng(task.seed).permutation(indices)[:MAX_QUERY_COUNT]
    documents = task.corpus.document_embeddings(config.get_warm_start_spec())
    return QuerySynthesizer.fit(documents, pooled[indices], pool.rows[indices])


def continue_nci(config: Seq2SeqConfig, model: NciModel, task: TrainingTask) -> tuple[NciModel, TrainingSummary]:
    """Train all parameters of `model` in place for `task.budget`, and return it with its summary."""
    with use_seed(task.seed + task.first_step):
        pool = SamplePool.from_corpus(task.corpus, model.encoder, config.resample)
        return model, summarize_training(model, train_jointly(config, model, task, pool, task.budget))


def get_warm_start_budget(budget: Budget) -> Budget:
    """Return the budget of the node vectors: half of `budget.minutes`, if it is set."""
    return Budget(minutes=None if budget.minutes is None else budget.minutes / 2)


def compute_remaining_budget(budget: Budget, start_time: float, default_steps: int) -> Budget:
    """Subtract the time since `start_time` from `budget`. A budget without limits gets `default_steps` steps."""
    if budget.minutes is not None:
        return budget._replace(minutes=budget.minutes - (perf_counter() - start_time) / 60)
    return budget._replace(steps=default_steps) if budget.steps is None else budget


def train_jointly(
    config: Seq2SeqConfig,
    model: NciModel,
    task: TrainingTask,
    pool: SamplePool,
    budget: Budget,
    replay: Replay | None = None,
) -> TrainingStatistics:
    """Train all parameters of `model` on `pool`. With `replay`, the pool holds its samples."""
    start_time, trie = perf_counter(), model.trie
    model.encoder.prepare_training(config.dropout, config.tunes_embeddings)
    seed, epoch_indices = [task.seed, task.first_step], None if replay is None else replay.epoch_indices
    stream = SampleStream(pool, config.batch, seed, config.query_share, epoch_indices, sorts_by_length=True)

    def tokenize_crops(batch: Batch) -> RaggedArray:
        indices, rng = stream.get_pool_indices(batch.local_indices), batch.create_rng()
        corpus_indices = indices if replay is None else replay.sample_indices[indices]
        texts = map(task.corpus.get_sample_text, corpus_indices.tolist())
        return model.encoder.tokenize([crop_text(text, rng) for text in texts])

    def compute_loss(batch: Batch) -> Tensor:
        views = [stream.get_token_ids(batch.local_indices), *([tokenize_crops(batch)] if config.consistency else [])]
        tokens = TokenBatch.pad(RaggedArray.concatenate(views, np.int32), trie.leaf.device)
        state_history: list[StepStates] = []
        queries = model.encode_queries(tokens)
        scorer = model.build_scorer(queries, state_history)
        loss = compute_batch_loss(scorer, trie, stream, batch, replay, task.context.hardware, len(views))
        if config.ranking and model.node_vectors is not None and queries.features is not None:
            features = queries.features[: len(batch.local_indices)]
            loss = loss + compute_ranking_loss(model.node_vectors, trie, features, stream, batch)
        return loss + config.consistency * compute_consistency_loss(state_history) if config.consistency else loss

    loop = TrainingLoop(
        "Training",
        model,
        create_optimizers(config, model),
        compute_loss,
        task.context,
        task.checkpoints,
        config.accumulation,
        config.warmup,
        max_gradient_norm=1.0,
        monitor=lambda: task.monitor(model),
        decay_fraction=config.decay,
        keeps_best=config.keep_best,
    )
    with nullcontext() if model.node_vectors is None else model.node_vectors.tie_leaves(trie):
        return loop.run(stream.iterate_batches(), compute_remaining_budget(budget, start_time, 0))
