"""The NCI model: an encoder, a decoder with its head, and the node vectors of the warm start."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from bmi_plugin import DocidTable
from bmi_plugin.adapters.decoding.ranker import TrieModel
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.nci.config import Seq2SeqConfig
from bmi_plugin.adapters.nci.consistency import StepStates
from bmi_plugin.adapters.nci.decoder import Decoder
from bmi_plugin.adapters.nci.head import DigitHead
from bmi_plugin.adapters.nci.initialization import initialize_near_identity
from bmi_plugin.adapters.probe.node_vectors import NodeVectors
from bmi_plugin.adapters.probe.ranking import compute_leaf_penalties
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.packed_linear import pack_linears
from bmi_plugin.modeling.tokenization import TokenBatch


class EncodedQueries(NamedTuple):
    states: Tensor  # [queries, length, encoder hidden size]
    mask: Tensor  # [queries, length]
    features: Tensor | None  # [queries, dimension], for the node vectors


class NciModel(TrieModel):
    """Its logits are the sum of the decoder's (with `config.decoder`) and the node vectors' (with `warm_start`)."""

    def __init__(self, config: Seq2SeqConfig, encoder: TextEncoder, docids: DocidTable) -> None:
        super().__init__(encoder, Trie(docids, config.end_step))
        size = config.model_size
        self.length_penalty = config.length_penalty
        self.node_vectors = (
            NodeVectors(encoder, len(self.trie), config.lexical, config.tune_lexical, config.ranking)
            if config.warm_start
            else None
        )
        self.decoder: Decoder | None = None
        self.head: DigitHead | None = None
        if config.decoder:
            self.decoder = Decoder(size, encoder.hidden_size, self.trie.max_depth, config.dropout)
            self.head = DigitHead(self.trie, size, config.pawa, config.dropout, self.context.hardware)
            if config.init == "identity":
                initialize_near_identity(self.decoder, self.head.pawa)
            if config.warm_start:
                nn.init.zeros_(self.decoder.norm.weight)  # so the decoder's logits start at zero
            pack_linears(self)

    def create_scorer(self, tokens: TokenBatch, texts: Sequence[str] = ()) -> Scorer:
        return self.build_scorer(self.encode_queries(tokens))

    def create_search_scorer(self, tokens: TokenBatch, texts: Sequence[str] = ()) -> Scorer:
        penalizes_leaves = self.node_vectors is not None and self.node_vectors.ranks_leaves
        return self.build_scorer(self.encode_queries(tokens), penalizes_leaves=penalizes_leaves)

    def encode_queries(self, tokens: TokenBatch) -> EncodedQueries:
        """Run the encoder on `tokens`."""
        states, features = self.encoder(tokens), None
        if self.node_vectors is not None:
            features = self.node_vectors.compute_features(self.encoder, self.encoder.pool(states, tokens), tokens)
        return EncodedQueries(states, tokens.mask, features)

    def build_scorer(
        self, queries: EncodedQueries, state_history: list[StepStates] | None = None, penalizes_leaves: bool = False
    ) -> Scorer:
        """Return the scorer of `queries`, which appends each step's decoder states to `state_history`."""
        node_vectors, decoder, head = self.node_vectors, self.decoder, self.head
        cache = None if decoder is None else decoder.create_cache(queries.states, queries.mask)

        def score_step(step: Step) -> Tensor:
            prior_logits = None
            if node_vectors is not None and queries.features is not None:
                prior_logits = node_vectors.compute_logits(queries.features, step)
            if decoder is None or head is None:
                assert prior_logits is not None  # the configuration rejects decoder=false with warm_start=false
                log_probs = step.log_softmax(prior_logits)
            else:
                states = decoder(*head.embed_step(self.trie, step), step, cache)  # [rows, hidden_size]
                if state_history is not None:
                    state_history.append(StepStates(states, step.active_mask))
                log_probs = head(self.trie, states, step, prior_logits)
            if penalizes_leaves and prior_logits is not None:
                return log_probs - compute_leaf_penalties(self.trie, step, prior_logits)
            return log_probs

        return score_step
