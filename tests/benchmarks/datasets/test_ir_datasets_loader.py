"""Loading ir_datasets ids, with synthetic datasets and a local server."""

import json
import re
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

import ir_datasets
import pyterrier as pt
import pytest
from ir_datasets.datasets.beir import BeirTitleDoc
from ir_datasets.datasets.clinicaltrials import ClinicalTrialsDoc
from ir_datasets.datasets.msmarco_document import MsMarcoDocument
from ir_datasets.formats import GenericDoc, GenericQrel, GenericQuery, TrecQuery, TsvDocs
from ir_datasets.util import Download, RequestsDownload

from bmi_plugin import BmiError, Document
from bmi_plugin.benchmarks import evaluate, export, index, report, run, update
from bmi_plugin.benchmarks.cli.app import main
from bmi_plugin.benchmarks.datasets.collection import read_collection
from bmi_plugin.benchmarks.datasets.ir_datasets_loader import get_threshold
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset
from support import generate_collection, read_dataset, serve_http


class Product(NamedTuple):
    doc_id: str
    label: str
    blurb: str


def register_dataset(name, docs, queries=(), qrels=()):
    class Docs(ir_datasets.formats.BaseDocs):
        def docs_iter(self):
            return iter(docs)

        def __eq__(self, other):
            return list(other.docs_iter()) == docs

    class Queries(ir_datasets.formats.BaseQueries):
        def queries_iter(self):
            return iter(queries)

    class Qrels(ir_datasets.formats.BaseQrels):
        def qrels_iter(self):
            return iter(qrels)

    ir_datasets.registry.register(name, ir_datasets.Dataset(Docs(), *([Queries(), Qrels()] if qrels else [])))
    return name


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("beir/fiqa", {"train": "beir/fiqa/train", "dev": "beir/fiqa/dev", "test": "beir/fiqa/test"}),
        ("beir/scifact/test", {"train": "beir/scifact/train", "test": "beir/scifact/test"}),
        ("natural-questions", {"train": "natural-questions/train", "test": "natural-questions/dev"}),
        ("antique/test/non-offensive", {"train": "antique/train", "test": "antique/test/non-offensive"}),
        ("mr-tydi/sw", {"train": "mr-tydi/sw/train", "dev": "mr-tydi/sw/dev", "test": "mr-tydi/sw/test"}),
        ("wikir/en1k", {"train": "wikir/en1k/training", "dev": "wikir/en1k/validation", "test": "wikir/en1k/test"}),
        ("cranfield", {"test": "cranfield"}),
    ],
)
def test_sibling_splits_are_resolved_without_a_download(name, splits):
    assert {split: source.name for split, source in resolve_dataset(name).splits.items()} == splits


def test_registered_id_and_directory_give_the_same_collection(dataset):
    documents, splits = generate_collection()
    docs = [GenericDoc(*item) for item in documents.items()]
    register_dataset("synthetic", docs)
    for split, pairs in splits.items():
        queries = [GenericQuery(f"{split}{index}", text) for index, (text, _) in enumerate(pairs)]
        qrels = [GenericQrel(f"{split}{index}", doc_id, 1) for index, (_, doc_id) in enumerate(pairs)]
        register_dataset(f"synthetic/{split}", docs, queries, qrels)
    assert read_dataset("synthetic/test").hashes == read_dataset("synthetic").hashes == read_dataset(dataset).hashes


def test_text_and_title_are_extracted_from_other_record_types():
    docs = [
        BeirTitleDoc("a", "Tides rise.", "Tides"),
        MsMarcoDocument("b", "url", "Oaks", "They grow."),
        ClinicalTrialsDoc("c", "A trial", "flu", "In short.", "At length.", "adults"),
    ]
    name = register_dataset(
        "mixed", docs, [TrecQuery("1", "oaks", "How do oaks grow?", "")], [GenericQrel("1", "b", "2")]
    )
    assert read_dataset(name).documents == [
        Document("a", "Tides rise.", "Tides"),
        Document("b", "They grow.", "Oaks"),
        Document("c", "In short. At length.", "A trial"),
    ]
    assert read_dataset(name).get_queries("test") == [("1", "oaks", {"b": 2})]
    assert read_dataset(name, columns="query=description").get_queries("test")[0].text == "How do oaks grow?"


