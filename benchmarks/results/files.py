"""Reads and writes the files of a run directory other than result.json. docs/run-directory.md has their formats."""

import csv
import json
import re
import shutil
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from bmi_plugin import Document, Ranker
from bmi_plugin.benchmarks.datasets.records import Changes
from bmi_plugin.benchmarks.results.ownership import HISTORY_FILE
from bmi_plugin.readers.tables import write_tsv
from bmi_plugin.runtime.history import HistoryPoint

ANSWERS_FILE = "answers.jsonl"
CHANGES_FILE = "changes.json"
DOCIDS_FILE = "docids.tsv"
DOCUMENTS_FILE = "documents.jsonl"
MODEL_DIRECTORY = "model"
MOVED_FILE = "moved.tsv"
QRELS_FILE = "qrels.trec"
TREC_RUN_FILE = "run.trec"
MOVE_REASONS = ("added", "removed", "split", "queries")
_PREVIEW_CHARACTERS = 200


class QueryResult(NamedTuple):
    """The result of one held-out query: a line of answers.jsonl."""

    query_id: str
    text: str
    relevant: list[str]
    best: str | None
    """The id of the top hit."""
    rank: int | None
    """The rank of the first relevant document, from 1."""
    measures: dict[str, float]


class CodeChange(NamedTuple):
    """A row of moved.tsv. `reason` is one of `MOVE_REASONS`."""

    doc_id: str
    reason: str
    before: str
    after: str


def write_update(directory: Path, changes: Changes, code_changes: Sequence[CodeChange]) -> None:
    """Write changes.json and moved.tsv."""
    (directory / CHANGES_FILE).write_text(changes.model_dump_json() + "\n", encoding="utf-8")
    write_tsv(directory / MOVED_FILE, ["docid", "reason", "before", "after"], code_changes)


def write_history(directory: Path, points: Sequence[HistoryPoint]) -> None:
    """Write history.tsv, unless there are no `points`."""
    if points:
        rows = (point._replace(seconds=round(point.seconds, 3)) for point in points)
        write_tsv(directory / HISTORY_FILE, HistoryPoint._fields, rows)


def read_history(path: Path) -> list[HistoryPoint]:
    def parse_optional(field: str) -> float | None:
        return float(field) if field else None

    with path.open(encoding="utf-8", newline="") as file:
        return [
            HistoryPoint(
                row["stage"],
                int(row["step"]),
                float(row["seconds"]),
                parse_optional(row["loss"]),
                parse_optional(row["dev_recall"]),
            )
            for row in csv.DictReader(file, delimiter="\t")
        ]


def read_query_results(path: Path) -> list[QueryResult]:
    with path.open(encoding="utf-8") as file:
        return [QueryResult(**json.loads(line)) for line in file]


def write_query_results(directory: Path, query_results: Sequence[QueryResult]) -> None:
    with (directory / ANSWERS_FILE).open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(result._asdict()) + "\n" for result in query_results)


def write_trec(directory: Path, ranking: Mapping[str, Sequence[str]]) -> None:
    """Write run.trec. Scores are negated ranks, because evaluators break ties differently and some use float32."""
    with (directory / TREC_RUN_FILE).open("w", encoding="utf-8", newline="\n") as file:
        for query_id, doc_ids in ranking.items():
            escaped_query_id = _escape_id(query_id)
            for rank, doc_id in enumerate(doc_ids, 1):
                file.write(f"{escaped_query_id} Q0 {_escape_id(doc_id)} {rank} {-rank} bmi-bench\n")


def write_qrels(directory: Path, labels_by_query: Mapping[str, Mapping[str, int]]) -> None:
    with (directory / QRELS_FILE).open("w", encoding="utf-8", newline="\n") as file:
        for query_id, labels in labels_by_query.items():
            for doc_id, label in labels.items():
                file.write(f"{_escape_id(query_id)} 0 {_escape_id(doc_id)} {label}\n")


def _escape_id(identifier: str) -> str:
    return re.sub(r"[\s%]", lambda match: quote(match[0]), identifier)


def write_model(directory: Path, ranker: Ranker, documents: Sequence[Document], seen_doc_ids: Set[str]) -> None:
    """Write model/ and documents.jsonl. `seen_doc_ids` are the documents that have a real training query."""
    (directory / MODEL_DIRECTORY).mkdir()
    ranker.save(directory / MODEL_DIRECTORY)
    with (directory / DOCUMENTS_FILE).open("w", encoding="utf-8", newline="\n") as file:
        for doc_id, text, title in documents:
            preview = text[:_PREVIEW_CHARACTERS]
            record = {"doc_id": doc_id, "title": title, "preview": preview, "seen": doc_id in seen_doc_ids}
            file.write(json.dumps(record) + "\n")
    for path in (directory / MODEL_DIRECTORY).rglob("*.safetensors"):
        shutil.copymode(directory / DOCUMENTS_FILE, path)  # safetensors makes its files readable by the owner only
