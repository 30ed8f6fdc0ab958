"""Residual and product quantization with faiss."""

from typing import Any, Literal

import faiss
import numpy as np

from bmi_plugin.data.docids import Code

QuantizationMethod = Literal["residual", "product"]


def quantize_vectors(
    vectors: np.ndarray, method: QuantizationMethod, digit_count: int, bits: int, seed: int
) -> list[Code]:
    """Return a code of `digit_count` digits for each row of `vectors`. Codes can collide."""
    if len(vectors) == 1:
        return [(0,) * digit_count]
    if method == "product":  # subvectors must have equal lengths
        vectors = np.pad(vectors, ((0, 0), (0, -vectors.shape[1] % digit_count)))
    elif len(vectors) < vectors.shape[1]:  # faiss's PCA needs as many rows as columns. This preserves all distances
        vectors = np.linalg.qr(vectors.T, mode="r").T
    bits = min(bits, len(vectors).bit_length() - 1)  # a codebook needs a training vector for each entry
    quantizer = _create_quantizer(method, vectors.shape[1], digit_count, bits)
    quantizer.cp.seed = seed % 2**31
    quantizer.cp.min_points_per_centroid = 1  # otherwise faiss prints a warning for a small collection
    quantizer.train(vectors)
    return list(map(tuple, faiss.unpack_bitstrings(quantizer.compute_codes(vectors), digit_count, bits).tolist()))


def _create_quantizer(method: QuantizationMethod, dimension: int, digit_count: int, bits: int) -> Any:
    if method == "product":
        return faiss.ProductQuantizer(dimension, digit_count, bits)
    quantizer = faiss.ResidualQuantizer(dimension, digit_count, bits)
    # Greedy encoding makes a prefix the nearest coarser code. Training keeps faiss's progressive-dimension k-means,
    # because plain k-means puts nearly all high-dimensional residuals into one cluster.
    quantizer.max_beam_size = 1
    return quantizer
