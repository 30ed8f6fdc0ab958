"""Trains the probe: fits the query features, initializes the node vectors in closed form, then optimizes them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from bmi_plugin import Budget, TrainingTask
from bmi_plugin.adapters.decoding.objective import compute_batch_loss
from bmi_plugin.adapters.decoding.replay import Replay
from bmi_plugin.adapters.decoding.training_task import TrainingSummary, require_samples, summarize_training
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.probe.config import (
    NODE_BATCH_SIZE,
    ProbeConfig,
    compute_node_batch_size,
    compute_node_step_count,
)
from bmi_plugin.adapters.probe.model import ProbeModel
from bmi_plugin.adapters.probe.node_vectors import NodeVectors
from bmi_plugin.adapters.probe.query_features import Embeddings
from bmi_plugin.adapters.probe.ranking import compute_ranking_loss
from bmi_plugin.adapters.probe.synthetic_queries import QuerySynthesizer
from bmi_plugin.adapters.sampling.pool import SamplePool
from bmi_plugin.adapters.sampling.stream import SampleStream
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.runtime.device import to_device
from bmi_plugin.training.batches import Batch
from bmi_plugin.training.checkpoints import compute_checksum
from bmi_plugin.training.loop import TrainingLoop, TrainingStatistics
from bmi_plugin.training.sparse_adam import create_table_optimizer

_VECTOR_LEARNING_RATE = 3e-3
# Token offsets memorize queries, which repeat in every epoch. Their rate is therefore scaled by the share of spans.
_OFFSET_LEARNING_RATE, _MIN_OFFSET_RATE_SCALE = 4e-3, 0.1


class FrozenSamples(NamedTuple):
    """The samples of `pool` under a frozen `encoder`.

    A new span reuses the embedding of the passage that it replaces, so training never runs the encoder.
    """

    encoder: TextEncoder
    pool: SamplePool
    pooled: Embeddings  # [samples, embedding dimension]
    query_share: float | None = None
    synthesizer: QuerySynthesizer | None = None
    synthetic_share: float = 0.0
    """The fraction of spans whose embedding comes from `synthesizer` instead."""

    def get_embeddings(self, stream: SampleStream, batch: Batch) -> np.ndarray:
        """Return the pooled embeddings of the batch's local samples, [samples, embedding dimension]."""
        positions = batch.local_indices
        indices = stream.get_pool_indices(positions)
        pooled = self.pooled[indices]
        if self.synthesizer is not None:
            is_selected = np.floor((positions + 1) * self.synthetic_share) > np.floor(positions * self.synthetic_share)
            mask = is_selected & ~self.pool.is_query[indices]
            if mask.any():
                pooled[mask] = self.synthesizer.draw_embeddings(self.pool.rows[indices[mask]], positions[mask])
        return pooled


def train_probe(config: ProbeConfig, task: TrainingTask) -> tuple[ProbeModel, TrainingSummary]:
    """Return a probe trained on `task`, and its summary. Raise `BmiError` if the corpus has no samples."""
    require_samples(task)
    with task.context.timer.measure_stage("load"):
        encoder = TextEncoder(config.get_encoder_spec(), task.context)
        model = ProbeModel(config, encoder, task.docids).to(task.context.hardware.device).eval()
    samples = prepare_samples(config, encoder, task)
    model.node_vectors.fit_corpus(encoder, task.corpus, samples.pooled, samples.pool)
    statistics = fit_node_vectors(
        model.node_vectors, model.trie, samples, task, task.budget, lambda: task.monitor(model)
    )
    return model, {"start": "warm", "encoder": config.encoder, **summarize_training(model, statistics)}


def continue_probe(config: ProbeConfig, model: ProbeModel, task: TrainingTask) -> tuple[ProbeModel, TrainingSummary]:
    """Train `model` in place for `task.budget`, and return it with its summary."""
    model.check_frozen_encoder(config.get_encoder_spec())
    samples = prepare_samples(config, model.encoder, task)
    statistics = optimize_node_vectors(
        model.node_vectors, model.trie, samples, task, task.budget, monitor=lambda: task.monitor(model)
    )
    return model, summarize_training(model, statistics)


