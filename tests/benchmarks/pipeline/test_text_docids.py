"""Text docids and term sets in each command."""

import csv
import json
import re
from pathlib import Path

import pytest

from bmi_plugin import BmiError, Ranker, Rankings, Retriever, register
from bmi_plugin.benchmarks import compare, export, index, run, update
from bmi_plugin.benchmarks.cli.app import main
from support import MARKUP, format_flags


def write_documents(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def dataset(dataset):
    """Four documents share each title, one title has markup, and the last document has neither a title nor a URL."""
    records = [json.loads(line) for line in (dataset / "corpus.jsonl").read_text().splitlines()]
    for row, record in enumerate(records[:-1]):
        record |= {"title": f"w{190 + row // 4} w199" if row else f"[b]\t{MARKUP}\n", "URL": f"a.org/{row}"}
    write_documents(dataset / "corpus.jsonl", records)
    return dataset


class FirstRowRanker(Ranker):
    def rank(self, queries, beam, depth):
        return Rankings([[(0, 0.0)] for _ in queries])

    def save(self, directory):
        (directory / "model.json").write_text("{}")


class TermRetriever(Retriever):
    name = "term-retriever"
    docid_kinds = frozenset({"terms"})

    def fit(self, task):
        return FirstRowRanker(), {}

    def load(self, directory, docids):
        return FirstRowRanker()


@pytest.mark.parametrize("retriever", ["probe", "nci", "hybrid"])
def test_a_title_run_is_searched_and_updated_as_text(retriever, quick_settings):
    first = run(**quick_settings | {"retriever": retriever, "docid": "title"})
    assert (first.result["tree"]["kind"], first.result["tree"]["collisions"]) == ("text", 16)
    assert not first.metadata.bottleneck
    codes = {hit.doc_id: hit.code for hit in first.search("w30 w31", depth=24)}
    assert (len(codes), codes["d4"], codes["d5"]) == (24, "w191 w199", "w191 w199 #2")

    second = update(first.folder, add=[("x", "w150", "W191 w199"), ("y", "w151", "w0")], remove=["d1"], steps=1)
    assert second.docids.codes[:-2] == first.docids.codes[:1] + first.docids.codes[2:]
    assert {hit.doc_id: hit.code for hit in second.search("w150", depth=25)}["x"] == "W191 w199 #5"
    assert (second.folder / "moved.tsv").read_text().splitlines()[1:] == [
        "d1\tremoved\tw190 w199\t",
        "x\tadded\t\tW191 w199 #5",
        "y\tadded\t\tw0",
    ]


def test_a_column_is_read_stored_and_updated(dataset, capsys):
    assert main(["index", *format_flags({"dataset": dataset, "docid": "title(column=url)", "out": "first"})]) == 0
    output = capsys.readouterr()
    assert "24 text docids" in output.out
    assert "a.org/2" in output.out
    assert "Unused" not in output.err
    additions = write_documents(Path("new.jsonl"), [{"id": "x", "text": "w1", "url": "a.org/3"}])
    second = update("first", add=additions)
    assert second.changes.columns == {"url": {"x": "a.org/3"}}
    third = update(second.folder, add=write_documents(additions, [{"id": "y", "text": "w2 w3", "url": ""}]))
    expected = ["a.org/22", "w138 w139 w140 w141 w142 w143", "a.org/3 #2", "w2 w3"]
    assert list(map(third.docids.format_docids, range(22, 26))) == expected
    with pytest.raises(BmiError, match="add must be a file"):
        update("first", add=[("z", "w1")])
    with pytest.raises(BmiError, match=r"reads the column 'link', but .* has only '_id', 'title', 'text', 'URL'"):
        index(dataset=dataset, docid="title(column=link)")


def test_an_unsupported_pairing_is_rejected_before_the_dataset_is_read(isolated_registry):
    register(TermRetriever)
    for command, retriever in ((run, "probe"), (compare, "probe,bm25")):
        with pytest.raises(BmiError, match=r"probe cannot decode the term sets of terms.* Use --retriever .*term-retr"):
            command(dataset="missing", docid="terms", retriever=retriever)
    assert not Path("runs").exists()


def test_one_comparison_holds_every_kind(quick_settings, isolated_registry, caplog):
    register(TermRetriever)
    settings = quick_settings | {"docid": "random,title,terms(count=2)", "retriever": "probe,term-retriever"}
    comparison = compare(**settings, seeds=1, out="grid")
    assert not comparison.failures
    assert "Skipped: probe cannot decode the term sets of terms(count=2)" in caplog.text
    with Path("grid/results.csv").open(encoding="utf-8-sig") as file:
        collision_counts = {row["docid"]: row["collisions"] for row in csv.DictReader(file)}
    assert collision_counts == {"random": "0", "title": "16", "terms(count=2)": "0"}
    page = comparison.page.read_text(encoding="utf-8")
    assert "16 of 24 docids equaled another, and were numbered (title" in page
    assert "Text docids and term sets are omitted." in page
    assert "<img src=x>" not in page
    trees = json.loads(re.search('application/json">(.*)</script>', page)[1])["trees"]
    labels = [{child["code"] for child in tree["root"]["children"]} for tree in trees]
    assert any("w191" in tree_labels for tree_labels in labels)
    assert any(all(len(label.split()) == 2 for label in tree_labels) for tree_labels in labels)


def test_only_formats_that_hold_text_export_it(dataset, tiny_t5):
    (dataset / "corpus.jsonl").write_text((dataset / "corpus.jsonl").read_text().replace("w192 w199", "w192 </s>"))
    directory = index(dataset=dataset, docid="title").folder
    result = export(directory, format=f"ddro(tokenizer={tiny_t5})")
    lines = (result.folder / "encoded_docid/t5_url_bmi.txt").read_text().splitlines()
    assert lines[4] == "[d4]\t194,202,1"  # the token of the word wN is N + 3, and the end token is 1
    assert lines[8].partition("\t")[2].split(",").count("1") == 1
    assert any("the same tokens as another" in note for note in result.notes)  # the numbers are unknown tokens
    with pytest.raises(BmiError, match=r"nci cannot represent text docids. Use --format webultron or ddro"):
        export(directory, format="nci")
    with pytest.raises(BmiError, match=r"cannot represent term sets. Read them from .*docids.tsv"):
        export(index(dataset=dataset, docid="terms").folder, format="ddro")


def test_a_duplicate_in_a_plain_code_table_is_rejected(dataset):
    Path("codes.csv").write_text("docid,index\n" + "".join(f"d{row},{min(row, 22)}\n" for row in range(24)))
    with pytest.raises(BmiError, match="'d22''s code 22 equals 'd23''s"):
        index(dataset=dataset, docid="codes(file=codes.csv)")


def test_the_text_strategy_in_the_guide_runs_and_is_short(isolated_registry, capsys):
    guide = (Path(__file__).parents[3] / "docs/plugins.md").read_text(encoding="utf-8")
    source = re.search(r"### Text docids.*?```python\n(.*?)```", guide, re.DOTALL)[1]
    assert len(source.splitlines()) < 30
    exec(source, {"__name__": "__main__"})
    document = json.loads((Path(__file__).parents[3] / "benchmarks/sample/corpus.jsonl").read_text().splitlines()[0])
    assert re.fullmatch(rf"{re.escape(document['title'])} \w+ \w+\n", capsys.readouterr().out)
