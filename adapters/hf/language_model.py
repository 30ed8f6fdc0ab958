"""A pretrained language model that decodes docids after a query: in one teacher-forced pass, or step by step."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import regex
import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from bmi_plugin import BmiError
from bmi_plugin.adapters.decoding.step import Step
from bmi_plugin.adapters.hf.attention import ATTENTION_NAME, BeamLayout, register_attention
from bmi_plugin.adapters.hf.config import LanguageModelSpec
from bmi_plugin.data.segmentation import normalize_text
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.loading import load_pretrained
from bmi_plugin.modeling.packed_linear import PackedLinear
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.modeling.transformer_backend import TransformerBackend, count_positions
from bmi_plugin.runtime.device import Hardware

_WORD = regex.compile(r"\w+")

StepDecoder = Callable[[Tensor, Step], Tensor]
"""Maps the embedding of each row's last token to its state [rows, hidden size]. It is called once for each level."""


class _LanguageBackend(TransformerBackend):
    @property
    def transformer(self) -> Any:
        return self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model.base_model

    def forward(self, tokens: TokenBatch) -> Tensor:
        # The faster pass fuses the projections, which it cannot do once LoRA has wrapped them.
        if self._model_type == "t5" and isinstance(self.transformer.block[0].layer[0].SelfAttention.q, PackedLinear):
            return super().forward(tokens)
        return self.transformer(input_ids=tokens.ids, attention_mask=tokens.mask).last_hidden_state

    def _load_model(self, config: Any, hardware: Hardware) -> Any:
        assert isinstance(self.spec, LanguageModelSpec)
        loader, classes = (
            (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
            if config.is_encoder_decoder
            else (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        )
        # BERT and its derivatives also have a causal class.
        is_encoder = not config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if is_encoder or type(config) not in classes:
            raise BmiError(
                f"hf needs an encoder-decoder or decoder-only model, but {self.spec.short_name} is a "
                f"{config.model_type} model. nci and probe accept encoders."
            )
        config.update(_get_decoder_layer_overrides(self.spec, config))
        register_attention()
        options = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": ATTENTION_NAME}
        return load_pretrained(loader, self.spec.model, config=config, **options)


def _get_decoder_layer_overrides(spec: LanguageModelSpec, config: Any) -> dict[str, int]:
    if spec.decoder_layers is None:
        return {}
    key = next((key for key in ("num_decoder_layers", "decoder_layers") if hasattr(config, key)), None)
    if key is None:
        raise BmiError(f"decoder_layers={spec.decoder_layers}: {spec.short_name} has no separate decoder. Use layers.")
    if spec.decoder_layers > getattr(config, key):
        raise BmiError(
            f"decoder_layers={spec.decoder_layers}: {spec.short_name} has only {getattr(config, key)} decoder layers."
        )
    return {key: spec.decoder_layers}


class LanguageModel(TextEncoder):
    """A text encoder that can also decode. A decoder-only model reads the query as its prompt.

    A state is the input of the model's output layer, which is not run: the caller projects onto candidate tokens.
    """

    spec_class = LanguageModelSpec
    spec: LanguageModelSpec

    def _load_backend(self) -> TransformerBackend:
        return _LanguageBackend(self.spec, self.context.hardware)

    def _normalize_texts(self, texts: Iterable[str]) -> Iterable[str]:
        if self.spec.words_only:
            texts = (" ".join(_WORD.findall(normalize_text(text))) for text in texts)
        # With a leading space, byte-level BPE gives the first word the same tokens as it has inside a text.
        return (" " + text if text else text for text in super()._normalize_texts(texts))

    @property
    def is_encoder_decoder(self) -> bool:
        return self.model.config.is_encoder_decoder

    @property
    def output_embeddings(self) -> Tensor:
        return self.model.get_output_embeddings().weight  # [vocabulary, hidden size]

    @property
    def max_docid_tokens(self) -> int:
        """The number of tokens that the position embeddings and any sliding attention window leave for a docid."""
        position_count = count_positions(self.model)
        position_count = min(position_count, getattr(self.model.config, "sliding_window", None) or position_count)
        return position_count - (0 if self.is_encoder_decoder else self.max_tokens)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        """Return the decoder's input embeddings of `token_ids`."""
        decoder = self.model.get_decoder() if self.is_encoder_decoder else self.model
        return decoder.get_input_embeddings()(token_ids)

    def prepare_training(self, dropout: float, tune_embeddings: bool) -> None:
        self.requires_grad_(True)
        super().prepare_training(dropout, tune_embeddings)
        self.output_embeddings.requires_grad_(tune_embeddings)

    def decode_sequences(self, queries: TokenBatch, embeddings: Tensor) -> Tensor:
        """Map the docids' `embeddings` [queries x docids per query, length, dimension] to their states."""
        repeat_count, length = len(embeddings) // len(queries.ids), embeddings.shape[1]
        mask = queries.mask.repeat_interleave(repeat_count, 0)
        if self.is_encoder_decoder:
            encoded = BaseModelOutput(last_hidden_state=self(queries).repeat_interleave(repeat_count, 0))
            return self.compute_states(
                encoder_outputs=encoded, attention_mask=mask, decoder_inputs_embeds=embeddings, use_cache=False
            )
        prompts = self.embed_tokens(queries.ids).repeat_interleave(repeat_count, 0)
        mask = torch.cat([mask, mask.new_ones(len(mask), length)], 1)  # the padding is between a query and its docid
        inputs = {"inputs_embeds": torch.cat([prompts, embeddings], 1), "position_ids": mask.cumsum(1) - 1}
        return self.compute_states(**inputs, attention_mask=mask, use_cache=False)[:, -length:]

    def start_decoding(self, queries: TokenBatch) -> StepDecoder:
        """Read `queries`, and return the function that decodes the steps of their beams."""
        docid_cache, query_cache = transformers.DynamicCache(), transformers.DynamicCache()
        inputs: dict[str, Any] = {"cache": docid_cache, "use_cache": True}
        if self.is_encoder_decoder:
            inputs["cache"] = transformers.EncoderDecoderCache(docid_cache, query_cache)
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=self(queries))
            inputs["attention_mask"] = queries.mask[:, None, None]  # transformers does not resize a 4D mask
        else:
            self.model.base_model(input_ids=queries.ids, attention_mask=queries.mask, cache=query_cache, use_cache=True)

        def decode_step(embeddings: Tensor, step: Step) -> Tensor:
            docid_cache.reorder_cache(cast(torch.LongTensor, step.parent_rows))
            if self.is_encoder_decoder:
                layout = BeamLayout(step, queries.mask, ())
                return self.compute_states(**inputs, decoder_inputs_embeds=embeddings[:, None], beam_layout=layout)[
                    :, 0
                ]
            layout = BeamLayout(step, queries.mask, query_cache.layers)
            positions = queries.mask.sum(1, keepdim=True)[step.query_indices] + step.level
            return self.compute_states(
                **inputs, inputs_embeds=embeddings[:, None], position_ids=positions, beam_layout=layout
            )[:, 0]

        return decode_step

    def compute_states(self, **inputs: Any) -> Tensor:
        """Run the model on `inputs`, and return the states [batch, length, hidden size]."""
        states = []

        def capture_states(output_layer: Any, arguments: tuple[Tensor]) -> Tensor:
            states.append(arguments[0])
            return arguments[0][:, :0]  # so that the layer computes no logits

        with self.model.get_output_embeddings().register_forward_pre_hook(capture_states):
            self.model(**inputs)
        return states[0]
