"""Reads document, query and qrels files by column role, and counts the rows that were read and dropped."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bmi_plugin import BmiError, Document
from bmi_plugin.benchmarks.datasets.columns import (
    DOCID,
    ID,
    IGNORE,
    LABEL,
    LEGACY_LABELS,
    QID,
    QUERY,
    SPLIT,
    TENTATIVE_LABELS,
    TEXT,
    TITLE,
    TOPIC,
    TOPIC_ID,
    Role,
    get_aliases,
    get_ignored_names,
    parse_columns,
)
from bmi_plugin.benchmarks.datasets.labels import (
    find_ambiguous_columns,
    has_rank_column,
    parse_label,
    select_candidate_columns,
)
from bmi_plugin.benchmarks.datasets.records import SPLIT_BY_ALIAS, validate_id
from bmi_plugin.limits import validate_query
from bmi_plugin.option_syntax import format_value
from bmi_plugin.readers.columns import MissingColumnError, normalize_column_name
from bmi_plugin.readers.delimited import read_tsv_rows
from bmi_plugin.readers.tables import Record, is_delimited, read_lines, read_records, read_values

logger = logging.getLogger(__name__)

_COUNT_DESCRIPTIONS = {
    "empty_documents_kept": "Empty documents kept",
    "repeated_documents_merged": "Duplicate documents merged",
    "documents_already_there": "Documents skipped because they are already indexed",
    "empty_queries_kept": "Empty queries kept",
    "queries_dropped_for_having_no_judgement": "Unjudged queries dropped",
    "judged_queries_without_text": "Judged queries dropped because they have no text",
    "repeated_judgements_merged": "Duplicate judgments merged",
    "judgements_of_0_or_below": "Judgments with a label of 0 or less",
    "log_rows_dropped_for_an_empty_query_docid_or_label": "Log rows dropped because the query, docid or label is empty",
    "training_queries_dropped_as_held_out": "Training queries dropped because they occur in dev or test",
    "training_judgements_of_unknown_documents": "Training judgments dropped because the document id is unknown",
    "dev_queries_dropped_as_test_queries": "Dev queries dropped because they occur in test",
    "held_out_judgements_of_unknown_documents": "Held-out judgments with an unknown document id",
    "held_out_queries_that_can_only_miss": "Held-out queries with no relevant document in the collection",
    "held_out_queries_excluded_from_their_own_ranking": "Held-out queries with an excluded self-match",
    "logged_queries_empty_or_not_relevant": "Logged queries dropped because they are empty or not relevant",
    "logged_queries_for_unknown_documents": "Logged queries dropped because the document id is unknown",
    "logged_queries_dropped_as_held_out": "Logged queries dropped because they belong to dev or test",
}
"""The printed text for each stored `counts` key. Keys such as `documents_outside_the_subset` need no entry."""


class Judgment(NamedTuple):
    """A row of a query log or a qrels file. A string that the file does not provide is empty."""

    location: str
    query: str
    query_id: str
    doc_id: str
    label: int
    split: str


class _ColumnUsage(NamedTuple):
    """Accumulated over a file, because the rows of a JSON Lines file may have different keys."""

    label_names: list[str]
    unused_names: list[str]


class Reader:
    """Reads the files of one command, with its `--columns` and `--encoding` values.

    `inherited` is the `columns` value of a previous command. Unlike `columns`, it may name columns that no file has.
    `legacy_labels` selects the label column as releases up to 0.3.0 did, to reproduce the data of a stored run.
    """

    def __init__(
        self,
        columns: str | None = None,
        encoding: str | None = None,
        inherited_columns: str | None = None,
        legacy_labels: bool = False,
    ) -> None:
        self._explicit_overrides = parse_columns(columns)
        self.overrides = parse_columns(inherited_columns) | self._explicit_overrides
        self.encoding = encoding or "utf-8"
        self.counts: Counter[str] = Counter()
        """The numbers of merged and dropped records, by their key in result.json."""
        self.unused_inputs: list[str] = []
        """The files and columns that were ignored."""
        self._legacy_labels = legacy_labels
        self._label_role = LABEL._replace(default_names=LEGACY_LABELS) if legacy_labels else LABEL
        self._row_counts: dict[Path, int] = {}
        self._column_usage: dict[Path, _ColumnUsage] = {}
        self._seen_column_names: set[str] = set()

    def read_documents(self, path: Path) -> Iterator[tuple[str, Document]]:
        """Yield each document with its location."""
        for location, (doc_id, text, title) in self._read_table_or_pairs(path, ID, TEXT, TITLE):
            yield location, Document(validate_id(doc_id.strip(), location), text, title.strip())

    def read_column(self, path: Path, name: str) -> dict[str, str]:
        """Return the nonempty values of the column `name` in the document file `path`, by document id."""
        header_names: dict[str, None] = {}  # the rows of a JSON Lines file may have different keys
        records = read_records(
            path,
            [get_aliases(ID, self.overrides)],
            [(name,)],
            self.encoding,
            lambda _, header: header_names.update(dict.fromkeys(header)),
        )
        values = {}
        with suppress(MissingColumnError):  # a file without a header
            values = {doc_id.strip(): value.strip() for _, (doc_id, value) in records if value.strip()}
        matches = [other for other in header_names if normalize_column_name(other) == normalize_column_name(name)]
        if not matches:
            quoted_names = ", ".join(f"{other!r:.30}" for other in islice(header_names, 12)) or "an id and a text"
            raise BmiError(f"The strategy reads the column {name!r}, but {path} has only {quoted_names}.")
        self.unused_inputs = [entry for entry in self.unused_inputs if entry != f"{matches[0]} in {path.name}"]
        return values

    def read_topics(self, path: Path, with_split: bool) -> Iterator[Record]:
        """Yield the id, text and split of each query. The split is empty unless `with_split` is true."""
        records = self._read_table_or_pairs(path, TOPIC_ID, TOPIC, SPLIT)
        for location, (query_id, text, split) in records:
            validate_query(text, location)
            query_id = validate_id(query_id.strip(), location)
            yield location, [query_id, text, _parse_split(split, location) if with_split else ""]

    def read_log(self, path: Path) -> Iterator[Judgment]:
        """Yield the complete rows of a query log. If no row has a label, every row gets the label 1."""
        optional_roles = [role._replace(is_optional=True) for role in (self._label_role, QID, SPLIT)]
        records = self.read_table(path, QUERY, DOCID, *optional_roles)
        rows = [(location, *map(str.strip, fields)) for location, fields in records]
        is_labeled = any(label for _, _, _, label, _, _ in rows)
        self._check_label_column(path, QUERY, is_labeled)
        label_names = self._column_usage[path].label_names
        for location, query, doc_id, label, query_id, split in rows:
            if validate_query(query, location) and doc_id and (label or not is_labeled):
                relevance = parse_label(label or "1", location, label_names)
                yield Judgment(location, query, query_id, doc_id, relevance, split and _parse_split(split, location))
            else:
                self.counts["log_rows_dropped_for_an_empty_query_docid_or_label"] += 1

    def read_qrels(self, path: Path) -> Iterator[Judgment]:
        """Yield the rows of a qrels table, or of a TREC qrels file without a header."""
        is_labeled = bool(get_aliases(LABEL, self.overrides))
        label_role = self._label_role._replace(is_optional=not is_labeled)
        records = self.read_table(path, QID, DOCID, label_role, SPLIT)
        try:
            for index, (location, fields) in enumerate(records):
                if index == 0:
                    self._check_label_column(path, QID, is_labeled)
                    label_names = self._column_usage[path].label_names
                query_id, doc_id, label, split = map(str.strip, fields)
                relevance = parse_label(label, location, label_names) if is_labeled else 1
                yield Judgment(location, "", query_id, doc_id, relevance, _parse_split(split, location))
        except MissingColumnError as error:
            has_header = error.aliases == get_aliases(label_role, self.overrides)
            if has_header or not any(map(_split_trec_line, self._read_first_lines(path, 3))):
                raise BmiError(f"{error} TREC qrels have `qid 0 docid label` on each line.") from None
            yield from self._read_trec_qrels(path)

    def read_table(self, path: Path, *roles: Role) -> Iterator[Record]:
        """Yield the values of `roles` in each row. Required roles must precede optional ones."""
        aliases_by_role = {role: get_aliases(role, self.overrides) for role in roles}
        label_names, unused_names = self._column_usage[path] = _ColumnUsage([], [])

        def inspect_header(location: str, header: Sequence[str]) -> None:
            name_by_key = {normalize_column_name(name): name for name in header if name.strip()}
            self.record_column_names(list(name_by_key))
            used_names = set()
            for role, aliases in aliases_by_role.items():
                keys = list(map(normalize_column_name, aliases))
                if not (matches := [name_by_key[key] for key in keys if key in name_by_key]):
                    continue
                if role == TEXT and len(matches) > 1 and keys[0] not in name_by_key:
                    raise BmiError(
                        f"{location}: {matches[0]!r} or {matches[1]!r} could be the text. Pass --columns text=NAME."
                    )
                if role.name == LABEL.name:
                    label_names.append(matches[0])
                used_names.add(matches[0])
            self.unused_inputs += [f"{name} in {path.name}" for name in name_by_key.values() if name not in used_names]
            known_names = {*used_names, *unused_names}
            unused_names.extend(name for name in header if name.strip() and name not in known_names)

        required = [aliases or role.default_names for role, aliases in aliases_by_role.items() if not role.is_optional]
        optional = [aliases for role, aliases in aliases_by_role.items() if role.is_optional]
        try:
            yield from self._count_rows(path, read_records(path, required, optional, self.encoding, inspect_header))
        except MissingColumnError as error:
            role_name = roles[required.index(error.aliases)].name
            message = str(error).replace("column '_id'", "column 'id'", 1)
            raise MissingColumnError(f"{message} Specify it with --columns {role_name}=NAME.", error.aliases) from None

    def record_column_names(self, names: Sequence[str]) -> None:
        self._seen_column_names.update(map(normalize_column_name, names))

    def check_column_overrides(self) -> None:
        """Raise `BmiError` if `--columns` names a column that no input has: default names would mask such a typo."""
        for role_name, name in self._explicit_overrides.items():
            names = get_ignored_names(self.overrides) if role_name == IGNORE else [normalize_column_name(name or "")]
            if name and not self._seen_column_names.issuperset(names):
                raise BmiError(f"--columns {role_name}={name}: no input has such a column.")

    def log_summary(self, counts: Mapping[str, int]) -> None:
        """Log the row count of each file, the unused files and columns, and `counts`."""
        if row_counts := [f"{count:,} in {path.name}" for path, count in self._row_counts.items()]:
            logger.info(f"Rows read: {', '.join(row_counts)}.")
        if unused_inputs := list(dict.fromkeys(self.unused_inputs)):
            suffix = " and more" if len(unused_inputs) > 12 else ""
            logger.info(f"Unused files and columns: {', '.join(unused_inputs[:12])}{suffix}.")
        for key, count in counts.items():
            logger.info(format_count_line(key, count))

    def _check_label_column(self, path: Path, query_role: Role, is_labeled: bool) -> None:
        """Reject a log or qrels file in which it is ambiguous which column, if any, contains the relevance labels."""
        if not get_aliases(LABEL, self.overrides):
            return
        label_names, unused_names = self._column_usage[path]
        label_name = label_names[0] if is_labeled and label_names else None
        label_key = normalize_column_name(label_name or "")
        is_explicit = label_key == normalize_column_name(self.overrides.get(LABEL.name) or "")
        if label_name and (is_explicit or label_key not in map(normalize_column_name, TENTATIVE_LABELS)):
            return
        ignored_names = get_ignored_names(self.overrides)
        unused_names = [name for name in unused_names if normalize_column_name(name) not in ignored_names]
        candidates = select_candidate_columns(unused_names, has_label=bool(label_name))
        # BEIR qrels name their graded label `score`. In a file with a rank column, it is a retrieval score.
        is_beir = query_role is QID and label_key == "score" and not has_rank_column(unused_names)
        if label_name and not is_beir:
            candidates.insert(0, label_name)
        if not candidates:
            return
        required = [get_aliases(role, self.overrides) or role.default_names for role in (query_role, DOCID)]
        records = read_values(path, required, [(name,) for name in candidates], self.encoding)
        ambiguous_names = find_ambiguous_columns(candidates, (values[2:] for _, values in records), label_name)
        if not ambiguous_names:
            return
        quoted_names = " or ".join(f"{name!r:.40}" for name in ambiguous_names[:4])
        problem = f"{path}: the column {quoted_names} may be a relevance label."
        if not self._legacy_labels:
            raise BmiError(
                f"{problem} Pass --columns label=NAME if only its values above 0 are relevant, or else "
                f"--columns {IGNORE}={format_value('+'.join(ambiguous_names))}."
            )
        logger.warning(
            f"Warning: {problem} The file is read with the label rules of the stored run, so irrelevant rows may "
            "count as relevant. Repeat the run to apply the current rules."
        )

    def _count_rows(self, path: Path, records: Iterator[Record]) -> Iterator[Record]:
        row_count = 0
        for row_count, record in enumerate(records, 1):  # noqa: B007
            yield record
        self._row_counts[path] = row_count

    def _read_first_lines(self, path: Path, count: int) -> list[str]:
        """Return the first `count` non-blank lines, or an empty list for JSON Lines and Parquet."""
        return [line for _, line in islice(read_lines(path, self.encoding), count)] if is_delimited(path) else []

    def _read_table_or_pairs(self, path: Path, *roles: Role) -> Iterator[Record]:
        try:
            yield from self.read_table(path, *roles)
        except MissingColumnError:
            if not any(map(_is_id_text_pair, self._read_first_lines(path, 1))):
                raise
            yield from self._count_rows(path, self._read_id_text_pairs(path))

    def _read_id_text_pairs(self, path: Path) -> Iterator[Record]:
        """Read the MS MARCO format: an id, a tab and a text on each line, without a header."""
        for location, fields in read_tsv_rows(path, self.encoding, field_count=2, prefer_quoted=False):
            if len(fields) < 2 or any(map(str.strip, fields[2:])):
                raise BmiError(f"{location}: {len(fields)} fields, but a file without a header needs 2: id and text.")
            yield location, [*fields[:2], ""]

    def _read_trec_qrels(self, path: Path) -> Iterator[Judgment]:
        records = ((location, [line]) for location, line in read_lines(path, self.encoding) if not line.startswith("#"))
        field_count = 0
        for location, (line,) in self._count_rows(path, records):
            fields = _split_trec_line(line)
            field_count = field_count or len(fields)
            if not fields or len(fields) != field_count:
                raise BmiError(f"{location}: expected `qid 0 docid label`. If an id has a space, separate with tabs.")
            yield Judgment(location, "", fields[0], fields[-2], parse_label(fields[-1], location), "")


def format_count_line(key: str, count: int) -> str:
    """Return the sentence that reports `count` for the stored `counts` key `key`."""
    description = _COUNT_DESCRIPTIONS.get(key) or key.replace("_", " ").capitalize()
    return f"{description}: {count:,}."


def _is_id_text_pair(line: str) -> bool:
    """A digit in the first field distinguishes an id from a column name."""
    first_field, separator, text = line.partition("\t")
    return bool(separator) and any(map(str.isdigit, first_field)) and (text[:1] == '"' or "\t" not in text.rstrip())


def _split_trec_line(line: str) -> list[str]:
    """Return 3 or 4 fields that end in a number, or an empty list. Space-separated TREC files have no quoting."""
    for separator in ("\t", None, ";", ","):
        fields = line.strip().split(separator)
        if separator and '"' in line:
            with suppress(csv.Error):
                fields = next(csv.reader([line.strip()], delimiter=separator, strict=True))
        if len(fields) in (3, 4) and fields[-1][-1:].isdigit():
            return [field.strip() for field in fields]
    return []


def _parse_split(text: str, location: str) -> str:
    if (alias := text.strip().lower()) and alias not in SPLIT_BY_ALIAS:
        raise BmiError(
            f"{location}: the split {text!r:.40} is not train, dev or test. Pass --columns split=none to ignore it."
        )
    return SPLIT_BY_ALIAS.get(alias, "")
