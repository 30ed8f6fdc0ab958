"""The `hf` ranker for term sets."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bmi_plugin import DocidTable
from bmi_plugin.adapters.decoding.beam_search import SearchResult, beam_search
from bmi_plugin.adapters.decoding.ranker import BeamRanker
from bmi_plugin.adapters.decoding.replay import Replay
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.term_sets import TermSets, TermTree
from bmi_plugin.adapters.hf.config import HfConfig
from bmi_plugin.adapters.hf.head import DocidHead, locate_query_tokens
from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.adapters.hf.term_matching import TermMatcher
from bmi_plugin.adapters.hf.vocabulary import Vocabulary
from bmi_plugin.adapters.sampling.stream import SampleStream
from bmi_plugin.modeling.packed_linear import matmul_float32
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.runtime.device import to_device
from bmi_plugin.training.batches import Batch

# For a query token: a constant, the IDF of the term that it starts, whether it has been decoded, and whether the
# query's previous token was the last to be decoded.
_COPY_WEIGHTS = (2.0, 1.0, -6.0, 4.0)
_MIN_TRAINED_TERMS = 3
_MAX_LOGITS_PER_STEP = 2**24


class TermModel(BeamRanker):
    """Decodes the terms of a set in any order, with a softmax over all tokens that occur in a docid.

    A softmax over only the valid tokens would give the later terms of a wrong document a probability near 1.
    """

    encoder: LanguageModel

    def __init__(self, config: HfConfig, language_model: LanguageModel, docids: DocidTable) -> None:
        super().__init__(language_model)
        self.vocabulary = vocabulary = Vocabulary(language_model)
        rows = [row for row, _ in docids.rows()]
        self.term_sets = TermSets(
            vocabulary.tokenize_term_sets(docids), rows, vocabulary.separator_id, vocabulary.end_id, config.min_terms
        )
        vocabulary.check_docid_length(self.term_sets.max_depth)
        self._pretrained_count = int((self.term_sets.token_ids < vocabulary.pretrained_size).sum())
        self.matcher = TermMatcher(self.term_sets)
        input_limit, copy_weights = int(self.term_sets.token_ids[-1]) + 1, _COPY_WEIGHTS if config.copy_bias else ()
        self.head = DocidHead(language_model, vocabulary, input_limit, copy_weights)

    def create_scorer(self, tokens: TokenBatch, texts: Sequence[str] = ()) -> Scorer:
        return _TermScorer(self, tokens)

    def search(self, scorer: Scorer, query_count: int, beam: int, depth: int) -> SearchResult:
        assert isinstance(scorer, _TermScorer)
        return beam_search(scorer, scorer.tree, query_count, beam, depth)

    def compute_loss(self, stream: SampleStream, batch: Batch, replay: Replay | None) -> Tensor:
        """Return the loss of `batch`, from one teacher-forced pass over one permutation for each sample."""
        term_sets, indices = self.term_sets, stream.get_pool_indices(batch.local_indices)
        device = term_sets.token_ids.device
        queries = TokenBatch.pad(stream.get_token_ids(batch.local_indices), device)
        term_count = max(term_sets.min_terms, _MIN_TRAINED_TERMS)
        targets = self.matcher.select_targets(queries, to_device(stream.pool.rows[indices], device), term_count)
        input_ids = functional.pad(term_sets.token_ids[targets.ids[:, :-1]], (1, 0), value=self.vocabulary.start_id)
        states = self.encoder.decode_sequences(queries, self.head.embed_inputs(self.encoder, input_ids))
        samples, positions = targets.mask.nonzero().unbind(1)
        # Each row repeats its last token in place of the later ones.
        columns = torch.arange(input_ids.shape[1], device=device).minimum(positions[:, None])
        logits = self.create_projection(queries)(states[targets.mask], samples, input_ids[samples[:, None], columns])
        losses = functional.cross_entropy(logits, targets.ids[targets.mask], reduction="none")
        if replay is not None:
            losses = losses * to_device(replay.loss_weights[indices], device)[samples]
        return losses.sum() / len(indices)

    def create_projection(self, queries: TokenBatch) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Return the function that computes the logits [rows, docid tokens] for `queries`.

        It takes each row's state [rows, hidden size], query index [rows] and decoded token ids [rows, length].
        """
        token_ids = self.term_sets.token_ids
        vectors = self.head.embed_outputs(self.encoder, token_ids, self._pretrained_count)
        columns, idf = locate_query_tokens(queries, token_ids), self.matcher.idf[self.matcher.find_terms(queries)]

        def compute_logits(states: Tensor, query_indices: Tensor, prefixes: Tensor) -> Tensor:
            logits = matmul_float32(states.float(), vectors)  # bfloat16 is too coarse for GPT-2's logits, near -100
            if self.head.copy_gate is None:
                return logits
            is_equal = queries.ids[query_indices, :, None] == prefixes[:, None]  # [rows, query length, prefix length]
            is_next = functional.pad(is_equal[:, :-1, -1], (1, 0))
            features = torch.stack([torch.ones_like(is_next), idf[query_indices], is_equal.any(2), is_next], 2)
            biases = (features * self.head.compute_copy_weights(states)[:, None]).sum(2)  # [rows, query length]
            padded_biases = logits.new_zeros(len(logits), len(token_ids) + 1)
            padded_biases.scatter_reduce_(1, columns[query_indices], biases, "amax", include_self=False)
            return logits + padded_biases[:, :-1]

        return compute_logits

    def _compute_max_batch_size(self, beam: int) -> int:
        return min(self.context.hardware.batch_rows, _MAX_LOGITS_PER_STEP // len(self.term_sets.token_ids)) // beam


class _TermScorer:
    def __init__(self, model: TermModel, queries: TokenBatch) -> None:
        self._model, self.tree = model, TermTree(model.term_sets)
        self._decode_step, self._project = model.encoder.start_decoding(queries), model.create_projection(queries)
        self._prefixes = queries.ids.new_full((len(queries.ids), 1), model.vocabulary.start_id)  # [rows, level + 1]

    def __call__(self, step: Step) -> Tensor:
        model = self._model
        if step.level:
            token_ids = step.expand_to_rows(model.term_sets.token_ids[self.tree.token[step.nodes]])
            self._prefixes = torch.cat([self._prefixes[step.parent_rows], token_ids[:, None]], 1)
        states = self._decode_step(model.head.embed_inputs(model.encoder, self._prefixes[:, -1]), step)
        log_probs = self._project(states, step.query_indices, self._prefixes).log_softmax(1)
        return log_probs.gather(1, step.expand_to_rows(self.tree.token[step.children]))
