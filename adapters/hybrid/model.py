"""The hybrid model: scores trie nodes by embeddings and terms, then rescores the leaves that the beam reaches."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from bmi_plugin import DocidTable, Rankings
from bmi_plugin.adapters.decoding.beam_search import SearchResult, beam_search
from bmi_plugin.adapters.decoding.ranker import ScorerWrapper, TrieModel
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.hybrid.config import HybridConfig
from bmi_plugin.adapters.hybrid.document_index import MAX_LOOKUPS_PER_CHUNK, DocumentIndex
from bmi_plugin.adapters.hybrid.node_index import NodeIndex
from bmi_plugin.adapters.hybrid.terms import PADDING_TERM, count_truncations, hash_query_terms, select_words
from bmi_plugin.adapters.serialization.normalization import DEFAULT_NORMALIZER, Normalizer
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.runtime.context import RunContext

_TERM_BUCKET_COUNT = 2**16


class HybridModel(TrieModel):
    def __init__(self, config: HybridConfig, encoder: TextEncoder, docids: DocidTable) -> None:
        super().__init__(encoder, Trie(docids))
        self.config = config
        self.normalizer = DEFAULT_NORMALIZER
        self.document_index = DocumentIndex(len(docids.doc_ids), encoder.embedding_dimension)
        # Logarithms keep the weights positive. Otherwise expansion terms get a negative weight on benchmarks
        # where few documents have more than one query.
        self.rescoring_log_weights = nn.Parameter(torch.tensor([16, 0.2, 0.15, 0.2, 0.03, 0.3]).log())
        self.node_log_weights = nn.Parameter(torch.tensor([[12, 0.9], [14, 0.9]]).log())  # internal nodes, leaves
        self.size_weights = nn.Parameter(torch.tensor([-0.8, -1.0]))  # log subtree size, leaf indicator
        self.term_log_weights = nn.Parameter(torch.zeros(_TERM_BUCKET_COUNT))  # by the hash of a query term
        self.node_index: NodeIndex | None = None  # built at first use

    @classmethod
    def from_directory(
        cls,
        directory: Path,
        build_model: Callable[[TextEncoder], Self],
        context: RunContext,
        encoder_class: type[TextEncoder] = TextEncoder,
    ) -> Self:
        model = super().from_directory(directory, build_model, context, encoder_class)
        model.normalizer = Normalizer.load(directory)
        return model

    def save(self, directory: Path) -> None:
        super().save(directory)
        self.normalizer.save(directory)

    def create_scorer(self, tokens: TokenBatch, texts: Sequence[str] = ()) -> "HybridScorer":
        terms = hash_query_terms(texts, self.config.english, self.normalizer).to(tokens.ids.device)
        return HybridScorer(self, self.encoder.pool(self.encoder(tokens), tokens), terms)

    def rank(self, queries: Sequence[str], beam: int, depth: int, wrap_scorer: ScorerWrapper | None = None) -> Rankings:
        truncation = count_truncations(queries, self.config.english, "queries", self.normalizer)
        self.context.truncations.add_records(truncation)
        return super().rank(queries, beam, depth, wrap_scorer)

    def search(self, scorer: Scorer, query_count: int, beam: int, depth: int) -> SearchResult:
        assert isinstance(scorer, HybridScorer)
        if not self.config.rescore:
            return beam_search(scorer, self.trie, query_count, beam, depth)
        documents, nodes_scored = scorer.retrieve_candidates(beam, max(depth, self.config.rescore))
        chunks = documents.split(max(1, MAX_LOOKUPS_PER_CHUNK // scorer.terms.numel()), 1)
        logits = torch.cat([scorer.rescore_documents(chunk) for chunk in chunks], 1)
        scores, order = logits.log_softmax(1).sort(descending=True, stable=True)
        return SearchResult(documents.gather(1, order), scores, nodes_scored)


class HybridScorer:
    """The scorer of a batch of queries with `pooled` embeddings [queries, dimension] and `terms` [queries, terms]."""

    def __init__(self, model: HybridModel, pooled: Tensor, terms: Tensor) -> None:
        if model.node_index is None:
            model.node_index = NodeIndex(model.trie, model.document_index, include_expansions=True)
        self._model, self._node_index = model, model.node_index
        self._query_vectors = nn.functional.normalize(pooled) / model.node_index.embedding_variance
        self.terms = terms
        self._term_weights = model.term_log_weights[(terms >> 2) % _TERM_BUCKET_COUNT].exp() * (terms != PADDING_TERM)
        self._words, is_word = select_words(terms)
        self._word_weights = self._term_weights[:, : is_word.shape[1]] * is_word

    def __call__(self, step: Step) -> Tensor:
        model = self._model
        features = self._node_index.compute_features(step, self._query_vectors, self._words, self._word_weights)
        is_leaf = step.expand_to_rows(model.trie.document[step.children] >= 0)
        internal_weights, leaf_weights = model.node_log_weights.exp()
        logits = (features[..., :2] * leaf_weights.where(is_leaf[..., None], internal_weights)).sum(2)
        logits = logits + model.size_weights[0] * features[..., 2] + model.size_weights[1] * is_leaf
        return step.log_softmax(logits)

    @torch.no_grad()
    def retrieve_candidates(self, beam: int, count: int) -> tuple[Tensor, Tensor]:
        """Return the top document rows [queries, at most `count`], padded with -1, and the number of nodes scored."""
        trie = self._model.trie
        result = beam_search(self, trie, len(self.terms), beam, count)
        rankings = result.list_hits(count, merge_codes=trie.max_codes_per_document > 1)
        rows = [torch.tensor([row for row, _ in hits]) for hits in rankings]
        padded_rows = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        return padded_rows.to(self.terms.device), result.nodes_scored

    def rescore_documents(self, documents: Tensor, held_out_counts: Tensor | float = 0.0) -> Tensor:
        """Return logits for `documents` [queries, documents]. Unlike path scores, they compare across subtrees."""
        index, rows = self._model.document_index, documents.clamp(min=0)
        with torch.autocast(rows.device.type, enabled=False):
            cosines = index.vectors[rows] @ self._query_vectors[..., None]  # [queries, documents, 1]
            lexical_features = index.compute_lexical_features(rows, self.terms, self._term_weights, held_out_counts)
            logits = torch.cat([cosines, lexical_features], 2) @ self._model.rescoring_log_weights.exp()
            return logits.masked_fill(documents < 0, -torch.inf)
