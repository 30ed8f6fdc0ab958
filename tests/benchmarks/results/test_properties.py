"""Property tests of the files of a run directory."""

import json
from urllib.parse import unquote

import ir_measures
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from bmi_plugin import Document
from bmi_plugin.benchmarks import Run, run
from bmi_plugin.benchmarks.datasets.records import Changes
from bmi_plugin.benchmarks.results import files
from property_support import (
    IDS,
    TEXTS,
)
from support import create_temporary_directory, write_files

QUERY_RESULTS = st.builds(
    files.QueryResult, IDS, TEXTS, st.lists(IDS), IDS, st.integers(1), st.dictionaries(TEXTS, st.floats(0, 1))
)
CHANGES = st.builds(
    Changes, added=st.lists(st.builds(Document, IDS, TEXTS, TEXTS)), log=st.lists(st.tuples(TEXTS, IDS))
)


@given(st.dictionaries(IDS, st.lists(IDS, min_size=1, unique=True)))
def test_trec_files_round_trip_through_ir_measures(rankings):
    expected = [(query_id, doc_id) for query_id, doc_ids in rankings.items() for doc_id in doc_ids]
    with create_temporary_directory() as directory:
        files.write_trec(directory, rankings)
        files.write_qrels(directory, {query_id: dict.fromkeys(doc_ids, 1) for query_id, doc_ids in rankings.items()})
        for name, parse in (("run.trec", ir_measures.read_trec_run), ("qrels.trec", ir_measures.read_trec_qrels)):
            with (directory / name).open(encoding="utf-8") as file:
                assert [(unquote(record.query_id), unquote(record.doc_id)) for record in parse(file)] == expected


@given(st.lists(QUERY_RESULTS))
def test_query_results_round_trip(query_results):
    with create_temporary_directory() as directory:
        files.write_query_results(directory, query_results)
        assert files.read_query_results(directory / "answers.jsonl") == query_results


@given(CHANGES, st.lists(IDS, unique=True))
def test_update_files_round_trip(changes, doc_ids):
    code_changes = [files.CodeChange(doc_id, "added", "", "1-2 3") for doc_id in doc_ids]
    with create_temporary_directory() as directory:
        files.write_update(directory, changes, code_changes)
        assert Changes.model_validate_json((directory / "changes.json").read_bytes()) == changes
        moved = pd.read_csv(directory / "moved.tsv", sep="\t", dtype=str, keep_default_na=False)
        assert moved.values.tolist() == [[doc_id, "added", "", "1-2 3"] for doc_id in doc_ids]


@settings(max_examples=15)
@given(st.dictionaries(IDS, TEXTS, min_size=1, max_size=6))
def test_any_documents_round_trip_through_a_run(texts):
    lines = [f"{json.dumps({'id': doc_id, 'text': text})}\n" for doc_id, text in texts.items()]
    with create_temporary_directory() as directory:
        write_files(directory, {"data/docs.jsonl": "".join(lines)})
        stored_run = Run(run(dataset=directory / "data", retriever="bm25", out=directory / "out").folder)
        assert {document["doc_id"]: document["preview"] for document in stored_run.documents} == texts
