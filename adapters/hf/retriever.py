"""The `hf` retriever."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, cast

from bmi_plugin import BmiError, DocidTable, Ranker, TrainingTask
from bmi_plugin.adapters import hf
from bmi_plugin.adapters.hf.config import HfConfig

if TYPE_CHECKING:
    from bmi_plugin import Revision
    from bmi_plugin.adapters.decoding.training_task import TrainingSummary
    from bmi_plugin.adapters.hf.model import HfModel


class Hf(HfConfig):
    """Fine-tunes a pretrained encoder-decoder or decoder-only model on integer codes, text or term sets."""

    name = "hf"
    docid_kinds = frozenset({"digits", "text", "terms"})

    def check(self) -> None:
        if self.lora and find_spec("peft") is None:
            raise BmiError(f"hf(lora={self.lora}) requires peft: install bmi-plugin[lora].")
        hf.check_decoding(hf.LanguageModel(self.get_encoder_spec()))

    def fit(self, task: TrainingTask) -> tuple[Ranker, TrainingSummary]:
        return hf.train_hf(self, task)

    def adapt(self, ranker: Ranker, task: TrainingTask, revision: Revision) -> tuple[Ranker, TrainingSummary]:
        return hf.adapt_hf(self, cast("HfModel", ranker), task, revision)

    def continue_training(self, ranker: Ranker, task: TrainingTask) -> tuple[Ranker, TrainingSummary]:
        return hf.continue_hf(self, cast("HfModel", ranker), task)

    def load(self, directory: Path, docids: DocidTable) -> Ranker:
        return hf.load_model(self, directory, docids, self.run_context)
