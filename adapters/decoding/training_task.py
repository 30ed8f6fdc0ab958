"""The input check and the result summary that the training of every generative retriever shares."""

from typing import Literal, TypedDict

from bmi_plugin import BmiError, TrainingTask
from bmi_plugin.adapters.decoding.ranker import BeamRanker
from bmi_plugin.adapters.decoding.replay import Replay
from bmi_plugin.training.loop import TrainingStatistics


class TrainingSummary(TypedDict, total=False):
    """The `training` section of result.json."""

    start: Literal["warm", "random"]
    encoder: str
    warm_start_steps: int
    parameters: int
    token_collisions: int
    fresh_samples: int
    replayed_samples: int
    steps: int
    loss: float | None
    step_seconds: float | None
    best_step: int


def require_samples(task: TrainingTask) -> None:
    """Raise `BmiError` if the corpus has no samples."""
    if not any(task.corpus.samples_by_source()):
        raise BmiError(
            "The query sources gave nothing to train on: add passages to --queries, or name --train-dataset."
        )


def summarize_training(
    model: BeamRanker, statistics: TrainingStatistics, replay: Replay | None = None
) -> TrainingSummary:
    """Return the parameter count of `model`, the sample counts of `replay` if there is one, and `statistics`."""
    summary: TrainingSummary = {"parameters": model.count_parameters()}
    if replay is not None:
        summary["fresh_samples"] = replay.fresh_count
        summary["replayed_samples"] = len(replay.sample_indices) - replay.fresh_count
    if statistics.best_step is not None:
        summary["best_step"] = statistics.best_step
    return {**summary, "steps": statistics.steps, "loss": statistics.loss, "step_seconds": statistics.step_seconds}