def test_an_additional_column_is_read_from_a_field():
    docs = [MsMarcoDocument("a", " a.org ", "Oaks", "They grow."), MsMarcoDocument("b", "", "Elms", "So do they.")]
    source = resolve_dataset(register_dataset("linked", docs)).documents
    assert source.read_column("URL") == {"a": "a.org"}
    with pytest.raises(BmiError, match="no field 'link' among doc_id, url, title, body"):
        source.read_column("link")


def test_unrecognized_fields_require_column_overrides():
    name = register_dataset("shop", [Product("1", "Kettle", "Boils water.")])
    with pytest.raises(
        BmiError, match=r"no text among the fields doc_id, label, blurb. Specify one with --columns text="
    ):
        read_dataset(name)
    assert read_dataset(name, columns="text=blurb,title=label").documents == [Document("1", "Boils water.", "Kettle")]
    with pytest.raises(BmiError, match="title=lable: no input has such a column"):
        read_dataset(name, columns="text=blurb,title=lable")


class DisconnectingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.connection.close()


@pytest.mark.parametrize("mirror_count", [1, 2])
def test_failed_download_prints_a_one_line_error(mirror_count, tmp_path, capfd):
    with serve_http(DisconnectingHandler) as url:
        download = Download([RequestsDownload(f"{url}/docs.tsv")] * mirror_count, cache_path=tmp_path / "docs.tsv")
        ir_datasets.registry.register(f"remote-{mirror_count}", ir_datasets.Dataset(TsvDocs(download)))
        assert main(["index", "--docid", "random", "--dataset", f"remote-{mirror_count}"]) == 2
    cause = f"the connection to {url.removeprefix('http://')} failed"
    assert capfd.readouterr().err == f"error: Cannot get the docs of remote-{mirror_count}: {cause}.\n"


@pytest.mark.parametrize("name", ["msmarco-passage/eval/small", "miracl/sw/test-b", "tripclick/test"])
def test_an_id_without_qrels_is_rejected(name):
    for arguments in ([name], ["sample", name]):
        with pytest.raises(BmiError, match=rf"'{name}' has queries but no qrels. Use a judged id: .*/train, "):
            resolve_dataset(*arguments)
    assert re.search("/(dev|val)$", resolve_dataset(name, is_version_1=True).splits["test"].name)


def test_thresholds_match_ir_datasets_metadata():
    names = [name for name in ir_datasets.registry if re.match("antique/|msmarco-(passage|document)", name)]
    thresholds = {}
    for name in names:
        if (dataset := ir_datasets.load(name)).has_qrels():
            definitions = dataset.qrels_defs().items()
            irrelevant = [label for label, text in definitions if re.match("Related|It does not answer", text)]
            thresholds[name] = max(irrelevant, default=0) + 1
            if "trec-dl-hard" in name:  # its documents have the usual definitions, and another official measure
                assert dataset.documentation()["official_measures"] == ["nDCG@10", "RR(rel=2)"]
                thresholds[name] = 2
    assert set(thresholds.values()) == {1, 2, 3}
    assert {name: get_threshold(name) for name in thresholds} == thresholds
    label_counts = [
        ir_datasets.load(name).metadata()["qrels"]["fields"]
        for name in ("beir/msmarco/test", "msmarco-passage/trec-dl-2019")
    ]
    assert label_counts[0] == label_counts[1]
    assert [get_threshold(f"beir/msmarco/{split}") for split in ("train", "dev", "test")] == [1, 1, 2]


