"""Loads an ir_datasets id: finds its sibling splits, and converts its records to documents and queries."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, Any

import ir_datasets
from ir_datasets.util import RequestsDownload

from bmi_plugin import BmiError, Document
from bmi_plugin.benchmarks.datasets.columns import QUERY, TEXT, TITLE, Role, get_aliases
from bmi_plugin.benchmarks.datasets.downloads import translate_download_errors
from bmi_plugin.benchmarks.datasets.reader import Reader
from bmi_plugin.benchmarks.datasets.records import (
    SPLIT_ALIASES,
    DocumentSource,
    OpenedDataset,
    Query,
    Split,
    add_judgment,
    validate_id,
)
from bmi_plugin.limits import validate_query
from bmi_plugin.readers.columns import find_column_indexes, normalize_column_name

_EXTRA_TEXT_FIELDS = ("summary", "detailed_description", "conclusion", "premises_texts", "code")
# Official relevance thresholds by id pattern. ir_datasets records them for only some ids, and only as documentation.
_THRESHOLDS = {
    r"msmarco-passage(-v2)?/trec-dl-.+": 2,
    r"msmarco-document/trec-dl-hard(/.+)?": 2,
    r"beir/msmarco/test": 2,  # the qrels of msmarco-passage/trec-dl-2019
    r"antique/.+": 3,
}
_SELF_MATCH_DATASETS = r"(nano-)?beir/(arguana|quora)(/.+)?"  # their queries are also documents


def list_dataset_ids() -> set[str]:
    return set(ir_datasets.registry)


def open_download(url: str) -> AbstractContextManager[IO[bytes]]:
    """Stream `url` with the retries of the ir_datasets downloader, without storing it."""
    return RequestsDownload(url).stream()


def get_threshold(name: str) -> int:
    """Return the lowest label that the official binary measures of the dataset `name` count as relevant."""
    return next((threshold for pattern, threshold in _THRESHOLDS.items() if re.fullmatch(pattern, name)), 1)


def open_registered_dataset(name: str, reader: Reader, allow_unjudged: bool = False) -> OpenedDataset | None:
    """Open the id `name` with the splits of its nearest ancestor that has any. Return None if it is not registered.

    Raise `BmiError` if it has no documents, or if it has queries without qrels and `allow_unjudged` is false.
    """
    try:
        dataset = ir_datasets.load(name)
    except KeyError:
        return None
    if not dataset.has_docs():
        raise BmiError(f"The dataset {name!r} has no documents.")

    def open_split(split_id: str) -> Split:
        return Split(split_id, partial(_read_queries, split_id, reader))

    documents = DocumentSource(name, partial(_read_documents, name, reader), partial(_read_column, name))
    custom_split = open_split(name) if _is_judged(dataset) else None
    for parent in _iterate_ancestors(name):
        if split_ids := _find_split_ids(parent, name):
            if custom_split is None and parent != name and dataset.has_queries() and not allow_unjudged:
                raise BmiError(
                    f"The dataset {name!r} has queries but no qrels. Use a judged id: {', '.join(split_ids.values())}."
                )
            is_standard_split = name in split_ids.values() or (parent == name and "test" in split_ids)
            splits = {split: open_split(split_id) for split, split_id in split_ids.items()}
            return OpenedDataset(documents, splits, None if is_standard_split else custom_split)
    return OpenedDataset(documents, {}, custom_split)


def has_same_documents(first_id: str, second_id: str) -> bool:
    first, second = ir_datasets.load(first_id), ir_datasets.load(second_id)
    return first.has_docs() and first.docs_handler() == second.docs_handler()


def _iterate_ancestors(name: str) -> Iterator[str]:
    """Yield `a/b/c`, `a/b` and `a` for `a/b/c`."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def _find_split_ids(parent: str, name: str) -> dict[str, str]:
    """Return, by split, the judged children of `parent` that have the same documents as `name`."""
    dataset_ids = list_dataset_ids()
    return {
        split: child
        for split, aliases in SPLIT_ALIASES.items()
        for child in (f"{parent}/{alias}" for alias in reversed(aliases))  # the first alias overwrites the others
        if child in dataset_ids and _is_judged(ir_datasets.load(child)) and has_same_documents(child, name)
    }


def _is_judged(dataset: ir_datasets.Dataset) -> bool:
    return dataset.has_queries() and dataset.has_qrels()


def _read_records(name: str, record_type: str) -> Iterator[Any]:
    with translate_download_errors(f"the {record_type} of {name}"):
        yield from getattr(ir_datasets.load(name), f"{record_type}_iter")()


