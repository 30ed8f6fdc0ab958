"""The fast path of `TextEncoder`: a transformers checkpoint with mean or CLS pooling."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from bmi_plugin.errors import BmiError
from bmi_plugin.modeling import t5
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.loading import load_pretrained, load_tokenizer
from bmi_plugin.modeling.sentence_config import DEFAULT_MAX_TOKENS, NO_TOKEN_LIMIT
from bmi_plugin.modeling.tokenization import TokenBatch, TokenIds, tokenize_texts
from bmi_plugin.runtime.device import Hardware


class TransformerBackend(nn.Module):
    def __init__(self, spec: EncoderSpec, hardware: Hardware) -> None:
        super().__init__()
        self.spec = spec
        config = load_pretrained(transformers.AutoConfig, spec.model)
        config.update(get_layer_overrides(spec, config))
        self.model = self._load_model(config, hardware)
        self.tokenizer = load_tokenizer(spec.model)
        self._model_type: str = config.model_type
        self._position_count = count_positions(self.transformer)
        self.is_capturable = self._model_type in ("t5", "bert")
        self.hidden_size: int = config.hidden_size
        self._has_projection = self._model_type == "dpr" and config.projection_dim > 0
        self.embedding_dimension: int = config.projection_dim if self._has_projection else self.hidden_size
        self.max_tokens: int = min(
            spec.max_tokens or DEFAULT_MAX_TOKENS, self.tokenizer.model_max_length, self._position_count
        )

    def _load_model(self, config: Any, hardware: Hardware) -> Any:
        # In bfloat16 on a CPU, eager attention takes half the time of the fused kernel.
        attention_options = {"attn_implementation": "eager"} if hardware == ("cpu", "bfloat16") else {}
        return load_pretrained(
            _select_loader(self.spec, config), self.spec.model, config=config, dtype=torch.float32, **attention_options
        )

    @property
    def transformer(self) -> Any:
        """The submodule of `model` that returns token states."""
        return self.model.base_model.bert_model if self._model_type == "dpr" else self.model

    def tokenize(self, texts: Iterable[str]) -> TokenIds:
        return tokenize_texts(self.tokenizer, (self.spec.prefix + text for text in texts), self.max_tokens)

    def forward(self, tokens: TokenBatch) -> Tensor:
        if self._model_type == "t5":
            return t5.encode_tokens(self.model.encoder, tokens)
        if (excess := tokens.ids.shape[1] - self._position_count) > 0:  # padding beyond the position embeddings
            states = self(TokenBatch(tokens.ids[:, :-excess], tokens.mask[:, :-excess]))
            return functional.pad(states, (0, 0, 0, excess))
        # Given a 2D mask, transformers checks whether there is any padding, which synchronizes with the host.
        mask = t5.create_padding_bias(tokens.mask) if self._model_type == "bert" else tokens.mask
        return self.transformer(input_ids=tokens.ids, attention_mask=mask, return_dict=True).last_hidden_state

    def pool(self, states: Tensor, tokens: TokenBatch) -> Tensor:
        if self.spec.pooling == "cls":
            pooled = states[:, 0].float()
        else:
            pooled = (states.float() * tokens.mask[..., None]).sum(1) / tokens.mask.sum(1, keepdim=True)
        if self._has_projection:
            pooled = self.model.base_model.encode_proj(pooled).float()
        return functional.normalize(pooled) if self.spec.normalize else pooled

    def get_module_configs(self) -> list[dict[str, Any]]:
        return []

    def save(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)


def _select_loader(spec: EncoderSpec, config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if config.is_encoder_decoder:
        raise BmiError(f"{spec.model} is a {config.model_type} model, whose encoder cannot be used alone.")
    # AutoModel loads every DPR checkpoint as a question encoder.
    return transformers.DPRContextEncoder if config.architectures == ["DPRContextEncoder"] else transformers.AutoModel


def get_layer_overrides(spec: EncoderSpec, config: Any) -> dict[str, Any]:
    """Return the values of a transformers `config` that keep only the first `spec.layers` layers."""
    if spec.layers is None:
        return {}
    if spec.layers > config.num_hidden_layers:
        raise BmiError(f"layers={spec.layers}: {spec.model} has only {config.num_hidden_layers} layers.")
    layer_types = getattr(config, "layer_types", None)
    return {"num_hidden_layers": spec.layers} | ({"layer_types": layer_types[: spec.layers]} if layer_types else {})


def count_positions(model: Any) -> int:
    """Return the maximum sequence length that the model's position embeddings allow."""
    position_count = getattr(model.config, "max_position_embeddings", None) or 0
    if position_count <= 0:
        return NO_TOKEN_LIMIT
    # RoBERTa and its derivatives number positions from padding_idx + 1.
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return position_count if padding_index is None else position_count - padding_index - 1
