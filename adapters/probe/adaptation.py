"""Adapts a trained probe to an updated collection: transfers its node vectors, then optimizes them with replay."""

from torch import Tensor
from torch.nn import functional

from bmi_plugin import Budget, Revision, TrainingTask
from bmi_plugin.adapters.decoding.replay import Replay, map_previous_nodes, sample_replay
from bmi_plugin.adapters.decoding.training_task import TrainingSummary, summarize_training
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.probe.config import MIN_NODE_STEPS, NODE_BATCH_SIZE, ProbeConfig
from bmi_plugin.adapters.probe.model import ProbeModel
from bmi_plugin.adapters.probe.node_vectors import NodeVectors
from bmi_plugin.adapters.probe.training import FrozenSamples, optimize_node_vectors, prepare_samples
from bmi_plugin.training.loop import NO_TRAINING, TrainingStatistics

_REPLAY_EPOCHS = 2
_NEW_VECTOR_NORM = 0.25  # a cosine ignores the norm, so a short vector rotates faster than the trained vectors


def adapt_probe(
    config: ProbeConfig, previous: ProbeModel, task: TrainingTask, revision: Revision
) -> tuple[ProbeModel, TrainingSummary]:
    """Return a copy of `previous` adapted to `task.docids`, and its summary."""
    device = previous.trie.leaf.device
    model = ProbeModel(config, previous.encoder, task.docids).to(device).eval()
    replay = sample_replay(task, revision, device)
    model.check_frozen_encoder(config.get_encoder_spec())
    samples = prepare_samples(config, model.encoder, task, replay.sample_indices)
    previous_nodes = map_previous_nodes(model.trie, task.docids, previous.trie, revision)
    statistics = adapt_node_vectors(
        model.trie, model.node_vectors, previous.node_vectors, previous_nodes, samples, replay, task, task.budget
    )
    return model, summarize_training(model, statistics, replay)


def adapt_node_vectors(
    trie: Trie,
    node_vectors: NodeVectors,
    previous: NodeVectors,
    previous_nodes: Tensor,
    samples: FrozenSamples,
    replay: Replay,
    task: TrainingTask,
    budget: Budget,
) -> TrainingStatistics:
    """Initialize `node_vectors` from `previous`, then optimize them on `replay`.

    `previous_nodes` is the result of `map_previous_nodes`, and `samples` holds those of `replay`.
    """
    shared_state = {name: tensor for name, tensor in previous.state_dict().items() if name != "vectors"}
    node_vectors.load_state_dict(shared_state, strict=False)
    sums = node_vectors.sum_by_document(samples.encoder, samples.pooled, samples.pool, len(trie.code_count))
    means = functional.normalize(sums, out=sums)
    node_vectors.vectors.data.copy_(_transfer_vectors(trie, previous.vectors.data, previous_nodes, means, replay))
    if not replay.fresh_count:
        return NO_TRAINING
    if budget.steps is None:
        budget = budget._replace(
            steps=max(MIN_NODE_STEPS, _REPLAY_EPOCHS * len(replay.epoch_indices) // NODE_BATCH_SIZE)
        )
    return optimize_node_vectors(node_vectors, trie, samples, task, budget, replay)


def _transfer_vectors(
    trie: Trie, previous_vectors: Tensor, previous_nodes: Tensor, means: Tensor, replay: Replay
) -> Tensor:
    """`means` [documents, dimension] holds the unit mean features of each document's replay samples, or zeros."""
    previous_leaves = previous_nodes[trie.leaf[trie.first_code], None]  # [documents, 1]
    # For a document without replay samples, its trained leaf vector replaces the mean.
    leaf_vectors = functional.normalize(previous_vectors[previous_leaves[:, 0]])
    sums = trie.sum_over_subtrees(means.where(means.any(1, keepdim=True) | (previous_leaves < 0), leaf_vectors))
    # An existing node rotates toward the documents inserted in its subtree by as much as the subtree's mean does.
    inserted_sums = trie.sum_over_subtrees(means * replay.inserted_mask[:, None])
    vectors = previous_vectors[previous_nodes]
    vectors += inserted_sums * (vectors.norm(dim=1) / sums.norm(dim=1).clamp(min=1e-6))[:, None]
    return vectors.where(previous_nodes[:, None] >= 0, _NEW_VECTOR_NORM * functional.normalize(sums))
