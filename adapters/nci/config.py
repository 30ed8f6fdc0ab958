"""The options and model sizes of the NCI and DSI retrievers."""

from math import ceil
from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from bmi_plugin import option
from bmi_plugin.adapters.base import SampledRetriever
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.hub import DEFAULT_ENCODER

PAWA_HELP = "use the prefix-aware weight-adaptive (PAWA) head"
_RANDOM_START_LAYERS = 2


class ModelSize(NamedTuple):
    """The default encoder and the decoder dimensions of one model size."""

    encoder: str
    layer_count: int
    hidden_size: int
    feed_forward_size: int
    head_count: int
    pawa_layer_count: int = 4
    pawa_feed_forward_size: int = 2048


MODEL_SIZES = {
    "micro": ModelSize("google/bert_uncased_L-2_H-128_A-2", 1, 128, 512, 2, 1, 512),
    "compact": ModelSize(DEFAULT_ENCODER, 1, 384, 768, 6, 1, 768),
    "tiny": ModelSize("google/t5-efficient-tiny", 2, 256, 1024, 4),
    "mini": ModelSize("google/t5-efficient-mini", 2, 384, 1536, 8),
    "small": ModelSize("google-t5/t5-small", 3, 512, 2048, 8),
    "base": ModelSize("google-t5/t5-base", 6, 768, 3072, 12),
}


class Seq2SeqConfig(SampledRetriever):
    """The options of `nci` and `dsi`."""

    size: Literal["micro", "compact", "tiny", "mini", "small", "base"] = option(
        "compact", "micro, compact, tiny, mini, small or base"
    )
    layers: int | None = option(None, "number of encoder layers to keep; the decoder gets half as many", ge=1)
    encoder: str | None = option(None, "hub name or local directory; none: the encoder for size")
    warm_start: bool = option(True, "start from the probe's node vectors")
    ranking: bool = option(True, "with warm_start, train a ranking loss and add each leaf's logit to its code's score")
    synthetic_share: float = option(
        0.75, "fraction of the warm start's spans that get a synthetic query embedding", ge=0, le=1
    )
    decoder: bool = option(True, "use the T5 decoder and PAWA; false scores with the node vectors only")
    pawa: bool = option(False, PAWA_HELP)
    init: Literal["identity", "random"] = option(
        "identity", "the decoder's initialization: identity, or random as in T5"
    )
    consistency: float = option(0.0, "weight of the consistency loss", ge=0)
    end_step: bool = option(False, "softmax over all digits and an end token, instead of a node's children")
    length_penalty: float = option(0.0, "scores are divided by the code's length to this power", ge=0)
    epochs: float | None = option(None, "used without --steps or --minutes; none: by encoder and warm_start", gt=0)
    batch: int = option(128, "samples in a batch", ge=1)
    accumulation: int = option(1, "batches in an optimizer step", ge=1, le=100_000)
    encoder_rate: float | None = option(None, "peak learning rate of the encoder; none: by size and warm_start", ge=0)
    decoder_rate: float | None = option(None, "peak learning rate of the decoder; none: by size and warm_start", ge=0)
    digit_rate: float | None = option(3e-2, "peak learning rate of the digit embeddings; none: decoder_rate", ge=0)
    embedding_rate: float | None = option(
        3e-3, "peak learning rate of tuned token embeddings; none: encoder_rate", ge=0
    )
    warmup: float = option(0.05, "fraction of the budget for learning rate warm-up", ge=0, le=1)
    decay: float = option(0.6, "last fraction of the budget, over which the learning rates decay to zero", ge=0, le=1)
    weight_decay: float = option(1e-4, "AdamW's weight decay", ge=0)
    dropout: float = option(0.0, "dropout probability in all layers", ge=0, lt=1)
    tune_embeddings: bool | None = option(
        None, "train the encoder's token embeddings; none: only with warm_start=false"
    )
    keep_best: bool = option(True, "end with the weights that had the best dev Rec@1")
    query_tokens: int = option(64, "maximum query length in tokens", ge=4)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if not self.decoder and (not self.warm_start or self.end_step or self.consistency):
            raise ValueError("decoder=false needs warm_start=true, end_step=false and consistency=0")
        if self.length_penalty and not self.end_step:
            raise ValueError("length_penalty needs end_step=true")
        return self

    @property
    def encoder_name(self) -> str:
        return self.encoder or MODEL_SIZES[self.size].encoder

    @property
    def _has_default_encoder(self) -> bool:
        return self.size == "compact" and self.encoder is None

    def resolve_encoder(self) -> EncoderSpec:
        spec = EncoderSpec.resolve(self.encoder_name)
        # A decoder without a warm start needs many steps, and the encoder's layers dominate their cost.
        is_truncated = not self.warm_start and self._has_default_encoder
        layers = self.layers or spec.layers or (_RANDOM_START_LAYERS if is_truncated else None)
        return spec.model_copy(update={"max_tokens": self.query_tokens, "layers": layers})

    def get_warm_start_spec(self) -> EncoderSpec:
        """Return the encoder without the limit `query_tokens`, so that it shares embeddings with the index encoder."""
        spec, max_tokens = self.get_encoder_spec(), EncoderSpec.resolve(self.encoder_name).max_tokens
        return spec.model_copy(update={"max_tokens": max_tokens})

    @property
    def resolved_encoder_rate(self) -> float:
        default_rate = 1e-4 * self._get_warm_scale() if self.warm_start else 5e-4 * self._get_rate_scale()
        return default_rate if self.encoder_rate is None else self.encoder_rate

    @property
    def resolved_decoder_rate(self) -> float:
        default_rate = 1e-3 * self._get_warm_scale() if self.warm_start else 1e-3 * self._get_rate_scale()
        return default_rate if self.decoder_rate is None else self.decoder_rate

    def _get_warm_scale(self) -> float:
        """The default encoder is already trained for retrieval, and joint training at the full rates degrades it."""
        return 0.2 if self._has_default_encoder else 1.0

    def _get_rate_scale(self) -> float:
        """At equal rates, an Adam step changes a layer's output in proportion to the layer's width."""
        return MODEL_SIZES["micro"].hidden_size / self.model_size.hidden_size

    @property
    def tunes_embeddings(self) -> bool:
        return not self.warm_start if self.tune_embeddings is None else self.tune_embeddings

    @property
    def model_size(self) -> ModelSize:
        size = MODEL_SIZES[self.size]
        return size._replace(layer_count=ceil(self.layers / 2)) if self.layers else size

    def default_steps(self, samples: int) -> int:
        epochs = self.epochs or (self._get_warm_scale() if self.warm_start else 20)
        return ceil(epochs * ceil(samples / self.batch) / self.accumulation)
