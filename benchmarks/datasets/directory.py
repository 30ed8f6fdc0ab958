"""Loads a dataset directory: a document file, and queries as a query log or with qrels."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from bmi_plugin import BmiError
from bmi_plugin.benchmarks.datasets.listing import list_dataset_files
from bmi_plugin.benchmarks.datasets.reader import Reader
from bmi_plugin.benchmarks.datasets.records import (
    DocumentSource,
    OpenedDataset,
    Query,
    Split,
    add_judgment,
    normalize_query,
    validate_id,
)

_SPLIT_BY_HASH_BUCKET = ("train",) * 8 + ("dev", "test")
_QueriesBySplit = defaultdict[str | None, dict[str, Query]]
"""Queries by split and id. The key None contains those whose split is unspecified."""


class _Topic(NamedTuple):
    text: str
    split: str | None


def open_directory(directory: Path, name: str, reader: Reader, split_by_hash: bool = True) -> OpenedDataset:
    """Open `directory` as the dataset `name`. Queries are read immediately, because they determine the splits.

    If no file or column specifies a split, queries are assigned by hash, or all to train if `split_by_hash` is false.
    """
    files = list_dataset_files(directory)
    reader.unused_inputs += files.unused_names
    queries = _QueriesBySplit(dict)
    # Qrels files are grouped by the keys in `files.queries` of the files that contain their query texts.
    qrels_groups: dict[tuple[str | None, ...], dict[str | None, Path]] = defaultdict(dict)
    for split, path in files.qrels.items():
        if split in files.queries:
            qrels_groups[(split,)][split] = path
        elif split is None:
            qrels_groups[tuple(files.queries)][split] = path
        elif None in files.queries:
            qrels_groups[(None,)][split] = path
        else:
            raise BmiError(f"{path} has no corresponding file of {split} queries.")
    for topic_splits, qrels_paths in qrels_groups.items():
        _add_judged_queries({split: files.queries[split] for split in topic_splits}, qrels_paths, reader, queries)
    log_paths = {split: path for split, path in files.queries.items() if not any(split in key for key in qrels_groups)}
    for split, path in log_paths.items():
        _add_logged_queries(path, split, reader, queries)
    for split in filter(None, [*files.qrels, *log_paths]):
        queries.setdefault(split, {})
    if files.queries and not any(queries.values()):
        path = next(iter(files.queries.values()))
        raise BmiError(f"{path} has no query with a document. To run without queries, move it out of the directory.")

    unassigned = queries.pop(None, {})
    is_hashed = split_by_hash and bool(unassigned) and not queries
    for query_id, query in unassigned.items():
        split = _SPLIT_BY_HASH_BUCKET[int(_hash_query_text(query.text), 16) % 10] if is_hashed else "train"
        queries[split].setdefault(query_id, query)
    suffix = " (by hash)" if is_hashed else ""
    splits = {
        split: Split(f"{name}/{split}{suffix}", partial(list, queries[split].values()), bool(log_paths), is_hashed)
        for split in ("train", "dev", "test")
        if is_hashed or split in queries
    }
    read_documents = partial(reader.read_documents, files.documents)
    return OpenedDataset(DocumentSource(name, read_documents, partial(reader.read_column, files.documents)), splits)


def _add_logged_queries(path: Path, file_split: str | None, reader: Reader, queries: _QueriesBySplit) -> None:
    for location, text, query_id, doc_id, label, split in reader.read_log(path):
        query_id = validate_id(query_id, location) if query_id else f"q{_hash_query_text(text)[:16]}"
        query = queries[split or file_split].setdefault(query_id, Query(query_id, text, {}))
        if query.text != text and normalize_query(query.text) != normalize_query(text):
            raise BmiError(f"{location}: the query id {query_id!r} was already used for a different text.")
        add_judgment(query.labels, doc_id, label, reader.counts)


def _add_judged_queries(
    topic_paths: Mapping[str | None, Path],
    qrels_paths: Mapping[str | None, Path],
    reader: Reader,
    queries: _QueriesBySplit,
) -> None:
    topics: dict[str, _Topic] = {}
    for file_split, path in topic_paths.items():
        for location, (query_id, text, split) in reader.read_topics(path, with_split=None in qrels_paths):
            topic = _Topic(text, split or file_split)
            if topics.setdefault(query_id, topic) != topic:
                raise BmiError(f"{location}: the query id {query_id!r} was already used for a different text or split.")
    # Labels by query id, split and document id.
    labels: dict[str, dict[str | None, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for file_split, path in qrels_paths.items():
        for location, _, query_id, doc_id, label, split in reader.read_qrels(path):
            query_id = query_id if query_id in topics else unquote(query_id)
            if query_id not in topics:
                file_names = " or ".join(path.name for path in topic_paths.values())
                raise BmiError(f"{location}: the query {query_id!r} is not in {file_names}.")
            add_judgment(labels[query_id][split or file_split or topics[query_id].split], doc_id, label, reader.counts)
    reader.counts["queries_dropped_for_having_no_judgement"] += len(topics) - len(labels)
    reader.counts["empty_queries_kept"] += sum(not topics[query_id].text.strip() for query_id in labels)
    for query_id, topic in topics.items():
        for query_split, query_labels in labels.get(query_id, {}).items():
            queries[query_split][query_id] = Query(query_id, topic.text, query_labels)


def _hash_query_text(text: str) -> str:
    return sha256(normalize_query(text).encode()).hexdigest()
