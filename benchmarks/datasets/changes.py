"""Reads and validates the inputs of `update`: documents to add, ids to remove and a query log."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from pathlib import Path

from bmi_plugin import BmiError, Document
from bmi_plugin.benchmarks.datasets.collection import Collection
from bmi_plugin.benchmarks.datasets.columns import ID
from bmi_plugin.benchmarks.datasets.reader import Judgment, Reader, format_count_line
from bmi_plugin.benchmarks.datasets.records import Changes, normalize_query, validate_id
from bmi_plugin.limits import check_document, validate_query
from bmi_plugin.readers.columns import MissingColumnError
from bmi_plugin.readers.tables import read_lines
from bmi_plugin.storage.files import expand_path

Additions = Path | str | Iterable[Document | tuple[str, ...]]
Removals = Path | str | Iterable[str]
QueryLog = Path | str | Iterable[tuple[str, str]]


def read_changes(
    collection: Collection, add: Additions | None, remove: Removals | None, log: QueryLog | None, reader: Reader
) -> tuple[Changes, dict[str, int]]:
    """Return the changes that `add`, `remove` and `log` make to `collection`, and the counts of skipped records.

    Raise `BmiError` if an input is invalid, if no document would remain, or if nothing would change.
    """
    documents_by_id = {document.doc_id: document for document in collection.documents}
    removed_ids = [] if remove is None else _read_removals(remove, documents_by_id.keys(), reader)
    for doc_id in removed_ids:
        del documents_by_id[doc_id]
    added = []
    for location, document in () if add is None else _read_additions(add, reader):
        if document.doc_id not in documents_by_id:
            documents_by_id[validate_id(document.doc_id, location)] = document
            added.append(document)
        elif documents_by_id[document.doc_id] == document:
            reader.counts["documents_already_there"] += 1
        else:
            raise BmiError(
                f"{location}: another text has the id {document.doc_id!r}. To replace one, also --remove it."
            )
    columns = {name: _read_added_column(add, added, name, reader) for name in collection.columns if added}
    if not documents_by_id:
        raise BmiError("update: no document would be left.")
    pairs = [] if log is None else _read_query_log(log, collection, documents_by_id.keys(), reader)
    reader.check_column_overrides()
    reader.log_summary(reader.counts)
    if not (added or removed_ids or pairs):
        detail = " ".join(format_count_line(key, count) for key, count in reader.counts.items())
        raise BmiError(f"update: nothing to change. {detail or 'Pass a non-empty --add, --remove or --log.'}")
    return Changes(added=added, removed=removed_ids, log=pairs, columns=columns), dict(reader.counts)


def _read_additions(additions: Additions, reader: Reader) -> Iterator[tuple[str, Document]]:
    if isinstance(additions, Path | str):
        records: Iterable[tuple[str, tuple[str, ...]]] = reader.read_documents(expand_path(additions))
    else:
        records = _validate_tuples(additions, "add", (2, 3), "(id, text) or (id, text, title)")
    for location, fields in records:
        doc_id, text, title = Document(*fields)
        check_document(text, title, location)
        yield location, Document(doc_id.strip(), text, title.strip())


def _read_added_column(additions: Additions | None, added: list[Document], name: str, reader: Reader) -> dict[str, str]:
    if not isinstance(additions, Path | str):
        raise BmiError(f"update: the strategy reads the column {name!r}, so add must be a file that has that column.")
    values = reader.read_column(expand_path(additions), name)
    return {document.doc_id: values[document.doc_id] for document in added if document.doc_id in values}


def _read_removals(removals: Removals, doc_ids: Set[str], reader: Reader) -> list[str]:
    if not isinstance(removals, Path | str):
        records = [("remove", doc_id) for doc_id in removals]
    elif isinstance(removals, str) and not _is_file(removals):
        fields = [removals] if removals in doc_ids else removals.split(",")
        records = [("--remove names no file", field.strip()) for field in fields if field.strip()]
    else:
        path = expand_path(removals)
        records = [(location, line.strip()) for location, line in read_lines(path, reader.encoding)]
        # An id may look like a header, so the file is parsed as a table only if its first line is not a known id.
        if records and records[0][1] not in doc_ids:
            with suppress(MissingColumnError):
                records = [(location, doc_id.strip()) for location, (doc_id,) in reader.read_table(path, ID)]
    for location, doc_id in records:
        if doc_id not in doc_ids:
            raise BmiError(f"{location}: the run has no document {doc_id!r:.80}. It has ids such as {min(doc_ids)!r}.")
    return list(dict.fromkeys(doc_id for _, doc_id in records))


def _read_query_log(log: QueryLog, collection: Collection, doc_ids: Set[str], reader: Reader) -> list[tuple[str, str]]:
    if isinstance(log, Path | str):
        judgments = reader.read_log(expand_path(log))
    else:
        judgments = (
            Judgment(location, validate_query(query, location).strip(), "", doc_id.strip(), 1, "")
            for location, (query, doc_id) in _validate_tuples(log, "log", (2,), "(query, document id)")
        )
    held_out_texts = {normalize_query(query.text) for queries in collection.all_held_out.values() for query in queries}
    pairs = []
    for _, text, _, doc_id, label, split in judgments:
        if not text or label <= 0:
            reader.counts["logged_queries_empty_or_not_relevant"] += 1
        elif doc_id not in doc_ids:
            reader.counts["logged_queries_for_unknown_documents"] += 1
        elif split in ("dev", "test") or normalize_query(text) in held_out_texts:
            reader.counts["logged_queries_dropped_as_held_out"] += 1
        else:
            pairs.append((text, doc_id))
    if not pairs and reader.counts["logged_queries_for_unknown_documents"]:
        raise BmiError(f"The log names none of the run's documents, which have ids such as {min(doc_ids)!r}.")
    return pairs


def _validate_tuples(
    items: Iterable[tuple[str, ...]], parameter: str, lengths: tuple[int, ...], expected_form: str
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the location and the strings of each item, with unpaired surrogates replaced."""
    for index, item in enumerate(items):
        location = f"{parameter}[{index}]"
        if not (
            isinstance(item, tuple | list) and len(item) in lengths and all(isinstance(text, str) for text in item)
        ):
            raise BmiError(f"{location} is {item!r:.60}, but must be a tuple of strings: {expected_form}.")
        yield location, tuple(text.encode(errors="replace").decode() for text in item)


def _is_file(name: str) -> bool:
    with suppress(OSError):  # a long list of ids exceeds the maximum file name length
        return expand_path(name).is_file()
    return False
