"""`Collection`: the documents, training samples and held-out queries that are read from a dataset."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self
from urllib.parse import unquote

from bmi_plugin import BmiError, Document, Sample
from bmi_plugin.benchmarks.datasets.leakage import LeakFilter
from bmi_plugin.benchmarks.datasets.records import (
    DEFAULT_RELEVANCE,
    SPLIT_VERSION,
    Changes,
    DocumentSource,
    Query,
    RelevanceRuleDict,
    Split,
    normalize_query,
)
from bmi_plugin.benchmarks.datasets.resolver import DatasetSource
from bmi_plugin.benchmarks.datasets.splits import separate_splits
from bmi_plugin.data.records import Columns
from bmi_plugin.data.sequences import Documents
from bmi_plugin.limits import check_document
from bmi_plugin.storage.hashing import hash_values


@dataclass(frozen=True)
class Collection:
    """A dataset's documents and queries, after any subset selection or update."""

    documents: Documents
    training_history: list[Sample]
    """The samples that identify the training split. Under split version 1, they may include held-out texts."""
    held_out: dict[str, list[Query]]
    """The dev and test queries, by split."""
    source_names: dict[str, str]
    """The name of the source of the documents and of each split."""
    data_quality_counts: dict[str, int]
    """The numbers of records that were merged, dropped or found invalid, by their key in result.json."""
    all_training_pairs: list[tuple[str, str]]
    """Every (training query, relevant id) pair, including those for documents that an update may add later."""
    all_held_out: dict[str, list[Query]]
    """Every dev and test query, including those that a subset or an update excludes from `held_out`."""
    has_test_split: bool
    """False if the dataset specifies no test split, so that a run may have no queries to evaluate."""
    training_threshold: int = 1
    split_version: int = SPLIT_VERSION
    stored_overlaps: Mapping[str, int] = field(default_factory=dict)
    """For a stored run: the number of queries of a held-out split that it was trained on, by the split's hash."""
    columns: Columns = field(default_factory=dict)
    """The additional columns that the strategies read. `hashes` omits them, so that all strategies are comparable."""
    is_subset: bool = False
    base_collection: "Collection | None" = None
    """The collection to which changes were applied to produce this one."""

    @property
    def original(self) -> "Collection":
        """The collection before any update."""
        return self.base_collection or self

    @cached_property
    def leak_filter(self) -> LeakFilter:
        if self.base_collection is not None:
            return self.base_collection.leak_filter
        return LeakFilter(query.text for queries in self.all_held_out.values() for query in queries)

    @cached_property
    def training(self) -> list[Sample]:
        """The samples to train on. Under every split version, they exclude the texts of held-out queries."""
        if self.split_version == SPLIT_VERSION and self.base_collection is None:
            return self.training_history
        return list(self.leak_filter.filter_samples(self.training_history))

    @cached_property
    def seen_doc_ids(self) -> set[str]:
        """The ids of the documents that have a real training query."""
        return {self.documents.ids[sample.row] for sample in self.training_history}

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The content hashes of the documents and of each split."""
        contents: dict[str, Sequence[object]] = {"documents": self.documents, "train": self.training_history}
        for split, queries in self.held_out.items():
            # Runs under different rules get different hashes. The default rule is omitted, as in stored runs.
            rule = _get_relevance_rule(queries)
            contents[split] = queries if rule == DEFAULT_RELEVANCE else [*queries, rule]
        return {name: hash_values(content) for name, content in contents.items()}

    @property
    def data_hash(self) -> str:
        return hash_values([self.hashes])

    def get_queries(self, split: str) -> list[Query]:
        """Return the queries of the held-out `split`. Raise `BmiError` if it has none."""
        if not self.held_out[split]:
            raise BmiError(
                f"{self.source_names['documents']} has no judged {split} queries: there is nothing to evaluate."
            )
        return self.held_out[split]

    def get_counts(self) -> dict[str, int]:
        """Return the collection's sizes and data quality counts, for `counts` in result.json."""
        sizes = {"documents": len(self.documents), "training_pairs": len(self.training_history)}
        query_counts = {f"{split}_queries": len(queries) for split, queries in self.held_out.items()}
        return sizes | query_counts | self.data_quality_counts

    def describe_relevance(self) -> dict[str, RelevanceRuleDict]:
        """Return the relevance rule of each split, for result.json."""
        held_out_rules = {split: _get_relevance_rule(queries) for split, queries in self.held_out.items()}
        return {"train": RelevanceRuleDict(threshold=self.training_threshold, self_matches=[]), **held_out_rules}

    def select_subset(self, max_documents: int, seed: int | None = None) -> Self:
        """Return the `max_documents` documents with the lowest id hashes, and their queries.

        The selection depends only on the document ids and `seed`.
        """
        if max_documents >= len(self.documents):
            return self
        salt = [seed] if seed else []
        rows = sorted(range(len(self.documents)), key=lambda row: hash_values([self.documents.ids[row], *salt]))
        documents = Documents(self.documents[row] for row in sorted(rows[:max_documents]))
        subset = replace(self, is_subset=True)._replace_documents(documents, Changes())
        differences = Counter(self.get_counts()) - Counter(subset.get_counts())
        excluded_counts = {f"{key}_outside_the_subset": count for key, count in differences.items()}
        return replace(subset, data_quality_counts=self.data_quality_counts | excluded_counts)

    def apply_changes(self, changes: Changes) -> Self:
        """Return a copy with the removals, additions and logged queries of `changes`."""
        removed_ids = set(changes.removed)
        remaining = (document for document in self.documents if document.doc_id not in removed_ids)
        documents = Documents(chain(remaining, changes.added))
        columns = changes.apply_to_columns(self.columns)
        return replace(self._replace_documents(documents, changes), columns=columns, base_collection=self)

    def _replace_documents(self, documents: Documents, changes: Changes) -> Self:
        """A held-out query is dropped if all its relevant documents were removed or are outside the subset."""
        row_by_id = {doc_id: row for row, doc_id in enumerate(documents.ids)}
        removed_ids = set(changes.removed)

        def filter_queries(queries: list[Query]) -> Iterator[Query]:
            for query in queries:
                labels = {
                    doc_id: label
                    for doc_id, label in query.labels.items()
                    if doc_id in row_by_id or not (self.is_subset or doc_id in removed_ids)
                }
                filtered_query = query.replace_labels(labels)
                if filtered_query.relevant or (labels == query.labels and not self.is_subset):
                    yield filtered_query

        held_out = {
            split: _mark_self_matches(list(filter_queries(queries)), documents, row_by_id)
            for split, queries in self.all_held_out.items()
        }
        training = _build_samples(self.all_training_pairs + changes.log, row_by_id)
        return replace(self, documents=documents, training_history=training, held_out=held_out)