def prepare_samples(
    config: ProbeConfig, encoder: TextEncoder, task: TrainingTask, indices: np.ndarray | None = None
) -> FrozenSamples:
    """Embed and tokenize the samples of `task`, or those at `indices`."""
    pooled = task.corpus.get_sample_embeddings(config.get_encoder_spec())
    with task.context.timer.measure_stage("samples"):
        pool = SamplePool.from_corpus(task.corpus, encoder, config.resample and config.lexical, indices)
    return FrozenSamples(encoder, pool, pooled if indices is None else pooled[indices], config.query_share)


def fit_node_vectors(
    node_vectors: NodeVectors,
    trie: Trie,
    samples: FrozenSamples,
    task: TrainingTask,
    budget: Budget,
    monitor: Callable[[], float | None] = lambda: None,
) -> TrainingStatistics:
    """Set each vector to the normalized mean of the features in its subtree, then optimize all vectors."""
    sums = node_vectors.sum_by_document(samples.encoder, samples.pooled, samples.pool, len(trie.code_count))
    functional.normalize(trie.sum_over_subtrees(sums), out=node_vectors.vectors.data)
    del sums  # as large as the vectors
    if budget.steps is None:
        budget = budget._replace(steps=compute_node_step_count(len(samples.pool)))
    return optimize_node_vectors(node_vectors, trie, samples, task, budget, monitor=monitor)


def optimize_node_vectors(
    node_vectors: NodeVectors,
    trie: Trie,
    samples: FrozenSamples,
    task: TrainingTask,
    budget: Budget,
    replay: Replay | None = None,
    monitor: Callable[[], float | None] = lambda: None,
) -> TrainingStatistics:
    """Maximize the likelihood of each sample's document. With `replay`, use its epoch indices and loss weights."""
    context, device = node_vectors.context, node_vectors.vectors.device
    batch_size = compute_node_batch_size(len(samples.pool), budget.steps) if replay is None else NODE_BATCH_SIZE
    # The root's logits are [samples, candidates], so a root with many children needs gradient accumulation.
    accumulation_steps = batch_size // NODE_BATCH_SIZE if trie.fanouts[0] > NODE_BATCH_SIZE else 1
    # The stream has the same batch size for any accumulation, so that every strategy gets the same samples.
    stream = SampleStream(
        samples.pool,
        batch_size,
        [task.seed, task.first_step],
        samples.query_share,
        None if replay is None else replay.epoch_indices,
    )
    batches = (part for batch in stream.iterate_batches() for part in batch.reshape(accumulation_steps, -1))

    def compute_loss(batch: Batch) -> Tensor:
        pooled = to_device(samples.get_embeddings(stream, batch), device)
        tokens = TokenBatch.pad(stream.get_token_ids(batch.local_indices), device)
        features = node_vectors.compute_features(samples.encoder, pooled, tokens)
        loss = compute_batch_loss(node_vectors.create_scorer(features), trie, stream, batch, replay, context.hardware)
        return (
            loss + compute_ranking_loss(node_vectors, trie, features, stream, batch)
            if node_vectors.ranks_leaves
            else loss
        )

    rates = {node_vectors.vectors: _VECTOR_LEARNING_RATE}
    if node_vectors.token_offsets is not None:
        rates[node_vectors.token_offsets] = _OFFSET_LEARNING_RATE * max(_MIN_OFFSET_RATE_SCALE, 1 - stream.query_share)

    loop = TrainingLoop(
        "Fitting node vectors",
        node_vectors,
        [create_table_optimizer(table, rates[table], context) for table in node_vectors.parameters()],
        compute_loss,
        context,
        task.checkpoints,
        accumulation_steps,
        monitor=monitor,
        monitor_count=2,
        input_hash=compute_checksum(dict(node_vectors.named_buffers())),  # the features depend on these buffers
    )
    with node_vectors.tie_leaves(trie):
        return loop.run(batches, budget)
