"""Opens a run directory and searches it. No code in the directory is executed, and no file outside it is read."""

import csv
import json
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bmi_plugin import BmiError, DocidTable, Ranker, Retriever, modeling
from bmi_plugin.benchmarks.datasets.records import Changes
from bmi_plugin.benchmarks.results.files import (
    ANSWERS_FILE,
    CHANGES_FILE,
    DOCIDS_FILE,
    DOCUMENTS_FILE,
    MODEL_DIRECTORY,
    QueryResult,
    read_history,
    read_query_results,
)
from bmi_plugin.benchmarks.results.ownership import HISTORY_FILE
from bmi_plugin.benchmarks.results.result_file import find_result_file, read_result
from bmi_plugin.benchmarks.settings import MAX_UNKNOWN, CoverageSettings, SearchSettings
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.limits import validate_query
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.history import HistoryPoint
from bmi_plugin.runtime.truncation import describe_truncations
from bmi_plugin.storage.files import expand_path
from bmi_plugin.storage.hashing import hash_file

logger = logging.getLogger(__name__)

_MIN_REJECTED_FRACTION = 0.5  # with fewer unknown tokens, the rest of a query can still retrieve its document


class Hit(NamedTuple):
    """A retrieved document. `code` is its docid, in digits or words, and is empty for a retriever that uses none."""

    doc_id: str
    score: float
    code: str
    title: str
    preview: str


