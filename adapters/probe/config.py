"""The options of the probe retriever, and the default training schedule of node vectors."""

from math import ceil

from bmi_plugin import option
from bmi_plugin.adapters.base import SampledRetriever
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.hub import DEFAULT_ENCODER

NODE_BATCH_SIZE, MIN_NODE_STEPS = 512, 50
_NODE_EPOCHS, _TARGET_NODE_STEPS, _MAX_BATCH_MULTIPLIER = 12, 768, 16


def compute_node_batch_size(sample_count: int, steps: int | None = None) -> int:
    """Return a batch size that grows with `sample_count`, and shrinks again if `steps` exceeds the target.

    Each node vector then gets about as many updates, from about as many samples, at any collection size.
    """
    multiplier = _NODE_EPOCHS * sample_count / NODE_BATCH_SIZE / max(_TARGET_NODE_STEPS, steps or 0)
    return NODE_BATCH_SIZE * min(_MAX_BATCH_MULTIPLIER, max(1, round(multiplier)))


def compute_node_step_count(sample_count: int, multiplier: float = 1) -> int:
    """Return `multiplier` times the default number of steps that train node vectors on `sample_count` samples."""
    return max(MIN_NODE_STEPS, ceil(multiplier * _NODE_EPOCHS * sample_count / compute_node_batch_size(sample_count)))


class ProbeConfig(SampledRetriever):
    """The options of `probe`."""

    encoder: str = option(DEFAULT_ENCODER, "hub name or local directory")
    layers: int | None = option(None, "number of encoder layers to keep", ge=1)

    def resolve_encoder(self) -> EncoderSpec:
        spec = EncoderSpec.resolve(self.encoder)
        return spec.model_copy(update={"layers": self.layers or spec.layers})

    def default_steps(self, samples: int) -> int:
        return compute_node_step_count(samples)
