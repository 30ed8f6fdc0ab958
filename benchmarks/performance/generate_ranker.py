"""The baseline for trie-constrained search: `generate` of transformers with a vectorized trie mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LogitsProcessor, LogitsProcessorList, T5Config, T5ForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput

from bmi_plugin import DocidTable
from bmi_plugin.adapters.nci.attention import HEAD_DIMENSION
from bmi_plugin.adapters.nci.config import ModelSize
from bmi_plugin.adapters.nci.head import END_TOKEN, START_TOKEN
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.loading import silence_transformers
from bmi_plugin.modeling.tokenization import TokenBatch, batch_by_length

_END_STATE, _ROOT_STATE, _NO_TRANSITION = 0, 1, -1


class PrefixTable(LogitsProcessor):
    """The codes of `docids` as a dense transition table on `device`, which masks all beams with a few lookups.

    Each proper prefix is a state. The transition that completes a code holds -2 minus the document's row, and leads to
    the end state, which allows only the end token.
    """

    def __init__(self, docids: DocidTable, device: str) -> None:
        self.vocabulary: dict[tuple[int, int], int] = {}
        """The token of each position and digit."""
        transitions, state_count = {(_END_STATE, END_TOKEN): _END_STATE}, _ROOT_STATE + 1
        for row, code in docids.rows():
            tokens = [self.vocabulary.setdefault(key, END_TOKEN + 1 + len(self.vocabulary)) for key in enumerate(code)]
            state = _ROOT_STATE
            for token in tokens[:-1]:
                state = transitions.setdefault((state, token), state_count)
                state_count = max(state_count, state + 1)
            transitions[state, tokens[-1]] = -2 - row
        self.vocabulary_size = END_TOKEN + 1 + len(self.vocabulary)
        self.max_length = 1 + max(position for position, _ in self.vocabulary)
        table = torch.full((state_count, self.vocabulary_size), _NO_TRANSITION, dtype=torch.int32)
        table[torch.tensor(list(transitions)).unbind(1)] = table.new_tensor(list(transitions.values()))
        self._table = table.to(device)  # [states, vocabulary]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        """Mask `scores` [beams, vocabulary], given the prefixes `input_ids` [beams, length]."""
        states = self._follow_transitions(input_ids)[-1].clamp(min=_END_STATE)
        return scores.masked_fill(self._table[states] == _NO_TRANSITION, -torch.inf)

    def get_rows(self, sequences: Tensor) -> Tensor:
        """Return the document row of each of `sequences` [beams, length], or a negative number if it has no code."""
        return -2 - torch.stack(self._follow_transitions(sequences)).amin(0)

    def _follow_transitions(self, sequences: Tensor) -> list[Tensor]:
        """Return the table entry [beams] after each token of `sequences`, whose first token is the start token."""
        entries = [self._table.new_full((len(sequences),), _ROOT_STATE)]
        for tokens in sequences.T[1:]:
            entries.append(self._table[entries[-1].clamp(min=_END_STATE), tokens])
        return entries


class GenerateRanker:
    """A T5 model of the dimensions in `size`, with a digit vocabulary, random weights and no PAWA."""

    def __init__(
        self,
        encoder: TextEncoder,
        size: ModelSize,
        prefixes: PrefixTable,
        device: str,
        dtype: torch.dtype,
        **config_options: Any,
    ) -> None:
        encoder_config = encoder.model.config
        self.has_t5_encoder = (encoder_config.model_type, encoder.hidden_size) == ("t5", size.hidden_size)
        self.encoder, self.prefixes, self.device, self.dtype = encoder, prefixes, device, dtype
        config = T5Config(
            vocab_size=prefixes.vocabulary_size,
            d_model=size.hidden_size,
            d_kv=HEAD_DIMENSION,
            d_ff=size.feed_forward_size,
            num_heads=size.head_count,
            num_layers=encoder_config.num_layers if self.has_t5_encoder else 1,
            num_decoder_layers=size.layer_count,
            **config_options,
        )
        self.model = T5ForConditionalGeneration(config)
        self.model.encoder.embed_tokens = nn.Embedding(*encoder.token_embeddings.shape[:2])
        self.model.to(device, dtype).eval()
        if not self.has_t5_encoder:
            encoder.to(device)

    @torch.no_grad()
    def _prepare_inputs(self, tokens: TokenBatch) -> dict[str, Any]:
        """`generate` cannot run another encoder, so it gets the states of `TextEncoder`, resized to its hidden size."""
        if self.has_t5_encoder:
            return {"input_ids": tokens.ids}
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            states = self.encoder(tokens)  # [queries, length, encoder hidden size]
        resized = nn.functional.pad(states, (0, self.model.config.d_model - states.shape[2])).to(self.dtype)
        return {"encoder_outputs": BaseModelOutput(last_hidden_state=resized)}

    def rank(self, queries: Sequence[str], beam: int, batch_size: int) -> list[list[int]]:
        """Return the document rows for each query, in descending score order."""
        token_ids = self.encoder.tokenize(queries)
        rankings: list[list[int]] = [[] for _ in queries]
        for batch in batch_by_length(token_ids.lengths, 2**20, batch_size):
            tokens = TokenBatch.pad(token_ids[batch], self.device)
            with silence_transformers():
                sequences = self.model.generate(
                    **self._prepare_inputs(tokens),
                    attention_mask=tokens.mask.long(),
                    decoder_start_token_id=START_TOKEN,
                    num_beams=beam,
                    num_return_sequences=beam,
                    # The longest codes need no end token, which saves one step.
                    max_new_tokens=self.prefixes.max_length,
                    length_penalty=0.0,
                    logits_processor=LogitsProcessorList([self.prefixes]),
                )
            batch_rows = self.prefixes.get_rows(torch.as_tensor(sequences)).view(len(batch), beam)
            for index, rows in zip(batch, batch_rows.tolist(), strict=True):
                rankings[index] = [row for row in rows if row >= 0]
        return rankings