def read_collection(
    source: DatasetSource,
    max_docs: int | None = None,
    subset_seed: int | None = None,
    split_version: int = SPLIT_VERSION,
    column_names: Iterable[str] = (),
) -> Collection:
    """Read and validate `source`, and log what was read and dropped. Raise `BmiError` for invalid data.

    `max_docs` and `subset_seed` select a subset. A previous `split_version` reproduces the splits of a stored run.
    `column_names` are the additional columns of the documents to read.
    """
    counts = source.reader.counts
    documents = Documents(_read_unique_documents(source.documents, counts))
    row_by_id = {doc_id: row for row, doc_id in enumerate(documents.ids)}
    columns = {name: source.documents.read_column(name) for name in dict.fromkeys(column_names)}
    origins = {"documents": source.documents.name} | {name: split.name for name, split in source.splits.items()}
    train, dev, test = (_read_split(source.splits.get(name), row_by_id.keys()) for name in ("train", "dev", "test"))
    source.reader.check_column_overrides()
    judged_ids = [doc_id for query in test or dev for doc_id in query.labels]
    if judged_ids:
        _check_id_overlap(judged_ids, row_by_id.keys(), origins["test" if test else "dev"], documents[0])
    train, dev, is_dev_from_train = separate_splits(source, train, dev, test, split_version)
    if is_dev_from_train:
        origins["dev"] = f"carved from {origins['train']}"  # result.json stores this text

    all_held_out = {"dev": dev, "test": test}
    held_out = {split: _mark_self_matches(queries, documents, row_by_id) for split, queries in all_held_out.items()}
    for query in held_out["dev"] + held_out["test"]:
        counts["held_out_judgements_of_unknown_documents"] += sum(doc_id not in row_by_id for doc_id in query.labels)
        counts["held_out_queries_that_can_only_miss"] += row_by_id.keys().isdisjoint(query.relevant)
        counts["held_out_queries_excluded_from_their_own_ranking"] += query.is_self_match

    if source.training_documents is not None:
        # The training dataset may use the same id for a different text.
        row_by_id = {
            document.doc_id: row_by_id[document.doc_id]
            for document in _read_unique_documents(source.training_documents, Counter())
            if document.doc_id in row_by_id and document == documents[row_by_id[document.doc_id]]
        }
    threshold = train[0].threshold if train and split_version > 1 else 1
    pairs = [(query.text, doc_id) for query in train for doc_id, label in query.labels.items() if label >= threshold]
    if pairs:
        _check_id_overlap([doc_id for _, doc_id in pairs], row_by_id.keys(), origins["train"], documents[0])
    training = _build_samples(pairs, row_by_id)
    counts["training_judgements_of_unknown_documents"] = len(pairs) - len(training)
    if source.training_documents is not None:
        pairs = [(text, doc_id) for text, doc_id in pairs if doc_id in row_by_id]

    collection = Collection(
        documents=documents,
        training_history=training,
        held_out=held_out,
        source_names=origins,
        data_quality_counts=dict(+counts),  # unary plus removes the zero counts
        all_training_pairs=pairs,
        all_held_out=all_held_out,
        has_test_split="test" in source.splits and not source.splits["test"].is_hashed,
        training_threshold=threshold,
        split_version=split_version,
        columns=columns,
    )
    if max_docs is not None:
        collection = collection.select_subset(max_docs, subset_seed)
    source.reader.log_summary(collection.data_quality_counts)
    return collection


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced items. Adjacent items in a file tend to have the same topic."""
    count = min(max_count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _build_samples(pairs: Sequence[tuple[str, str]], row_by_id: Mapping[str, int]) -> list[Sample]:
    return [Sample(text, row_by_id[doc_id]) for text, doc_id in pairs if doc_id in row_by_id]


def _get_relevance_rule(queries: Sequence[Query]) -> RelevanceRuleDict:
    return RelevanceRuleDict(
        threshold=queries[0].threshold if queries else 1,
        self_matches=[query.query_id for query in queries if query.is_self_match],
    )


def _mark_self_matches(queries: Sequence[Query], documents: Documents, row_by_id: Mapping[str, int]) -> list[Query]:
    """Return copies with `is_self_match` set. An equal id is not sufficient: numeric ids often collide by chance."""

    def is_self_match(query: Query) -> bool:
        if query.query_id not in row_by_id or query.query_id in query.relevant:
            return False
        document = documents[row_by_id[query.query_id]]
        document_texts = map(normalize_query, (document.text, document.full_text))
        return query.is_self_match or normalize_query(query.text) in document_texts

    copies = [query.replace_labels(query.labels) for query in queries]
    for query in copies:
        query.is_self_match = is_self_match(query)
    return copies


def _read_unique_documents(source: DocumentSource, counts: Counter[str]) -> Iterator[Document]:
    hash_by_id: dict[str, int] = {}
    for location, document in source.read():
        check_document(document.text, document.title, location)
        if (previous_hash := hash_by_id.get(document.doc_id)) is None:
            hash_by_id[document.doc_id] = hash(document)
            counts["empty_documents_kept"] += not (document.title or document.text.strip())
            yield document
        elif previous_hash == hash(document):
            counts["repeated_documents_merged"] += 1
        else:
            raise BmiError(f"{location}: the id {document.doc_id!r} was already used for a different text.")
    if not hash_by_id:
        raise BmiError(f"{source.name} has no documents.")


def _read_split(split: Split | None, doc_ids: Set[str]) -> list[Query]:
    def decode_id(doc_id: str) -> str:
        """TREC files, including those of a run directory, encode a space in an id as %20."""
        return unquote(doc_id) if doc_id not in doc_ids and unquote(doc_id) in doc_ids else doc_id

    return [
        query
        if query.labels.keys() <= doc_ids
        else query.replace_labels({decode_id(doc_id): label for doc_id, label in query.labels.items()})
        for query in (split.read() if split else ())
    ]


def _check_id_overlap(judged_ids: Sequence[str], doc_ids: Set[str], split_name: str, example: Document) -> None:
    if doc_ids.isdisjoint(judged_ids):
        raise BmiError(
            f"No judgment in {split_name} matches a document: the judgments have ids such as {judged_ids[0]!r:.60}, "
            f"and the documents have ids such as {example.doc_id!r:.60}."
        )
