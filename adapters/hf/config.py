"""The options of the `hf` retriever."""

from math import ceil

from bmi_plugin import option
from bmi_plugin.adapters.base import EncoderRetriever
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.hub import locate_model


class LanguageModelSpec(EncoderSpec):
    """A language model and its options. `layers` applies to the layers that read the query."""

    decoder_layers: int | None = option(None, "keep only the first layers of an encoder-decoder's decoder", ge=1)
    words_only: bool = option(False, "case-fold inputs and remove their punctuation before tokenizing")


class HfConfig(EncoderRetriever):
    """The options of `hf`."""

    model: str = option("google-t5/t5-small", "hub name or local directory of an encoder-decoder or decoder-only model")
    layers: int | None = option(None, "number of layers to keep in the encoder, or in a decoder-only model", ge=1)
    decoder_layers: int | None = option(None, "number of layers to keep in the decoder of an encoder-decoder", ge=1)
    lora: int = option(0, "rank of the LoRA adapters that are trained instead of the layers; 0: no LoRA", ge=0, le=1024)
    copy_bias: bool = option(True, "add a trained bias to the logits of docid tokens that occur in the query")
    min_terms: int = option(3, "terms that are decoded before a term set can identify its document", ge=1, le=16)
    resample: bool = option(True, "draw new spans of the documents at every step, instead of repeating the passages")
    query_share: float | None = option(
        None, "fraction of training samples that are not new spans; none: as among the run's samples", ge=0, le=1
    )
    epochs: float = option(3, "used without --steps or --minutes", gt=0)
    batch: int = option(32, "samples in a batch", ge=1)
    accumulation: int = option(1, "batches in an optimizer step", ge=1, le=100_000)
    encoder_rate: float | None = option(None, "peak learning rate of the encoder; none: decoder_rate", ge=0)
    decoder_rate: float | None = option(None, "peak learning rate of the decoder; none: by model and lora", ge=0)
    digit_rate: float = option(1e-2, "peak learning rate of the added tokens and the copy bias", ge=0)
    warmup: float = option(0.05, "fraction of the budget for learning rate warm-up", ge=0, le=1)
    decay: float = option(0.6, "last fraction of the budget, over which the learning rates decay to zero", ge=0, le=1)
    weight_decay: float = option(1e-4, "AdamW's weight decay", ge=0)
    dropout: float = option(0.0, "dropout probability in all layers", ge=0, lt=1)
    tune_embeddings: bool = option(False, "train the pretrained input and output token embeddings")
    keep_best: bool = option(True, "end with the weights that had the best dev Rec@1")
    query_tokens: int = option(64, "maximum query length in tokens", ge=4)

    def resolve_encoder(self) -> LanguageModelSpec:
        return LanguageModelSpec(
            model=str(locate_model(self.model)),
            max_tokens=self.query_tokens,
            layers=self.layers,
            decoder_layers=self.decoder_layers,
            nfc=True,
        )

    def default_steps(self, samples: int) -> int:
        return ceil(self.epochs * ceil(samples / self.batch) / self.accumulation)