def _read_documents(name: str, reader: Reader) -> Iterator[tuple[str, Document]]:
    extractor = _TextExtractor(name, reader)
    for record_number, record in enumerate(_read_records(name, "docs"), 1):
        title, text = extractor.get_title(record), extractor.get_text(record, TEXT)
        if title and TEXT.name not in reader.overrides and text != getattr(record, "text", None):
            text = text.strip().removeprefix(title).lstrip()  # default_text() often starts with the title
        location = f"{name}, record {record_number}"
        yield location, Document(validate_id(str(record.doc_id), location), text, title)


def _read_column(name: str, column: str) -> dict[str, str]:
    values, field_index = {}, None
    for record in _read_records(name, "docs"):
        if field_index is None and (field_index := find_column_indexes(record._fields, [(column,)])[0]) is None:
            raise BmiError(f"{name}: no field {column!r} among {', '.join(record._fields)}.")
        if not isinstance(value := record[field_index] or "", str | int | float):
            raise BmiError(f"{name}: the field {column!r} is not a string or a number.")
        if text := str(value).strip():
            values[str(record.doc_id)] = text
    return values


def _read_queries(name: str, reader: Reader) -> list[Query]:
    labels: dict[str, dict[str, int]] = {}
    for qrel in _read_records(name, "qrels"):
        try:
            label = int(qrel.relevance)
        except (AttributeError, TypeError, ValueError):
            raise BmiError(f"{name}: the judgment {qrel!r:.120} has no integer relevance.") from None
        add_judgment(labels.setdefault(str(qrel.query_id), {}), str(qrel.doc_id), label, reader.counts)
    extractor = _TextExtractor(name, reader)
    records = {str(record.query_id): record for record in _read_records(name, "queries")}
    texts = {query_id: extractor.get_text(record, QUERY) for query_id, record in records.items() if query_id in labels}
    reader.counts["judged_queries_without_text"] += len(labels) - len(texts)
    reader.counts["queries_dropped_for_having_no_judgement"] += len(records) - len(texts)
    queries = [
        Query(validate_id(query_id, name), validate_query(text, name), labels[query_id])
        for query_id, text in texts.items()
    ]
    threshold, is_self_match = get_threshold(name), bool(re.fullmatch(_SELF_MATCH_DATASETS, name))
    for query in queries:
        query.threshold, query.is_self_match = threshold, is_self_match
    return queries


class _TextExtractor:
    """Prefers the field that --columns names, then `default_text()`, then the fields with default names."""

    def __init__(self, dataset_id: str, reader: Reader) -> None:
        self._dataset_id, self._reader = dataset_id, reader
        self._field_cache: dict[tuple[type, Role], list[str]] = {}

    def get_title(self, record: Any) -> str:
        title = next((getattr(record, field) for field in self._select_fields(record, TITLE)), "")
        return title.strip() if isinstance(title, str) else ""

    def get_text(self, record: Any, role: Role) -> str:
        values = [getattr(record, field) or "" for field in self._select_fields(record, role)]
        if not values and hasattr(record, "default_text"):
            values = [record.default_text()]
        if not values or not all(isinstance(value, str) for value in values):
            raise BmiError(
                f"{self._dataset_id}: no text among the fields {', '.join(record._fields)}. "
                f"Specify one with --columns {role.name}=NAME."
            )
        return " ".join(filter(None, values))

    def _select_fields(self, record: Any, role: Role) -> list[str]:
        if (type(record), role) not in self._field_cache:
            self._reader.record_column_names(record._fields)
            field_by_key = {normalize_column_name(field): field for field in record._fields}
            names = [self._reader.overrides.get(role.name) or ""]
            has_override = normalize_column_name(names[0]) in field_by_key
            if not has_override and role == TITLE:
                names = list(get_aliases(role, self._reader.overrides)[:1])
            elif not has_override and not hasattr(record, "default_text"):
                extra_names = _EXTRA_TEXT_FIELDS if role == TEXT else ("title", "description")
                matches = [
                    name for name in role.default_names + extra_names if normalize_column_name(name) in field_by_key
                ]
                # A document without a `text` field is the concatenation of all matching fields.
                names = matches if role == TEXT and "text" not in matches else matches[:1]
            keys = map(normalize_column_name, names)
            self._field_cache[type(record), role] = [field_by_key[key] for key in keys if key in field_by_key]
        return self._field_cache[type(record), role]
