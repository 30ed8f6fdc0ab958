"""The centroid and word weights of each trie node's subtree. They are derived from the document index, not saved."""

import torch
from torch import Tensor, nn

from bmi_plugin.adapters.decoding.logits import Candidates, compute_dot_products
from bmi_plugin.adapters.decoding.step import Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.hybrid.document_index import MAX_LOOKUPS_PER_CHUNK, DocumentIndex, find_entries
from bmi_plugin.adapters.hybrid.terms import TERM_BITS, TermType


class NodeWordIndex:
    """The BM25 word weights of each subtree of `trie`. With `include_expansions`, expansion terms count as words."""

    def __init__(self, trie: Trie, documents: DocumentIndex, include_expansions: bool) -> None:
        paths = trie.ancestors[trie.leaf][:, 1:]  # [codes, max_depth]
        # All pairs of a node and a document in its subtree.
        nodes, rows = paths[paths >= 0], trie.document[trie.leaf][:, None].expand_as(paths)[paths >= 0]
        term_types = documents.keys % 4
        is_word = (term_types == TermType.WORD) | ((term_types == TermType.EXPANSION) & include_expansions)
        entries = ((documents.keys >= 0) & is_word).nonzero()[:, 0]
        entry_counts = (documents.keys[entries] >> TERM_BITS).bincount(minlength=len(documents.vectors))
        entry_offsets, pair_sizes = entry_counts.cumsum(0) - entry_counts, entry_counts[rows]
        shifts = (entry_offsets[rows] - (pair_sizes.cumsum(0) - pair_sizes)).repeat_interleave(pair_sizes)
        pair_entries = shifts + torch.arange(len(shifts), device=rows.device)  # the entries of each pair's document
        words = (documents.keys[entries] % 2**TERM_BITS & ~3)[pair_entries]
        pair_keys = nn.functional.pad(nodes.repeat_interleave(pair_sizes) << TERM_BITS | words, (1, 0), value=-1)
        self._keys, key_indices = pair_keys.unique(return_inverse=True)
        # A word has its maximum weight over the subtree, because the mean would dilute a rare word.
        self._weights = documents.vectors.new_zeros(len(self._keys))
        self._weights.scatter_reduce_(0, key_indices[1:], documents.compute_bm25_weights(entries)[pair_entries], "amax")

    def score_nodes(self, step: Step, nodes: Tensor, mask: Tensor, words: Tensor, word_weights: Tensor) -> Tensor:
        """Return the lexical score of `nodes` [rows, columns] for each row's query. It is 0 outside `mask`.

        `words` and `word_weights` are [queries, words]. The root has the score 0.
        """
        query_indices = step.query_indices[:, None].expand_as(mask)[mask]
        chunk_size = max(1, MAX_LOOKUPS_PER_CHUNK // max(1, words.shape[1]))
        chunk_scores = [
            (self._weights[find_entries(self._keys, chunk[:, None], words[queries])] * word_weights[queries]).sum(1)
            for chunk, queries in zip(nodes[mask].split(chunk_size), query_indices.split(chunk_size), strict=True)
        ]
        return self._weights.new_zeros(mask.shape).masked_scatter(mask, torch.cat(chunk_scores))


class NodeIndex:
    """Aggregates `documents` over the subtrees of `trie`. `include_expansions` is as for `NodeWordIndex`."""

    def __init__(self, trie: Trie, documents: DocumentIndex, include_expansions: bool) -> None:
        self._centroids = nn.functional.normalize(trie.sum_over_subtrees(documents.vectors))  # [nodes, dimension]
        self.embedding_variance = (1 - documents.vectors.mean(0).square().sum()).clamp(min=0.01)
        """Cosines are divided by this, so that one weight suits isotropic and anisotropic encoders."""
        sizes = trie.sum_over_subtrees(documents.vectors.new_ones(len(documents.vectors), 1))[:, 0]
        self._log_sizes = sizes.clamp(min=1).log()
        self._word_index = NodeWordIndex(trie, documents, include_expansions)

    def compute_features(self, step: Step, query_vectors: Tensor, words: Tensor, word_weights: Tensor) -> Tensor:
        """Return [rows, fanout, 3]: each child's cosine, lexical score and log subtree size, with 0 on padding."""
        children, mask = step.expand_to_rows(step.children), step.expand_to_rows(step.child_mask)  # [rows, fanout]
        with torch.no_grad():
            candidates = Candidates.from_node_table(self._centroids, step)
            cosines = compute_dot_products(query_vectors[step.query_indices], candidates, step) * mask
        lexical_scores = self._word_index.score_nodes(step, children, mask, words, word_weights)
        return torch.stack([cosines, lexical_scores, self._log_sizes[children] * mask], 2)
