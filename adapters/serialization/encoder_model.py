"""The base class of the neural rankers, which saves and loads an encoder and the weights around it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bmi_plugin import BmiError, Ranker
from bmi_plugin.adapters.serialization.tensor_keys import get_stored_key
from bmi_plugin.adapters.serialization.validation import validate_saved_encoder
from bmi_plugin.errors import get_first_line
from bmi_plugin.modeling.chat_templates import validate_saved_template
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.hub import describe_missing_files
from bmi_plugin.runtime.context import RunContext

_ENCODER_DIRECTORY, _SPEC_FILE, _WEIGHTS_FILE = "encoder", "encoder.json", "decoder.safetensors"


class EncoderModel(nn.Module, Ranker):
    """A ranker with a query encoder. All tensors outside the encoder are saved in decoder.safetensors."""

    def __init__(self, encoder: TextEncoder) -> None:
        super().__init__()
        self.encoder, self.context = encoder, encoder.context

    def get_tokenizer(self) -> Any:
        return self.encoder.tokenizer

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def check_frozen_encoder(self, spec: EncoderSpec) -> None:
        """Raise `BmiError` unless `spec` loads this model's encoder. An update reads cached embeddings by `spec`."""
        current, saved = TextEncoder(spec).backend, self.encoder.backend
        current_weights, saved_weights = current.state_dict(), saved.state_dict()
        if (
            current.get_module_configs() != saved.get_module_configs()
            or current_weights.keys() != saved_weights.keys()
            or not all(current_weights[key].equal(weight.cpu()) for key, weight in saved_weights.items())
        ):
            raise BmiError(f"The encoder in {spec.model} is no longer the one that the run was trained with.")

    def save(self, directory: Path) -> None:
        self.encoder.save(directory / _ENCODER_DIRECTORY)
        (directory / _SPEC_FILE).write_text(self.encoder.spec.model_dump_json(exclude={"model"}), encoding="utf-8")
        tensors = {get_stored_key(key): tensor.contiguous() for key, tensor in self._get_decoder_state().items()}
        save_file(tensors, directory / _WEIGHTS_FILE)

    @classmethod
    def from_directory(
        cls,
        directory: Path,
        build_model: Callable[[TextEncoder], Self],
        context: RunContext,
        encoder_class: type[TextEncoder] = TextEncoder,
    ) -> Self:
        """Load `directory` into the model that `build_model` creates from the saved encoder.

        Raise `BmiError` if a file is missing or invalid.
        """
        try:
            model = build_model(_load_encoder(directory, context, encoder_class))
            tensors = load_file(directory / _WEIGHTS_FILE)
            state_keys = {get_stored_key(key): key for key in model._get_decoder_state()}
            if tensors.keys() != state_keys.keys():
                raise ValueError(f"the tensor keys in {_WEIGHTS_FILE} do not match the run's settings")
            model.load_state_dict({state_keys[key]: tensor for key, tensor in tensors.items()}, strict=False)
        except (OSError, ValueError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
            raise BmiError(f"The model in {directory} is damaged: {get_first_line(error)}") from None
        return model.to(context.hardware.device).eval()

    def _get_decoder_state(self) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in self.state_dict().items() if not key.startswith("encoder.")}


def _load_encoder(model_directory: Path, context: RunContext, encoder_class: type[TextEncoder]) -> TextEncoder:
    directory = model_directory / _ENCODER_DIRECTORY
    if not (directory / "model.safetensors").is_file() or describe_missing_files(directory):
        raise FileNotFoundError("the encoder's weights, config.json or tokenizer are missing")
    validate_saved_encoder(directory)
    spec_fields = json.loads((model_directory / _SPEC_FILE).read_text(encoding="utf-8"))
    spec = encoder_class.spec_class(**{**spec_fields, "model": str(directory)})
    if spec.modules:  # only the sentence-transformers backend renders a chat template
        validate_saved_template(directory)
    return encoder_class(spec, context)