@pytest.fixture
def graded_id(monkeypatch):
    """An id with ANTIQUE's threshold. For each test query, BM25 ranks a document with the label 2 first."""
    monkeypatch.setattr(ir_datasets, "registry", type(ir_datasets.registry)())
    docs = [GenericDoc("near", "w1 w2"), GenericDoc("answer", "w1 w3 w4"), GenericDoc("other", "w5")]
    splits = {
        "train": {"w2": {"near": 2, "other": 3}},
        "dev": {"w4": {"answer": 4}},
        "test": {"w1 w2": {"near": 2, "answer": 4}, "w5": {"other": 2}},
    }
    for split, labels_by_query in splits.items():
        queries = [GenericQuery(text, text) for text in labels_by_query]
        qrels = [
            GenericQrel(text, *judgment) for text, labels in labels_by_query.items() for judgment in labels.items()
        ]
        register_dataset(f"antique/{split}", docs, queries, qrels)
    return "antique/test"


def test_official_threshold_applies_to_evaluation_updates_and_exports(graded_id, capsys):
    assert main(["run", f"--dataset={graded_id}", "--retriever=bm25", "--out=out", "--measures=P@2,P(rel=1)@2"]) == 0
    assert "the lowest relevant label is 3 in train, 3 in dev, 3 in test" in capsys.readouterr().err
    retriever = pt.Artifact.load("out")
    trained = retriever.run
    expected = {"Rec@1": 0, "Rec@10": 0.5, "Rec@100": 0.5, "MRR@100": 0.25, "P@2": 0.25, "P(rel=1)@2": 0.75}
    assert trained.measures == expected
    assert trained.result["relevance"]["test"] == {"threshold": 3, "self_matches": []}
    assert [(answer.relevant, answer.rank) for answer in trained.answers] == [(["answer"], 2), ([], None)]
    assert (trained.seen_doc_ids, trained.result["by_exposure"]["seen"]["queries"]) == ({"other"}, 0)
    assert trained.result["chance_of_Rec@1"] == pytest.approx(1 / 6)
    assert "w1%20w2 0 near 2" in (trained.folder / "qrels.trec").read_text()
    assert update("out", remove=["other"]).measures["MRR@100"] == 0.5
    measures = retriever.get_measures()[:5]
    table = pt.Experiment([retriever], retriever.get_topics(), retriever.get_qrels(), measures)
    assert [table[str(measure)][0] for measure in measures] == list(expected.values())[:5]
    exported = export(index(dataset=graded_id, docid="atomic").folder, format="ripor").folder
    assert json.loads((exported / "dev_qrel.json").read_text()) == {"0": {"1": 1}}


def test_run_stored_with_threshold_1_is_evaluated_with_the_official_threshold(graded_id, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("bmi_plugin.benchmarks.datasets.ir_datasets_loader.get_threshold", lambda name: 1)
        stored = run(dataset=graded_id, retriever="bm25")
    result = {key: value for key, value in stored.result.items() if key not in ("split_version", "relevance")}
    (stored.folder / "result.json").write_text(json.dumps(result))
    assert (stored.measures["Rec@1"], evaluate(stored.folder)["measures"]["Rec@1"]) == (1, 0)
    assert main(["evaluate", str(stored.folder)]) == 0
    assert "the test relevance threshold (1 then, 3 now)" in " ".join(capsys.readouterr().err.split())
    repeated = run(stored.folder)
    assert "the train relevance threshold (1 then, 3 now)" in repeated.result["repeats"]["differences"]
    assert (
        read_collection(resolve_dataset(graded_id), split_version=1).hashes["test"] != stored.result["hashes"]["test"]
    )
    with pytest.raises(BmiError, match="No common table"):
        report(stored.folder, repeated.folder)


def test_arguana_queries_are_excluded_by_id_alone(monkeypatch):
    monkeypatch.setattr(ir_datasets, "registry", type(ir_datasets.registry)())
    docs = [GenericDoc("a", "w1 w2 w3"), GenericDoc("b", "w1")]
    for name, expected in (("beir/arguana", "b"), ("beir/other", "a")):
        register_dataset(name, docs, [GenericQuery("a", "w1 w2")], [GenericQrel("a", "b", 1)])
        assert run(dataset=name, retriever="bm25").answers[0].best == expected
