"""The strategy whose codebooks are learned by gradient descent."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING

from bmi_plugin import Code, clustering, option
from bmi_plugin.strategies.quantized import QuantizationStrategy

if TYPE_CHECKING:
    import numpy as np

_MAX_DEFAULT_STEPS, _DOCUMENTS_PER_STEP = 200, 5


class Rqvae(QuantizationStrategy):
    """TIGER's RQ-VAE: residual quantization of the latent vector of a trained autoencoder."""

    name = "rqvae"
    bits: int = option(8, "bits per digit", ge=1, le=12)
    balanced: bool = option(False, "assign the last digit by Sinkhorn, as in LC-Rec, so that fewer codes collide")
    latent: int = option(32, "dimension of the latent vector", ge=1, le=1024)
    steps: int | None = option(None, "training steps; none: 200, and fewer below 1,000 documents", ge=1, le=100_000)

    def quantize_vectors(self, vectors: np.ndarray, seed: int) -> list[Code]:
        steps = self.steps or min(_MAX_DEFAULT_STEPS, ceil(len(vectors) / _DOCUMENTS_PER_STEP))
        with self.run_context.progress.track_task("Training the RQ-VAE", steps) as update_progress:
            return clustering.learn_codes(
                vectors,
                digit_count=self.digits,
                bits=self.bits,
                latent_size=self.latent,
                steps=steps,
                balanced=self.balanced,
                seed=seed,
                update_progress=update_progress,
            )
