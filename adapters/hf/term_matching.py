"""Finds the terms that occur in a query, for the copy bias and for the permutation that training uses."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bmi_plugin.adapters.decoding.term_sets import TermSets
from bmi_plugin.modeling.tokenization import TokenBatch


class TermMatcher(nn.Module):
    """A dictionary of the terms of `term_sets`, which is searched by the hashes of their tokens."""

    multipliers: Tensor  # [max tokens]
    sorted_hashes: Tensor  # [terms]
    sorted_terms: Tensor  # [terms]
    idf: Tensor  # [terms], and 0 for the end term

    def __init__(self, term_sets: TermSets) -> None:
        super().__init__()
        self._term_sets, tokens = term_sets, term_sets.term_tokens
        multipliers = torch.from_numpy(np.random.default_rng(0).integers(2**36, size=tokens.shape[1]))
        is_content = (tokens >= 0) & (tokens != term_sets.separator)
        hashes, terms = ((term_sets.token_ids[tokens] + 1) * is_content * multipliers).sum(1).sort(stable=True)
        idf = (len(term_sets.code_terms) / term_sets.code_terms.flatten().bincount()).log().clamp(min=0)
        buffers = {"multipliers": multipliers, "sorted_hashes": hashes, "sorted_terms": terms, "idf": idf}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def find_terms(self, queries: TokenBatch) -> Tensor:
        """Return the longest term that starts at each position, or else the end term: [queries, length]."""
        max_length = len(self.multipliers)
        padded_ids = functional.pad((queries.ids + 1).masked_fill(~queries.mask, -1), (0, max_length - 1), value=-1)
        hashes = (padded_ids.unfold(1, max_length, 1) * self.multipliers).cumsum(2).flip(2)  # the longest first
        indices = torch.searchsorted(self.sorted_hashes, hashes).clamp(max=len(self.sorted_hashes) - 1)
        is_found, columns = (self.sorted_hashes[indices] == hashes).max(2, keepdim=True)
        return self.sorted_terms[indices.gather(2, columns)].where(is_found, self._term_sets.end_term)[..., 0]

    def select_targets(self, queries: TokenBatch, documents: Tensor, term_count: int) -> TokenBatch:
        """Return the tokens of `term_count` terms of each of `documents`, as indices into `TermSets.token_ids`.

        The terms that occur in the query come first, by descending IDF, and the others follow in their given order.
        This replaces a search for the most probable permutation. Of several sets, the one with most matches is used.
        """
        term_sets, device = self._term_sets, documents.device
        first_codes = torch.searchsorted(term_sets.document, documents)[:, None]
        last_codes = torch.searchsorted(term_sets.document, documents, right=True)[:, None] - 1
        offsets = torch.arange(int((last_codes - first_codes).max()) + 1, device=device)
        terms = term_sets.code_terms[(first_codes + offsets).minimum(last_codes)]  # [queries, codes, terms]
        is_match = (terms[..., None] == self.find_terms(queries)[:, None, None]).any(3) & (terms != term_sets.end_term)
        terms = terms.gather(2, self.idf[terms].where(is_match, -1).argsort(dim=2, descending=True, stable=True))
        terms = terms[torch.arange(len(terms), device=device), is_match.sum(2).argmax(1), :term_count]

        tokens = term_sets.term_tokens[terms]  # [queries, terms, tokens]
        is_padding = (terms == term_sets.end_term).cumsum(1) > 1
        mask, order = ((tokens >= 0) & ~is_padding[..., None]).flatten(1).sort(dim=1, descending=True, stable=True)
        length = int(mask.sum(1).max())
        return TokenBatch(tokens.flatten(1).gather(1, order[:, :length]).clamp(min=0), mask[:, :length])
