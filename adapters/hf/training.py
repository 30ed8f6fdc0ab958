"""Fine-tunes the `hf` model: from its pretrained weights, from a saved run, or after an update of the collection."""

from contextlib import nullcontext

import torch

from bmi_plugin import Revision, TrainingTask
from bmi_plugin.adapters import hf
from bmi_plugin.adapters.decoding.replay import Replay, sample_replay
from bmi_plugin.adapters.decoding.training_task import TrainingSummary, require_samples, summarize_training
from bmi_plugin.adapters.hf.config import HfConfig
from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.adapters.hf.model import HfModel, create_model
from bmi_plugin.adapters.sampling.pool import SamplePool
from bmi_plugin.adapters.sampling.stream import SampleStream
from bmi_plugin.runtime.device import use_seed
from bmi_plugin.training.loop import NO_TRAINING, TrainingLoop, TrainingStatistics

# The weights of T5 are larger than those of other models, and LoRA has few weights.
_DEFAULT_RATE, _T5_RATE, _LORA_RATE = 1e-4, 5e-4, 1e-3


def train_hf(config: HfConfig, task: TrainingTask) -> tuple[HfModel, TrainingSummary]:
    """Return a model trained on `task`, and its summary. Raise `BmiError` if the corpus has no samples."""
    require_samples(task)
    # A term can be copied only if it has the same tokens in the query.
    spec = config.get_encoder_spec().model_copy(update={"words_only": task.docids.kind == "terms"})
    with use_seed(task.seed), task.context.timer.measure_stage("load"):
        model = create_model(config, LanguageModel(spec, task.context), task.docids)
    return continue_hf(config, model, task)


def continue_hf(config: HfConfig, model: HfModel, task: TrainingTask) -> tuple[HfModel, TrainingSummary]:
    """Train `model` in place for `task.budget`, and return it with its summary."""
    with task.context.timer.measure_stage("samples"):
        pool = SamplePool.from_corpus(task.corpus, model.encoder, config.resample)
    return model, _summarize_training(model, train_on_pool(config, model, task, pool))


def adapt_hf(
    config: HfConfig, previous: HfModel, task: TrainingTask, revision: Revision
) -> tuple[HfModel, TrainingSummary]:
    """Return a model for `task.docids`, briefly trained with replay. It shares the language model of `previous`."""
    replay, statistics = sample_replay(task, revision, previous.head.outputs.device), NO_TRAINING
    with use_seed(task.seed):
        model = create_model(config, previous.encoder, task.docids)
    model.head.transfer_weights(previous.head)
    if replay.fresh_count:
        pool = SamplePool.from_corpus(task.corpus, model.encoder, config.resample, replay.sample_indices)
        statistics = train_on_pool(config, model, task, pool, replay)
    return model, _summarize_training(model, statistics, replay)


def train_on_pool(
    config: HfConfig, model: HfModel, task: TrainingTask, pool: SamplePool, replay: Replay | None = None
) -> TrainingStatistics:
    """Train `model` on `pool` for `task.budget`. With `replay`, the pool holds its samples."""
    budget, seed = task.budget, [task.seed, task.first_step]
    if budget.steps is None and budget.minutes is None:
        budget = budget._replace(steps=config.default_steps(len(pool) if replay is None else 2 * replay.fresh_count))
    stream = create_stream(config, pool, seed, replay)
    model.encoder.prepare_training(config.dropout, config.tune_embeddings)
    with use_seed(sum(seed)), hf.attach_lora(model.encoder, config.lora) if config.lora else nullcontext():
        loop = TrainingLoop(
            "Training",
            model,
            [_create_optimizer(config, model)],
            lambda batch: model.compute_loss(stream, batch, replay),
            task.context,
            task.checkpoints,
            config.accumulation,
            config.warmup,
            max_gradient_norm=1.0,
            monitor=lambda: task.monitor(model),
            decay_fraction=config.decay,
            keeps_best=config.keep_best,
        )
        return loop.run(stream.iterate_batches(), budget)


def create_stream(config: HfConfig, pool: SamplePool, seed: list[int], replay: Replay | None = None) -> SampleStream:
    """Return the stream of `pool`, in which a batch has samples of similar length."""
    epoch_indices = None if replay is None else replay.epoch_indices
    return SampleStream(pool, config.batch, seed, config.query_share, epoch_indices, sorts_by_length=True)


def _create_optimizer(config: HfConfig, model: HfModel) -> torch.optim.Optimizer:
    """Return AdamW with one learning rate each for the encoder, the decoder and the added parameters."""
    language_model = model.encoder
    is_t5 = "t5" in language_model.model.config.model_type
    default_rate = _LORA_RATE if config.lora else _T5_RATE if is_t5 else _DEFAULT_RATE
    decoder_rate = default_rate if config.decoder_rate is None else config.decoder_rate
    encoder_rate = decoder_rate if config.encoder_rate is None else config.encoder_rate
    encoder = set(language_model.model.get_encoder().parameters() if language_model.is_encoder_decoder else ())
    trainable = [parameter for parameter in language_model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter in encoder], "lr": encoder_rate},
        {"params": [parameter for parameter in trainable if parameter not in encoder], "lr": decoder_rate},
        {"params": list(model.head.parameters()), "lr": config.digit_rate},
    ]
    return torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)


def _summarize_training(
    model: HfModel, statistics: TrainingStatistics, replay: Replay | None = None
) -> TrainingSummary:
    return {**summarize_training(model, statistics, replay), "token_collisions": model.vocabulary.collision_count}
