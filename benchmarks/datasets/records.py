"""The value types that all dataset loaders produce: document sources, splits and judged queries."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

from pydantic import Field

from bmi_plugin import BmiError, Document
from bmi_plugin.data.records import Columns
from bmi_plugin.limits import MAX_ID_CHARACTERS
from bmi_plugin.options import Options

SPLIT_VERSION = 2
"""Version 1 matched qrels queries across splits by id and text, and trained on every label above 0."""
SPLIT_ALIASES = {
    "train": ("train", "training"),
    "dev": ("dev", "validation", "valid", "val"),
    "test": ("test", "testing"),
}
SPLIT_BY_ALIAS = {alias: split for split, aliases in SPLIT_ALIASES.items() for alias in aliases}


class RelevanceRuleDict(TypedDict):
    """The relevance rule of a split, in the form that is hashed and stored in result.json."""

    threshold: int
    self_matches: list[str]


DEFAULT_RELEVANCE = RelevanceRuleDict(threshold=1, self_matches=[])


class _QueryFields(NamedTuple):
    query_id: str
    text: str
    labels: dict[str, int]
    """Relevance grade by document id."""


class Query(_QueryFields):
    """A judged query. Its relevance rule is in attributes, because stored hashes cover the three tuple items."""

    threshold: int = 1
    """The lowest label that is relevant."""
    is_self_match: bool = False
    """True if the query is itself the document `query_id`, which is then excluded from its ranking."""

    @property
    def relevant(self) -> list[str]:
        """The ids of the documents whose label is at least `threshold`."""
        return [doc_id for doc_id, label in self.labels.items() if label >= self.threshold]

    def replace_labels(self, labels: dict[str, int]) -> "Query":
        """Return a copy with `labels`. Unlike `_replace`, it keeps the relevance rule."""
        query = Query(self.query_id, self.text, labels)
        query.threshold, query.is_self_match = self.threshold, self.is_self_match
        return query


class DocumentSource(NamedTuple):
    name: str
    read: Callable[[], Iterable[tuple[str, Document]]]
    """Yields each document with its location, for messages."""
    read_column: Callable[[str], dict[str, str]]
    """Returns the nonempty values of another column by document id. Raises `BmiError` if there is no such column."""


class Split(NamedTuple):
    name: str
    read: Callable[[], list[Query]]
    is_log: bool = False
    """In a query log, queries with the same normalized text are one query, even if their ids differ."""
    is_hashed: bool = False
    """True if the dataset specifies no splits, so that queries were assigned by a hash of their text."""


class OpenedDataset(NamedTuple):
    documents: DocumentSource
    splits: dict[str, Split]
    """Those of train, dev and test that the dataset has."""
    custom_split: Split | None = None
    """The queries of the requested ir_datasets id, if that id is not one of `splits`."""


class Changes(Options):
    """The differences between a run's collection and its dataset. An id in `added` and `removed` is a replacement."""

    added: list[Document] = Field(default_factory=list)
    removed: list[str] = Field(default_factory=list)
    log: list[tuple[str, str]] = Field(default_factory=list)
    """Pairs of a query and the id of a relevant document."""
    columns: Columns = Field(default_factory=dict)
    """The values of the `added` documents in the columns that the strategy reads."""

    def merge(self, later: "Changes") -> "Changes":
        """Return the combined effect of these changes followed by `later`."""
        removed_ids = set(later.removed)
        deleted_ids = removed_ids - {document.doc_id for document in later.added}
        return Changes(
            added=[document for document in self.added if document.doc_id not in removed_ids] + later.added,
            removed=list(dict.fromkeys(self.removed + later.removed)),
            log=[(query, doc_id) for query, doc_id in self.log if doc_id not in deleted_ids] + later.log,
            columns=later.apply_to_columns(self.columns),
        )

    def apply_to_columns(self, columns: Columns) -> Columns:
        """Return `columns` without the values of the removed documents, and with those of the added ones."""
        removed_ids = set(self.removed)
        return {
            name: {doc_id: value for doc_id, value in columns.get(name, {}).items() if doc_id not in removed_ids}
            | self.columns.get(name, {})
            for name in columns | self.columns
        }


def normalize_query(query: str) -> str:
    """Return a key that ignores case, Unicode compatibility forms, spacing and final punctuation."""
    return " ".join(unicodedata.normalize("NFKC", query).casefold().split()).rstrip("?!.。؟ ")


def validate_id(record_id: str, location: str) -> str:
    """Return a document or query id. Raise `BmiError` if it is blank, too long, or contains a line break or NUL."""
    if not record_id.strip() or "\n" in record_id or "\r" in record_id or "\0" in record_id:
        raise BmiError(f"{location}: the id {record_id!r:.80} is empty or contains a line break or a NUL character.")
    if len(record_id) > MAX_ID_CHARACTERS:
        raise BmiError(f"{location}: the id has {len(record_id):,} characters. The limit is {MAX_ID_CHARACTERS:,}.")
    return record_id


def add_judgment(labels: dict[str, int], doc_id: str, label: int, counts: Counter[str]) -> None:
    """Store `label` in `labels`, keeping the maximum of duplicates. Negative labels crash ir_measures and become 0."""
    if doc_id in labels:
        counts["repeated_judgements_merged"] += 1
    elif label <= 0:
        counts["judgements_of_0_or_below"] += 1
    labels[doc_id] = max(labels.get(doc_id, 0), label)
