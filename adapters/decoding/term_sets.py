"""Term sets as a constraint on beam search (TSGen): every permutation of a set's terms is valid."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bmi_plugin.data.docids import Code

_HASH_LIMIT = 2**40  # leaves room in 64 bits for a query index


class TermSets(nn.Module):
    """Distinct sets of terms, each of which is a code. `rows` holds their document rows, in ascending order.

    A term is a sequence of token ids, and is followed by `separator_id`. A prefix identifies its code once it has
    `min_terms` terms and no other code contains them. A code whose terms are all used continues with `end_id`, which
    distinguishes it from its supersets.
    """

    token_ids: Tensor  # [tokens]: sorted and distinct. Elsewhere in this module, a token is an index into it
    term_tokens: Tensor  # [terms, max tokens], with the separator and padded with -1. The last term is the end token
    code_terms: Tensor  # [codes, max terms + 1], in the given order, and padded with `end_term`
    document: Tensor  # [codes]
    code_hashes: Tensor  # [codes]

    def __init__(
        self, codes: Sequence[Sequence[Code]], rows: Sequence[int], separator_id: int, end_id: int, min_terms: int = 1
    ) -> None:
        super().__init__()
        term_indices = {term: index for index, term in enumerate(dict.fromkeys(chain.from_iterable(codes)))}
        self.min_terms, self.end_term = min_terms, len(term_indices)
        term_ids = _pad_rows([*((*term, separator_id) for term in term_indices), (end_id,)], -1)
        token_ids = np.unique(term_ids[term_ids >= 0])
        self.separator, self.end = np.searchsorted(token_ids, [separator_id, end_id]).tolist()
        self.max_depth = 1 + max(sum(map(len, terms)) + len(terms) for terms in codes)
        """The token count of the longest permutation."""
        code_terms = [[*map(term_indices.__getitem__, terms), self.end_term] for terms in codes]
        buffers = {
            "token_ids": token_ids,
            "term_tokens": np.where(term_ids >= 0, np.searchsorted(token_ids, term_ids), -1),
            "code_terms": _pad_rows(code_terms, self.end_term),
            "document": np.array(rows),
            "code_hashes": np.random.default_rng(0).integers(_HASH_LIMIT, size=len(codes)),
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)
        self._first_level: _Level | None = None

    def get_first_level(self) -> "_Level":
        """Return the children of the root. They hold every term of every code, so all searches share them."""
        if self._first_level is None or self._first_level.token.device != self.document.device:
            codes = torch.arange(len(self.document), device=self.document.device)
            no_terms, zero = codes.new_zeros(1, 0), codes.new_zeros(1)
            items = self._list_unused_terms(torch.zeros_like(codes), codes, no_terms)
            self._first_level = self._group_items(items, no_terms, zero)
        return self._first_level

    def expand_nodes(self, level: "_Level", nodes: Tensor) -> "_Level":
        """Return the children of `nodes`, which are indices into `level`."""
        (owners, indices), starts = level.list_items(nodes), level.first_item[nodes]
        codes, terms = level.item_codes[indices], level.item_terms[indices]
        is_complete, parents = level.token[nodes] == self.separator, level.parent[nodes]

        used_terms = functional.pad(level.used_terms[parents], (0, 1), value=-1)
        used_counts = (used_terms >= 0).sum(1, keepdim=True)
        used_terms.scatter_(1, used_counts, level.item_terms[starts].where(is_complete, -1)[:, None])
        used_terms = used_terms[:, : int((used_counts[:, 0] + is_complete).max())]
        is_replaced = is_complete[owners]
        new_items = self._list_unused_terms(owners[is_replaced], codes[is_replaced], used_terms)
        items = torch.cat([torch.stack([owners, codes, terms])[:, ~is_replaced], new_items], 1)
        return self._group_items(items, used_terms, (level.offsets[parents] + 1).masked_fill(is_complete, 0))

    def _list_unused_terms(self, owners: Tensor, codes: Tensor, used_terms: Tensor) -> Tensor:
        """Return the items [(owner, code, term), items] with which each of `codes` can start its next term."""
        terms = self.code_terms[codes]
        is_unused = terms != self.end_term
        for column in used_terms[owners].T:
            is_unused &= terms != column[:, None]
        is_unused[:, -1] = ~is_unused.any(1)  # the last column is always the end term
        rows, columns = is_unused.nonzero().unbind(1)
        return torch.stack([owners[rows], codes[rows], terms[rows, columns]])

    def _group_items(self, items: Tensor, used_terms: Tensor, offsets: Tensor) -> "_Level":
        """Create one node for each owner and next token of `items`."""
        owners, codes, terms = items
        token_count = len(self.token_ids)
        keys, order = (owners * token_count + self.term_tokens[terms, offsets[owners]]).sort(stable=True)
        keys, item_nodes, item_count = keys.unique_consecutive(return_inverse=True, return_counts=True)
        parent, token, codes = keys // token_count, keys % token_count, codes[order]
        first_item, term_count = item_count.cumsum(0) - item_count, (used_terms >= 0).sum(1)[parent]
        is_identified = (token == self.separator) & (item_count == 1) & (term_count + 1 >= self.min_terms)
        document = self.document[codes[first_item]].where(is_identified | (token == self.end), -1)
        group = torch.zeros_like(token).index_add(0, item_nodes, self.code_hashes[codes]) % _HASH_LIMIT
        return _Level(token, parent, document, group, first_item, item_count, codes, terms[order], used_terms, offsets)


class _Level(NamedTuple):
    """The children of some nodes. An item is a code with one of its terms that a node's prefix may be spelling."""

    token: Tensor  # [nodes]
    parent: Tensor  # [nodes], ascending
    document: Tensor  # [nodes]
    group: Tensor  # [nodes]: a hash of the remaining codes
    first_item: Tensor  # [nodes]
    item_count: Tensor  # [nodes]
    item_codes: Tensor  # [items]
    item_terms: Tensor  # [items]
    used_terms: Tensor  # [parents, max completed terms], padded with -1
    offsets: Tensor  # [parents]: the position of the children's tokens in their terms

    def list_items(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the items of `nodes`, as the index of each one's node in `nodes` and its index in this level."""
        counts = self.item_count[nodes]
        owners = torch.repeat_interleave(counts)
        starts = self.first_item[nodes] - counts.cumsum(0) + counts
        return owners, torch.arange(len(owners), device=nodes.device) + starts[owners]


class TermTree:
    """The `Constraint` of one search. It creates the children of only those nodes that are in a beam."""

    max_codes_per_document = 1

    def __init__(self, term_sets: TermSets) -> None:
        self._term_sets, self._level = term_sets, term_sets.get_first_level()
        self.max_depth, self.has_leaves = term_sets.max_depth, [True] * (term_sets.max_depth + 1)
        self._level_offsets = [0, 1]
        self.token = term_sets.document.new_zeros(1)
        """For each node, its last token as an index into `TermSets.token_ids`."""
        self.document = self.token - 1
        self.group: Tensor | None = self.token

    def get_children(self, nodes: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Create the next level from the children of the distinct `nodes`. Call it once for each level."""
        if level:
            self._level = self._term_sets.expand_nodes(self._level, nodes - self._level_offsets[level])
        assert self.group is not None
        child_count = self._level.parent.bincount(minlength=len(nodes))[:, None]
        first_child = len(self.token) + child_count.cumsum(0) - child_count
        self.token = torch.cat([self.token, self._level.token])
        self.document = torch.cat([self.document, self._level.document])
        self.group = torch.cat([self.group, self._level.group])
        self._level_offsets.append(len(self.token))
        offsets = torch.arange(int(child_count.max()), device=nodes.device)
        return first_child + offsets * (offsets < child_count), offsets < child_count

    def find_dominated(self, nodes: Tensor, scores: Tensor, finished_nodes: Tensor, finished_scores: Tensor) -> Tensor:
        """Return True for each of the newest `nodes` whose documents have all finished with at least its score.

        Such a prefix cannot change the ranking. `nodes` and `scores` are [queries, candidates], and the other two
        tensors are [queries, finished codes]. Padding has the score -inf.
        """
        is_dominated, document_count = scores == -torch.inf, len(self._term_sets.document)
        finished_queries, finished_columns = (finished_scores > -torch.inf).nonzero().unbind(1)
        if not len(finished_queries):
            return is_dominated
        finished_documents = self.document[finished_nodes[finished_queries, finished_columns]]
        finished_keys, order = (finished_queries * document_count + finished_documents).sort()
        queries, columns = (~is_dominated).nonzero().unbind(1)
        owners, items = self._level.list_items(nodes[queries, columns] - self._level_offsets[-2])
        keys = queries[owners] * document_count + self._term_sets.document[self._level.item_codes[items]]
        indices = torch.searchsorted(finished_keys, keys).clamp(max=len(finished_keys) - 1)
        best_scores = finished_scores[finished_queries, finished_columns][order][indices]  # [items]
        can_improve = (finished_keys[indices] != keys) | (best_scores < scores[queries, columns][owners])
        return is_dominated.index_put_((queries, columns), owners[can_improve].bincount(minlength=len(queries)) == 0)

    def get_level_slice(self, level: int) -> slice:
        return slice(*self._level_offsets[level : level + 2])


def _pad_rows(rows: Sequence[Sequence[int]], padding_value: int) -> np.ndarray:
    lengths = np.array([len(row) for row in rows])
    array = np.full((len(rows), lengths.max()), padding_value)
    array[np.arange(lengths.max()) < lengths[:, None]] = np.fromiter(chain.from_iterable(rows), np.int64)
    return array
