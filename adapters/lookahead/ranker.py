"""Ranks documents by their log-probability plus a lexical score, which also guides the selection of beams."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from bmi_plugin import BmiError, Corpus, GenerativeRanker, Ranker, Rankings
from bmi_plugin.adapters.decoding.ranker import TrieRanker
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.hybrid.document_index import DocumentIndex
from bmi_plugin.adapters.hybrid.node_index import NodeWordIndex
from bmi_plugin.adapters.hybrid.terms import count_truncations, find_occurrences, hash_query_terms, select_words
from bmi_plugin.errors import get_first_line

_INDEX_FILE = "lookahead.safetensors"


class LookaheadRanker(Ranker):
    """Scores a prefix by its log-probability under `model`, plus `weight` times its lexical score in `index`."""

    def __init__(self, model: TrieRanker, index: DocumentIndex, weight: float) -> None:
        self.model, self._weight, self._device = model, weight, model.trie.leaf.device
        self._document_index = index.to(self._device)
        self._word_index = NodeWordIndex(model.trie, self._document_index, include_expansions=True)

    def rank(self, queries: Sequence[str], beam: int, depth: int) -> Rankings:
        self.model.context.truncations.add_records(count_truncations(queries, english=True, label="queries"))
        return self.model.rank(queries, beam, depth, self._wrap_scorer)

    def save(self, directory: Path) -> None:
        self.model.save(directory)
        save_file(self._document_index.state_dict(), directory / _INDEX_FILE)

    def get_tokenizer(self) -> Any:
        return self.model.get_tokenizer()

    def _wrap_scorer(self, scorer: Scorer, texts: Sequence[str]) -> Scorer:
        words, word_mask = select_words(hash_query_terms(texts, english=True).to(self._device))

        def score_step(step: Step) -> Tensor:
            nodes = step.expand_to_rows(torch.cat([step.nodes[:, None], step.children], 1))  # [rows, 1 + fanout]
            mask = step.expand_to_rows(torch.nn.functional.pad(step.child_mask, (1, 0), value=True))
            scores = self._word_index.score_nodes(step, nodes, mask, words, word_mask)
            # The differences along a path sum to the score of its last node. Below the root they are never positive,
            # which the pruning in beam search requires.
            return scorer(step) + self._weight * (scores[:, 1:] - scores[:, :1])

        return score_step


class _GenerativeLookaheadRanker(LookaheadRanker, GenerativeRanker):
    """The bottleneck curve measures the model alone."""

    def digit_log_probs(self, queries: Sequence[str], codes: Sequence[int]) -> Sequence[Sequence[float]]:
        return cast(GenerativeRanker, self.model).digit_log_probs(queries, codes)


def add_lookahead(model: Ranker, index: DocumentIndex, weight: float) -> LookaheadRanker:
    """Wrap `model`, which decodes along a trie. The result is a `GenerativeRanker` if `model` is one."""
    ranker_class = _GenerativeLookaheadRanker if isinstance(model, GenerativeRanker) else LookaheadRanker
    return ranker_class(cast(TrieRanker, model), index, weight)


def index_words(corpus: Corpus) -> DocumentIndex:
    """Return an index of the documents and training queries of `corpus`, without embeddings."""
    occurrences = find_occurrences(corpus.documents, corpus.samples(include_excerpts=False), english=True)
    index = DocumentIndex(len(corpus.documents), dimension=0)
    index.index_documents(np.zeros(index.vectors.shape, np.float32), occurrences.select_words())
    return index


def load_word_index(directory: Path, document_count: int) -> DocumentIndex:
    """Return the index that `LookaheadRanker.save` wrote. Raise `BmiError` if its file is missing or invalid."""
    index = DocumentIndex(document_count, dimension=0)
    try:
        index.load_state_dict(load_file(directory / _INDEX_FILE))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise BmiError(f"The model in {directory} is damaged: {get_first_line(error)}") from None
    return index
