"""Creates and loads the ranker for each kind of docid."""

from pathlib import Path
from typing import cast

from bmi_plugin import DocidTable
from bmi_plugin.adapters.hf.config import HfConfig
from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.adapters.hf.sequence_model import DigitModel, SequenceModel
from bmi_plugin.adapters.hf.term_model import TermModel
from bmi_plugin.adapters.serialization.encoder_model import EncoderModel
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.runtime.context import RunContext

HfModel = SequenceModel | TermModel
_MODEL_CLASSES: dict[str, type[HfModel]] = {"digits": DigitModel, "text": SequenceModel, "terms": TermModel}


def create_model(config: HfConfig, language_model: TextEncoder, docids: DocidTable) -> HfModel:
    """Return a ranker over `language_model`, in evaluation mode, with untrained added tokens."""
    model = _MODEL_CLASSES[docids.kind](config, cast(LanguageModel, language_model), docids)
    return model.to(language_model.context.hardware.device).eval()


def load_model(config: HfConfig, directory: Path, docids: DocidTable, context: RunContext) -> HfModel:
    """Return the ranker that was saved in `directory`. Raise `BmiError` if a file is missing or invalid."""
    model = EncoderModel.from_directory(
        directory, lambda language_model: create_model(config, language_model, docids), context, LanguageModel
    )
    return cast(HfModel, model)
