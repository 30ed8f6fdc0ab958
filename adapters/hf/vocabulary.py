"""Converts docids to token ids. The ids from the pretrained vocabulary's size on are added tokens."""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import chain

from bmi_plugin import BmiError, Code, DocidTable
from bmi_plugin.adapters.hf.language_model import LanguageModel

AddedToken = tuple[int | str, int]
"""The position and value of a digit, or the name and index of another added token."""
_MAX_TERM_TOKENS, _MAX_TEXT_TOKENS = 8, 64


class Vocabulary:
    """The added tokens of one docid table. Its methods add those that they need."""

    def __init__(self, language_model: LanguageModel) -> None:
        self._language_model = language_model
        self.pretrained_size = len(language_model.output_embeddings)
        self.added_ids: dict[AddedToken, int] = {}
        self.start_id, self.end_id, self.separator_id = (
            self.add_token((name, 0)) for name in ("start", "end", "separator")
        )
        self.collision_count = 0
        """The number of distinct docids that the tokenizer made equal to an earlier one."""

    def add_token(self, token: AddedToken) -> int:
        """Return the id of `token`, which is added if it is new."""
        return self.added_ids.setdefault(token, self.pretrained_size + len(self.added_ids))

    def tokenize_texts(self, docids: DocidTable) -> DocidTable:
        """Return a table whose codes are the tokens of each text, the end token and, after a collision, a number."""
        texts = (" ".join(parts) for parts in chain.from_iterable(docids.texts or ()))
        token_ids = self._language_model.tokenize_content(texts, _MAX_TEXT_TOKENS)
        sequences = [(*ids, self.end_id) for ids in token_ids.iterate_lists()]
        codes = (ids + number for ids, number in zip(sequences, self._number_collisions(sequences), strict=True))
        return DocidTable(docids.doc_ids, tuple(tuple(next(codes) for _ in entry) for entry in docids.codes))

    def tokenize_term_sets(self, docids: DocidTable) -> list[list[Code]]:
        """Return the distinct terms of each code as token ids. After a collision, a number is the last term."""
        term_sets = list(chain.from_iterable(docids.texts or ()))
        terms = list(dict.fromkeys(chain.from_iterable(term_sets)))
        token_ids = self._language_model.tokenize_content(terms, _MAX_TERM_TOKENS)
        ids_by_term = dict(zip(terms, map(tuple, token_ids.iterate_lists()), strict=True))
        sets = [list(dict.fromkeys(ids_by_term[term] for term in term_set)) for term_set in term_sets]
        numbers = self._number_collisions(map(frozenset, sets))
        return [[*terms, number] if number else terms for terms, number in zip(sets, numbers, strict=True)]

    def check_docid_length(self, token_count: int) -> None:
        """Raise `BmiError` if the model has too few positions for a docid of `token_count` tokens."""
        if token_count > (limit := self._language_model.max_docid_tokens):
            raise BmiError(
                f"hf: a docid has {token_count:,} tokens, but {self._language_model.spec.short_name} has positions "
                f"for {max(0, limit):,}. Use shorter docids, or fewer query_tokens with a decoder-only model."
            )

    def _number_collisions(self, docids: Iterable[Hashable]) -> list[Code]:
        """Return a distinguishing token for each of `docids` that occurs more than once, and () for the others."""
        docids = list(docids)
        frequencies, numbers = Counter(docids), Counter[Hashable]()
        suffixes: list[Code] = []
        for docid in docids:
            suffixes.append((self.add_token(("number", numbers[docid])),) if frequencies[docid] > 1 else ())
            numbers[docid] += 1
        self.collision_count = len(docids) - len(frequencies)
        return suffixes
