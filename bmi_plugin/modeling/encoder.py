"""A pretrained text encoder, which maps texts to token ids, token states and pooled embeddings."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bmi_plugin import modeling
from bmi_plugin.data.sequences import Texts
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.loading import silence_transformers
from bmi_plugin.modeling.packed_linear import pack_linears
from bmi_plugin.modeling.tokenization import TokenBatch, TokenIds, batch_by_length, tokenize_content
from bmi_plugin.modeling.transformer_backend import TransformerBackend
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.device import use_seed
from bmi_plugin.runtime.processes import ProcessGroup
from bmi_plugin.storage.arrays import RaggedArray, split_range
from bmi_plugin.storage.journal import Journal

_TEXTS_PER_BLOCK = 2**15  # the texts of a block are sorted by length


class TextEncoder(nn.Module):
    """The model that `spec` describes, in evaluation mode. Raises `BmiError` if it cannot be loaded."""

    spec_class = EncoderSpec

    def __init__(self, spec: EncoderSpec, context: RunContext | None = None) -> None:
        super().__init__()
        self.spec, self.context = spec, context or RunContext()
        with use_seed(0):  # a checkpoint may lack weights that are never used, such as BERT's pooler
            self.backend = self._load_backend()
        pack_linears(self.backend)
        self.tokenizer = self.backend.tokenizer
        self.max_tokens = self.backend.max_tokens
        self.hidden_size = self.backend.hidden_size
        """The dimension of the token states."""
        self.embedding_dimension = self.backend.embedding_dimension
        """The dimension of the pooled embeddings."""
        self.is_capturable = self.backend.is_capturable
        """Whether `forward` and `pool` are free of host synchronization, as CUDA graph capture requires."""
        self.eval()

    def _load_backend(self) -> "TransformerBackend | modeling.SentenceBackend":
        # The lazy attribute avoids importing sentence-transformers, which takes seconds.
        spec = self.spec
        return modeling.SentenceBackend(spec) if spec.modules else TransformerBackend(spec, self.context.hardware)

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self.backend.model

    @property
    def token_embeddings(self) -> Tensor:
        return self.backend.transformer.get_input_embeddings().weight  # [vocabulary, input dimension]

    def prepare_training(self, dropout: float, tune_embeddings: bool) -> None:
        """Set every dropout probability, and freeze the token embeddings unless `tune_embeddings` is true."""
        self.token_embeddings.requires_grad_(tune_embeddings)
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
            elif isinstance(getattr(module, "dropout", None), float):  # T5's attention has no Dropout module
                module.__dict__["dropout"] = dropout

    def tokenize(self, texts: Sequence[str]) -> TokenIds:
        """Return the prefixed and truncated token ids. They are cached on `texts` if it is a `Texts`."""
        token_cache = texts.token_cache if isinstance(texts, Texts) else {}
        if self.spec not in token_cache:
            token_cache[self.spec] = self.backend.tokenize(self._normalize_texts(texts))
        return token_cache[self.spec]

    def tokenize_content(self, texts: Iterable[str], max_tokens: int | None = None) -> RaggedArray:
        """Return the first `max_tokens` token ids of each text, or all of them, without prefix and special tokens."""
        return tokenize_content(self.tokenizer, self._normalize_texts(texts), max_tokens)

    def find_template_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids that `tokenize` puts before and after the content of a text."""
        empty_ids, word_ids = self.tokenize(["", "a"]).iterate_lists()
        max_count = min(len(empty_ids), len(word_ids) - 1)
        leading_count = _count_equal_ids(empty_ids[:max_count], word_ids)
        trailing_count = _count_equal_ids(empty_ids[::-1][: max_count - leading_count], word_ids[::-1])
        ids = np.array(word_ids, np.int32)
        return ids[:leading_count], ids[len(ids) - trailing_count :]

    def _normalize_texts(self, texts: Iterable[str]) -> Iterable[str]:
        # Many tokenizers produce different tokens for NFD text. NFC is the form that models usually expect.
        return map(partial(unicodedata.normalize, "NFC"), texts) if self.spec.nfc else texts

    def forward(self, tokens: TokenBatch) -> Tensor:
        """Return the token states [texts, length, hidden size]."""
        return self.backend(tokens)

    def pool(self, states: Tensor, tokens: TokenBatch) -> Tensor:
        """Reduce `states` [texts, length, hidden size] to embeddings [texts, embedding dimension]."""
        return self.backend.pool(states, tokens)

    def embed(self, texts: Sequence[str], text_group: str) -> np.ndarray:
        """Return embeddings [texts, embedding dimension]. `text_group` names the texts in messages."""
        blocks = self.embed_blocks(texts, text_group, ProcessGroup(), Journal())
        return np.concatenate([np.zeros((0, self.embedding_dimension), np.float32), *blocks])

    def embed_blocks(
        self, texts: Sequence[str], text_group: str, processes: ProcessGroup, journal: Journal
    ) -> Iterator[np.ndarray]:
        """Yield the rows of `embed` in blocks, sharded over `processes`. `journal` stores the finished batches."""
        hardware, token_ids = self.context.hardware, self.tokenize(texts)
        self.context.truncations.add_records(token_ids.get_truncation(text_group))
        title = f"Embedding {text_group} with {self.spec.short_name}"
        completed_tokens = 0
        with self.context.progress.track_task(title, len(token_ids.values) / processes.world_size) as update_bar:
            for block_range in split_range(len(texts), _TEXTS_PER_BLOCK):
                block = token_ids[block_range]
                vectors = np.zeros((len(block), self.embedding_dimension), np.float32)
                batches = batch_by_length(block.lengths, hardware.batch_tokens)
                with torch.no_grad(), hardware.autocast():
                    for batch in batches[processes.rank :: processes.world_size]:
                        batch_ids = block[batch]
                        key = (block_range.start + batch).tobytes()
                        pooled = journal.get_or_compute_batch(key, partial(self._embed_batch, batch_ids))
                        vectors[batch] = np.frombuffer(pooled, np.float32).reshape(len(batch), -1)
                        update_bar(completed_tokens := completed_tokens + len(batch_ids.values))
                yield processes.all_reduce_sum(vectors)

    def _embed_batch(self, token_ids: RaggedArray) -> bytes:
        tokens = TokenBatch.pad(token_ids, self.token_embeddings.device)
        return self.pool(self(tokens), tokens).cpu().numpy().tobytes()

    def save(self, directory: Path) -> None:
        with silence_transformers():
            self.backend.save(directory)


def _count_equal_ids(left: list[int], right: list[int]) -> int:
    """Return the length of the common prefix. `left` must not be longer than `right`."""
    return next((index for index, token_id in enumerate(left) if token_id != right[index]), len(left))
