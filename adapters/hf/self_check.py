"""Rejects an architecture for which batched training or step-by-step decoding differs from its plain forward pass."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bmi_plugin import BmiError, DocidTable
from bmi_plugin.adapters.decoding.step import Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.errors import get_first_line
from bmi_plugin.modeling.loading import silence_transformers
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.storage.arrays import RaggedArray

_QUERY_LENGTHS, _DOCID_LENGTH = (5, 2), 3
_MAX_RELATIVE_ERROR = 1e-3


@torch.no_grad()
def check_decoding(language_model: LanguageModel) -> None:
    """Raise `BmiError` unless both methods of `language_model` give the states of unpadded, uncached passes."""
    rng, vocabulary_size = np.random.default_rng(0), len(language_model.output_embeddings)
    query_ids = RaggedArray(rng.integers(vocabulary_size, size=sum(_QUERY_LENGTHS)), np.array(_QUERY_LENGTHS))
    docid_ids = torch.from_numpy(rng.integers(vocabulary_size, size=(2 * len(query_ids), _DOCID_LENGTH)))
    docid_ids[:, 0] = docid_ids[0, 0]  # the start token
    queries, name = TokenBatch.pad(query_ids, "cpu"), language_model.spec.short_name
    message = f"hf does not support {name}, a {language_model.model.config.model_type} model"
    try:
        with silence_transformers():
            embeddings = language_model.embed_tokens(docid_ids)  # [two docids for each query, length, dimension]
            prompts = [torch.tensor([ids]) for ids in query_ids.iterate_lists() for _ in range(2)]
            expected = torch.cat(
                [_decode_plainly(language_model, *pair) for pair in zip(prompts, docid_ids, strict=True)]
            )
            results = {
                "padded batches": language_model.decode_sequences(queries, embeddings),
                "beams that share a query": _decode_in_steps(language_model, queries, embeddings),
            }
    except Exception as error:  # the failures of an unknown architecture have no common type
        raise BmiError(f"{message}: {get_first_line(error)}") from None
    for method, states in results.items():
        if not (states - expected).norm() <= _MAX_RELATIVE_ERROR * expected.norm():
            raise BmiError(f"{message}: its states for {method} differ from those of its plain forward pass.")


def _decode_plainly(language_model: LanguageModel, query_ids: Tensor, docid_ids: Tensor) -> Tensor:
    if language_model.is_encoder_decoder:
        return language_model.compute_states(input_ids=query_ids, decoder_input_ids=docid_ids[None])
    return language_model.compute_states(input_ids=torch.cat([query_ids, docid_ids[None]], 1))[:, -len(docid_ids) :]


def _decode_in_steps(language_model: LanguageModel, queries: TokenBatch, embeddings: Tensor) -> Tensor:
    decode_step, trie = language_model.start_decoding(queries), Trie(DocidTable(("",), (((0,),),)))
    rows, query_count = torch.arange(len(embeddings)), len(queries.ids)

    def decode_rows(level: int, active_rows: Tensor, parent_rows: Tensor) -> Tensor:
        step = Step.from_rows(trie, 0, query_count, active_rows // 2, 0 * active_rows, parent_rows)
        return decode_step(embeddings[active_rows, level], replace(step, level=level))

    first_states = decode_rows(0, rows[::2], rows[:query_count])[rows // 2]
    return torch.stack([first_states, decode_rows(1, rows, rows // 2), decode_rows(2, rows, rows)], 1)
