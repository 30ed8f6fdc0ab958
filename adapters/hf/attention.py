"""An attention function for transformers, with which all beams of a query read one copy of its keys and values.

In a decoding step, the model's batch has one token for each row of the `Step`, and its cache holds only docid tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from bmi_plugin.adapters.decoding.step import Step

ATTENTION_NAME = "bmi_shared_query"


class BeamLayout(NamedTuple):
    """The argument `beam_layout` of a model's forward pass, which transformers passes on to the attention function."""

    step: Step
    query_mask: Tensor  # [queries, length], False on padding
    prompt_layers: Sequence[Any]
    """The cache layers of the queries in a decoder-only model. Empty for an encoder-decoder."""


def register_attention() -> None:
    """Make `ATTENTION_NAME` a valid `attn_implementation`. Without a `beam_layout`, it is the same as "sdpa"."""
    transformers.AttentionInterface.register(ATTENTION_NAME, _compute_attention)
    transformers.AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)


def _compute_attention(
    module: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *arguments: Any,
    beam_layout: BeamLayout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Map `query` [rows, heads, 1, head size] to [rows, 1, heads, head size]."""
    if beam_layout is None:
        return sdpa_attention_forward(module, query, keys, values, *arguments, **options)
    scale = options.get("scaling") or query.shape[3] ** -0.5
    query = query[:, :, 0].unflatten(1, (keys.shape[1], -1)) * scale  # [rows, key heads, group size, head size]
    if not module.is_causal:  # cross-attention, whose keys and values are [queries, key heads, length, head size]
        weights = _score_shared_keys(query, keys, beam_layout).softmax(3)
        return _multiply_shared(weights, values, beam_layout.step).flatten(1, 2)[:, None], None
    scores = query @ keys.mT  # [rows, key heads, group size, docid tokens]
    if (position_bias := options.get("position_bias")) is not None:
        scores = scores + position_bias.view(scores.shape[1:])
    if beam_layout.prompt_layers:
        prompt = beam_layout.prompt_layers[module.layer_idx]
        weights = torch.cat([scores, _score_shared_keys(query, prompt.keys, beam_layout)], 3).softmax(3)
        docid_weights, prompt_weights = weights.tensor_split([scores.shape[3]], 3)
        attended = docid_weights @ values + _multiply_shared(prompt_weights, prompt.values, beam_layout.step)
    else:
        attended = scores.softmax(3) @ values
    return attended.flatten(1, 2)[:, None], None


def _score_shared_keys(query: Tensor, keys: Tensor, layout: BeamLayout) -> Tensor:
    is_padding = ~layout.query_mask[layout.step.query_indices, None, None]
    return _multiply_shared(query, keys.mT, layout.step).masked_fill_(is_padding, -torch.inf)


def _multiply_shared(inputs: Tensor, matrices: Tensor, step: Step) -> Tensor:
    """Multiply `inputs` [rows, key heads, group size, m] by their query's `matrices` [queries, key heads, m, n]."""
    grid = step.scatter_to_grid(inputs, 0).transpose(1, 2)  # [queries, key heads, slots, group size, m]
    products = (grid.flatten(2, 3) @ matrices).unflatten(2, grid.shape[2:4])
    return step.gather_from_grid(products.transpose(1, 2))