class Run:
    """The finished run in the directory `folder`. Raises `BmiError` if its result.json is missing or invalid.

    `metadata` is the typed content of result.json, and `result` is the same as a dictionary.
    The model is loaded at the first search, and needs neither the dataset nor the Hugging Face Hub.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder, self._context = expand_path(folder), RunContext()
        self.metadata = read_result(*_list_regular_files(find_result_file(self.folder)))
        self.result = self.metadata.to_dict()
        self.settings: dict[str, Any] = self.result["settings"]
        self.measures = self.metadata.measures
        self.max_unknown = self.metadata.max_unknown
        """None for a run of a release that did not store it."""

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def get_verified_path(self, name: str) -> Path:
        """Return the path of the run's file or directory `name`. Raises `BmiError` if a checksum does not match."""
        paths = {path.relative_to(self.folder).as_posix(): path for path in _list_regular_files(self.folder / name)}
        for recorded_name, checksum in self.metadata.checksums.items():
            if recorded_name.partition("/")[0] != name:
                continue
            if recorded_name not in paths:
                raise BmiError(f"{self.folder} is damaged, in {recorded_name}: it is missing.")
            if hash_file(paths[recorded_name]) != checksum:
                raise BmiError(f"{self.folder} is damaged, in {recorded_name}: it was changed after the run.")
        return self.folder / name

    @cached_property
    def docids(self) -> DocidTable:
        table = DocidTable.read(*_list_regular_files(self.folder / DOCIDS_FILE))
        if table.compute_digest() != self.metadata.hashes.codes:
            raise BmiError(f"{self.folder / DOCIDS_FILE} was changed after the run, so the model no longer matches it.")
        return table

    @cached_property
    def retriever(self) -> Retriever:
        return get_registry().retrievers.build_component(self.metadata.settings.full_labels.retriever)

    @cached_property
    def ranker(self) -> Ranker:
        return self.load_ranker(self._context)

    def check_has_model(self) -> None:
        """Raise `BmiError` unless `run`, or an update of a run, wrote this directory."""
        if self.metadata.command != "run":
            raise BmiError(f"{self.folder} has no model: it was written by `{self.metadata.command}`, not `run`.")

    def load_ranker(self, context: RunContext) -> Ranker:
        """Load a new copy of the model, which the caller may modify."""
        self.check_has_model()
        return self.retriever.bind_context(context).load(self.get_verified_path(MODEL_DIRECTORY), self.docids)

    @cached_property
    def documents(self) -> list[dict[str, Any]]:
        """The records of documents.jsonl by row, with the keys `doc_id`, `title`, `preview` and `seen`."""
        try:
            with self.get_verified_path(DOCUMENTS_FILE).open(encoding="utf-8") as file:
                records = [json.loads(line) for line in file]
            if tuple(record["doc_id"] for record in records) == self.docids.doc_ids:
                return records
        except (OSError, ValueError, KeyError, TypeError):
            pass
        raise BmiError(f"{self.folder / DOCUMENTS_FILE} is missing or damaged.")

    @property
    def seen_doc_ids(self) -> set[str]:
        """The ids of the documents that had a real training query."""
        return {record["doc_id"] for record in self.documents if record["seen"]}

    @cached_property
    def answers(self) -> list[QueryResult]:
        """The result of each evaluated query."""
        try:
            query_results = read_query_results(self.get_verified_path(ANSWERS_FILE))
            if len(query_results) == self.metadata.counts[f"{self.metadata.settings.split}_queries"]:
                return query_results
        except (OSError, ValueError, KeyError, TypeError):
            pass
        raise BmiError(f"{self.folder / ANSWERS_FILE} is missing or damaged.")

    @cached_property
    def history(self) -> list[HistoryPoint]:
        """The loss and dev recall by step. It is empty for a run that recorded none."""
        if self.metadata.history_checksum is None:
            return []
        try:
            if hash_file(path := self.get_verified_path(HISTORY_FILE)) == self.metadata.history_checksum:
                return read_history(path)
        except (OSError, ValueError, KeyError, TypeError, csv.Error):
            pass
        raise BmiError(f"{self.folder / HISTORY_FILE} is missing or damaged.")

    @cached_property
    def changes(self) -> Changes:
        """The cumulative changes of all updates that produced this run."""
        if not self.metadata.settings.updates:
            return Changes()
        try:
            return Changes.model_validate_json(self.get_verified_path(CHANGES_FILE).read_bytes())
        except (OSError, ValueError):
            raise BmiError(f"{self.folder / CHANGES_FILE} is missing or damaged.") from None

    def search(
        self, query: str, depth: int = 10, beam: int | None = None, *, max_unknown: float | None = None
    ) -> list[Hit]:
        """Return the top `depth` hits. `beam` defaults to the larger of the run's beam and `depth`.

        Raises `BmiError` if the query's fraction of unknown tokens exceeds 0.5 and `max_unknown` (default: the run's).
        """
        return self._search_batch([query], depth, beam, max_unknown, raise_on_rejection=True)[0]

    def search_many(
        self, queries: Sequence[str], depth: int = 10, beam: int | None = None, *, max_unknown: float | None = None
    ) -> list[list[Hit]]:
        """Search `queries` in batches, which is much faster. A query that `search` would reject gets no hits."""
        return self._search_batch(queries, depth, beam, max_unknown, raise_on_rejection=False)

    def warn_of_unknown_tokens(self, ranker: Ranker, queries: Sequence[str]) -> None:
        """Log how many `queries` exceed the run's `max_unknown`."""
        _log_unknown_tokens(queries, _measure_unknown_fractions(ranker, queries), self.max_unknown)

    def _search_batch(
        self, queries: Sequence[str], depth: int, beam: int | None, max_unknown: float | None, raise_on_rejection: bool
    ) -> list[list[Hit]]:
        if isinstance(queries, str) or not all(isinstance(query, str) and query.strip() for query in queries):
            raise BmiError("search: queries must be a list of strings, none of them empty.")
        settings = SearchSettings.build(
            {"depth": depth, "beam": self.metadata.settings.beam if beam is None else beam}, "search"
        )
        max_unknown = CoverageSettings.build({"max_unknown": max_unknown}, "search").max_unknown
        # Command-line arguments in another encoding contain lone surrogates, which tokenizers reject.
        texts = [validate_query(query, "search").encode(errors="replace").decode() for query in queries]
        fractions = _measure_unknown_fractions(self.ranker, texts)
        limit = self.max_unknown if max_unknown is None else max_unknown
        # A run without a stored limit may have been built with any limit, so it rejects no query.
        rejected_mask = [limit is not None and fraction > max(limit, _MIN_REJECTED_FRACTION) for fraction in fractions]
        if raise_on_rejection and any(rejected_mask):
            raise BmiError(
                f"search: {max(fractions):.0%} of the query would be read as unknown tokens by the model of "
                f"{self.folder}. To search anyway, add --max-unknown 1."
            )
        _log_unknown_tokens(texts, fractions, limit)
        if rejected_count := sum(rejected_mask):
            logger.warning(f"Queries with no hits, because most of their text is unknown tokens: {rejected_count:,}.")
        beam_width = max(settings.beam, settings.depth) if beam is None else settings.beam
        with self._context.truncations.capture_records() as truncations:
            rankings = self.ranker.rank(texts, beam_width, settings.depth).hits
        for message in describe_truncations(truncations):
            logger.info(message)
        return [
            [] if is_rejected else [self._build_hit(row, score) for row, score in hits]
            for hits, is_rejected in zip(rankings, rejected_mask, strict=True)
        ]

    def _build_hit(self, row: int, score: float) -> Hit:
        record = self.documents[row]
        code = self.docids.format_docids(row) if self.retriever.uses_docids else ""
        return Hit(record["doc_id"], score, code, record["title"], record["preview"])


def _measure_unknown_fractions(ranker: Ranker, queries: Sequence[str]) -> list[float]:
    tokenizer = ranker.get_tokenizer()
    return [0.0] * len(queries) if tokenizer is None else modeling.measure_unknown_fractions(tokenizer, queries)


def _log_unknown_tokens(queries: Sequence[str], fractions: Sequence[float], limit: float | None) -> None:
    limit = MAX_UNKNOWN if limit is None else limit
    if affected := [query for query, fraction in zip(queries, fractions, strict=True) if fraction > limit]:
        logger.warning(
            f"Warning: the model reads {len(affected):,} of {len(queries):,} queries with over {limit:.0%} "
            f"unknown tokens, such as {affected[0][:40]!r}."
        )


def _list_regular_files(path: Path) -> list[Path]:
    """Return the file `path`, or all files under it. Raises `BmiError` for a symbolic link or a special file."""
    if path.is_symlink():
        raise BmiError(
            f"{path} is a symbolic link, which could point outside the run directory. Replace it with a copy."
        )
    if path.is_dir():
        return [file for child in sorted(path.iterdir()) for file in _list_regular_files(child)]
    if not path.is_file():
        raise BmiError(f"{path} is missing or damaged.")
    return [path]
