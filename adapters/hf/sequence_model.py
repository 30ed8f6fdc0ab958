"""The `hf` ranker for docids that are token sequences: integer codes and text."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from bmi_plugin import DocidTable
from bmi_plugin.adapters.decoding.likelihood import get_leaves
from bmi_plugin.adapters.decoding.logits import Candidates, compute_dot_products
from bmi_plugin.adapters.decoding.objective import compute_batch_loss
from bmi_plugin.adapters.decoding.ranker import TrieModel, TrieRanker
from bmi_plugin.adapters.decoding.replay import Replay
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.hf.config import HfConfig
from bmi_plugin.adapters.hf.head import DocidHead, locate_query_tokens
from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.adapters.hf.vocabulary import Vocabulary
from bmi_plugin.adapters.sampling.stream import SampleStream
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.runtime.device import to_device
from bmi_plugin.training.batches import Batch

_COPY_WEIGHTS = (4.0,)  # the only feature is whether a token occurs in the query


class SequenceModel(TrieRanker):
    """Decodes along a trie of tokens, with a softmax over each node's children."""

    encoder: LanguageModel
    node_tokens: Tensor  # [nodes]: the last token of each prefix
    level_tokens: Tensor  # for each level in turn, the sorted tokens that `Trie.digit_rank` indexes

    def __init__(self, config: HfConfig, language_model: LanguageModel, docids: DocidTable) -> None:
        self.vocabulary = vocabulary = Vocabulary(language_model)
        is_text = docids.kind == "text"
        trie = Trie(vocabulary.tokenize_texts(docids) if is_text else docids)
        super().__init__(language_model, trie)
        vocabulary.check_docid_length(trie.max_depth)
        levels = [
            digits if is_text else np.array([vocabulary.add_token((level, digit)) for digit in digits.tolist()])
            for level, digits in enumerate(trie.digit_values)
        ]
        offsets = np.cumsum([0, *map(len, levels)])
        self._level_slices = [slice(*pair) for pair in pairwise(offsets.tolist())]
        self._pretrained_counts = [int((tokens < vocabulary.pretrained_size).sum()) for tokens in levels]
        level_tokens = torch.from_numpy(np.concatenate(levels))
        node_tokens = level_tokens[torch.from_numpy(offsets)[(trie.depth - 1).clamp(min=0)] + trie.digit_rank]
        node_tokens[0] = vocabulary.start_id
        self.register_buffer("level_tokens", level_tokens, persistent=False)
        self.register_buffer("node_tokens", node_tokens, persistent=False)
        input_limit = int(node_tokens[trie.child_count > 0].max()) + 1
        self.head = DocidHead(
            language_model, vocabulary, input_limit, _COPY_WEIGHTS if config.copy_bias and is_text else ()
        )

    def create_scorer(self, tokens: TokenBatch, texts: Sequence[str] = ()) -> Scorer:
        decode_step = self.encoder.start_decoding(tokens)

        def score_step(step: Step) -> Tensor:
            embeddings = step.expand_to_rows(self.head.embed_inputs(self.encoder, self.node_tokens[step.nodes]))
            return self._score_children(decode_step(embeddings, step), step, tokens)

        return score_step

    def compute_loss(self, stream: SampleStream, batch: Batch, replay: Replay | None) -> Tensor:
        """Return the loss of `batch`, from one teacher-forced pass over all codes of its documents."""
        trie, hardware, device = self.trie, self.context.hardware, self.node_tokens.device
        queries = TokenBatch.pad(stream.get_token_ids(batch.local_indices), device)
        documents = to_device(stream.pool.rows[stream.get_pool_indices(batch.local_indices)], device)
        leaves = get_leaves(trie, documents)[0].flatten()
        length = trie.max_depth if hardware.has_fixed_shapes else int(trie.depth[leaves].max())
        embeddings = self.head.embed_inputs(self.encoder, self.node_tokens[trie.ancestors[leaves, :length]])
        level_states = self.encoder.decode_sequences(queries, embeddings).unbind(1)  # [paths, hidden size] each
        paths = torch.arange(len(leaves), device=device)

        def score_step(step: Step) -> Tensor:
            nonlocal paths
            paths = paths[step.parent_rows]
            return self._score_children(level_states[step.level][paths], step, queries)

        return compute_batch_loss(score_step, trie, stream, batch, replay, hardware)

    def _score_children(self, states: Tensor, step: Step, queries: TokenBatch) -> Tensor:
        token_ids = self.level_tokens[self._level_slices[step.level]]
        vectors = self.head.embed_outputs(self.encoder, token_ids, self._pretrained_counts[step.level])
        columns = self.trie.digit_rank[step.children]  # [distinct nodes, fanout]
        logits = compute_dot_products(states, Candidates(vectors, columns, step.child_mask), step)
        if self.head.copy_gate is not None:
            is_in_query = queries.mask.new_zeros(len(queries.mask), len(token_ids) + 1)
            is_in_query.scatter_(1, locate_query_tokens(queries, token_ids), True)
            copy_mask = is_in_query[step.query_indices[:, None], step.expand_to_rows(columns)]
            logits = logits + self.head.compute_copy_weights(states) * copy_mask
        return step.log_softmax(logits)


class DigitModel(SequenceModel, TrieModel):
    """For integer codes, each token is one digit, so the bottleneck curve can be computed."""
