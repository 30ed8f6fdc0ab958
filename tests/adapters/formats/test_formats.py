"""Exports, parsed as each code base parses them, and imports of literal docid files."""

import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmi_plugin import BmiError, Corpus, DocidTable, Document, Export, Sample
from bmi_plugin.benchmarks import compare, export, index, run
from bmi_plugin.benchmarks.cli.app import main
from bmi_plugin.discovery.registry import get_registry
from support import build_docid_table, build_strategy, generate_code_tables, write_files

DATASET_FILES = {
    "docs.jsonl": '{"id": "D17", "title": "Tides", "text": "w1 \\"w2\\"\\n\\tw3"}\n'
    '{"id": "an id", "text": "w4 w5"}\n{"id": "D9", "text": ""}\n',
    "train.csv": "query,docid\nw1 w3,D17\nnull,D17\n",
    "dev.csv": "query,docid\nw7,D9\n",
    "test.csv": "qid,query,docid\nt1,w4 w9,an id\nt2,w2 w8,D17\nt3,w6,gone\n",
}
CODES = "docid,index\nD17,4-29-0\nan id,4-7-12-1\nD9,3\n"
NCI_COLUMNS = ["query", "queryid", "oldid", *(f"bert_k30_c30_{n}" for n in range(1, 6))]
SMALL_CORPUS = Corpus([Document("D17", "Tides follow the moon."), Document("D52", "Oaks"), Document("D9", "Oaks")])


@pytest.fixture
def index_directory(tmp_path):
    write_files(tmp_path, {"codes.csv": CODES, "genq.csv": "docid,query\nan id,w5 w4\n"})
    settings = {"docid": "codes(file=codes.csv)", "queries": "real,generated(file=genq.csv),passages(count=1)"}
    return index(dataset=write_files(tmp_path / "dataset", DATASET_FILES), **settings).folder


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def import_codes(path, corpus=SMALL_CORPUS):
    table = build_docid_table(build_strategy(f"codes(file={path})").assign(corpus, 0))
    return [codes[0] for codes in table.codes]


def test_bmi_export_is_readable_by_pandas(index_directory, capsys):
    assert main(["export", str(index_directory), "--format", "bmi", "--out", "out"]) == 0
    assert "--query_type realq genq ta docseg --output_vocab_size 30 --max_output_length 10" in capsys.readouterr().out
    assert Path("out/docid2index.tsv").read_text() == "docid\tindex\nD17\t4-29-0\nan id\t4-7-12-1\nD9\t3\n"
    contents = {path.stem: pd.read_csv(path, sep="\t").values.tolist() for path in Path("out").glob("*.tsv")}
    assert contents["realq_train"] == [["w1 w3", "4-29-0", "D17"], ["null ", "4-29-0", "D17"]]
    assert contents["genq"] == [["w5 w4", "4-7-12-1", "an id"]]
    assert [text for text, _, _ in contents["title_abs"]] == ['Tides w1 "w2" w3', "w4 w5", "D9"]
    assert contents["realq_dev"] == [["w4 w9", "an id"], ["w2 w8", "D17"]]
    assert len(contents["docseg"]) == 2


@pytest.mark.parametrize("queries", [None, "real"])
def test_nci_has_every_document_in_its_trie_without_the_dev_file(index_directory, queries):
    directory = export(index_directory, format="nci", split="dev", queries=queries).folder
    contents = {
        path.stem: pd.read_csv(path, names=NCI_COLUMNS, header=None, sep="\t", dtype=str).iloc[:, :4]
        for path in directory.glob("[nN]*.tsv")
    }
    assert not any(frame.isna().values.any() for frame in contents.values())
    assert len(contents["NQ_512_qg"]) == (queries is None)
    assert contents["nq_train_doc_newid"].iloc[:, 2:].values.tolist() == [["0", "4-29-0"]] * 2 + [
        ["1", "4-7-12-1"],
        ["2", "3"],
    ]
    assert contents["nq_dev_doc_newid"].iloc[:, [0, 2, 3]].values.tolist() == [["w7", "2", "3"]]
    assert "an id\t4-7-12-1\t1\n" in (directory / "id_map.tsv").read_text()


def test_dsi_qg_export_has_decimal_ids(index_directory):
    directory = export(index_directory, format="dsi-qg").folder
    training = read_json_lines(directory / "msmarco_DSI_train_data.json")
    assert training[1] == {"text_id": "04071201", "text": "Passage: w4 w5"}
    assert training[3] == {"text_id": "04290000", "text": "Question: w1 w3"}
    assert read_json_lines(directory / "msmarco_DSI_dev_data.json")[0] == {
        "text_id": "04071201",
        "text": "Question: w4 w9",
    }
    generated = read_json_lines(directory / "msmarco_corpus.tsv.q1.docTquery")
    assert {record["text_id"] for record in generated} == {"04290000", "04071201", "03000000"}
    corpus = (
        (export(index_directory, format="dsi-qg(corpus=true)").folder / "msmarco_corpus.tsv").read_text().splitlines()
    )
    assert corpus[1].split("\t") == ["104071201", "w4 w5"]


def test_genret_export_identifies_documents_by_row(index_directory):
    contents = {
        path.name: read_json_lines(path)[0] for path in export(index_directory, format="genret").folder.glob("[bcdt]*")
    }
    assert contents["corpus_lite.json"] == ['Tides w1 "w2" w3', "w4 w5", ""]
    assert (contents["train.json"], contents["dev.json"]) == ([["w1 w3", 0], ["null", 0]], [["w4 w9", 1], ["w2 w8", 0]])
    assert (contents["dev.json.seen"], contents["dev.json.unseen"]) == ([1], [0])
    assert contents["train.json.qg.json"][0] == ["w5 w4", 1]
    assert contents["bmi.pt.code"] == [[4, 29, 0, 0], [4, 7, 12, 1], [3, 0, 0, 0]]


@pytest.mark.parametrize("name", ["webultron", "ddro"])
def test_webultron_export_encodes_digits_as_tokens(name, index_directory, tiny_t5):
    exported = export(index_directory, format=f"{name}(tokenizer={tiny_t5})")
    table = (exported.folder / "encoded_docid/t5_pq_bmi.txt").read_text().splitlines()
    assert table[:2] == ["[d17]\t32132,32413,32640,32896", "[an id]\t32132,32391,32652,32897"]
    expected = {"input_ids": [7, 12, 1], "query_id": "[an id]", "doc_id": "32132,32391,32652,32897"}
    assert read_json_lines(exported.folder / "dev.json")[0] == expected
    assert exported.notes[-1].endswith("--add_doc_num 1024 --max_docid_length 4")


def test_ripor_export_has_padded_codes_and_qrels(index_directory):
    directory = export(index_directory, format="ripor").folder
    table = {"0": [-1, 4, 29, 0, 0], "1": [-1, 4, 7, 12, 1], "2": [-1, 3, 0, 0, 0]}
    assert read_json_lines(directory / "aq_smtid/docid_to_smtid.json") == [table]
    assert read_json_lines(directory / "query_to_docid.train.json")[0] == {"docid": "0", "query": "w1 w3"}
    assert (directory / "raw.tsv").read_text() == '0\tTides w1 "w2" w3\n1\tw4 w5\n2\t\n'
    assert (directory / "dev_queries/raw.tsv").read_text() == "0\tw4 w9\n1\tw2 w8\n"
    assert json.loads((directory / "dev_qrel.json").read_text()) == {"0": {"1": 1}, "1": {"0": 1}}


@pytest.mark.parametrize("name", ["bmi", "nci", "dsi-qg", "genret", "ripor"])
def test_held_out_queries_appear_only_in_the_evaluation_files(name, index_directory):
    for path in export(index_directory, format=name).folder.rglob("*.*"):
        assert "w7" not in path.read_text()
        assert "w9" not in path.read_text() or "dev" in path.name + path.parent.name


@given(generate_code_tables(), st.data())
def test_codes_round_trip_with_any_document_ids(tmp_path_factory, tiny_t5, table, data):
    codes = [(min(first, 5), *(min(digit, 5) for digit in rest), 2) for _, (first, *rest) in table.rows()]
    id_strings = st.sampled_from(["0", "1", "7", "007", "NA", "a b", "A b", 'q"', "x\ty", "1e3"]) | st.integers(0).map(
        str
    )
    doc_ids = data.draw(st.lists(id_strings, min_size=len(codes), max_size=len(codes), unique=True))
    corpus = Corpus([Document(doc_id, f"w{row}") for row, doc_id in enumerate(doc_ids)])
    openings = [Sample(document.text, row) for row, document in enumerate(corpus.documents)]
    data_to_export = Export(
        DocidTable.from_assignments(doc_ids, codes, "the test"), corpus.documents, [], [], [], openings, []
    )
    name = data.draw(st.sampled_from(["bmi", "nci", "dsi-qg", "genret", "ripor", f"webultron(tokenizer={tiny_t5})"]))
    directory = tmp_path_factory.mktemp("export")
    get_registry().formats.build_component(name).write(data_to_export, directory)
    for code, imported_code in zip(codes, import_codes(directory, corpus), strict=True):
        padding = () if name in ("bmi", "nci") else (0,) * (len(imported_code) - len(code))
        assert imported_code == code + padding


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("codes.csv", "ID;Code\nD9;1 0\nD52;0\nD17;[1, 1]\nother;5\n", [(1, 1), (0,), (1, 0)]),
        (
            "codes.jsonl",
            "".join(f'{{"docid": "D{n}", "code": [{n}, 0]}}\n' for n in (9, 17, 52)),
            [(17, 0), (52, 0), (9, 0)],
        ),
        ("nq_train_doc_newid.tsv", "q\t9\t2\t4-1\t9-9\nr\t8\t0\t3\t9-8\ns\t7\t1\t4-0\t9-7\n", [(3,), (4, 0), (4, 1)]),
        ("nq_train_doc_newid.tsv", "q\t9\tOaks\t4-1\t2\nr\t8\t1984\t3\t0\ns\t7\tOak\t4-0\t1\n", [(3,), (4, 0), (4, 1)]),
        ("nq_title_abs.tsv", "q\t9\t2\t41\nr\t8\t0\t03\ns\t7\t1\t402\n", [(0, 3), (4, 0, 2), (4, 1)]),
        ("9.pt.code", "[[41, 500], [41, 7], [41, 7]]", [(41, 500), (41, 7, 0), (41, 7, 1)]),
        ("t5_pq_top.txt", "[d9]\t32132,32413\n[d52] 32132,32391\n[d17]\t32128,32384\n", [(0, 0), (4, 7), (4, 29)]),
        ("t5_atomic_top.txt", "[d9]\t33128\n[d52]\t32129\n[d17]\t32128\n", [(0,), (1,), (1000,)]),
        ("docid_to_smtid.json", '{"D9": [-1, 4], "D17": [-1, 255], "D52": [-1, 4]}', [(255,), (4, 0), (4, 1)]),
        (
            "msmarco_DSI_train_data.json",
            '{"text_id": 7, "text": "Passage: Oaks"}\n{"text_id": 7, "text": "Question: Oaks"}\n'
            '{"text_id": 40, "text": "Passage: Tides follow the moon."}\n{"text_id": 0, "text": "Passage: Oaks"}\n',
            [(4, 0), (0, 7), (0, 0)],
        ),
    ],
)
def test_external_docid_files_are_imported(name, text, expected, tmp_path):
    assert import_codes(write_files(tmp_path, {name: text}) / name) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("codes.csv", "docid,index\nD17,1\nD52,2\n", "no code for 1 of 3 documents, such as 'D9'"),
        ("codes.csv", "docid,index\n0,1\n1,2\n2,3\n", "no code for 3 of 3 documents"),
        ("codes.csv", "docid,index\nD17,1\nD52,-2\n", "line 3: '-2' is not a code"),
        ("nq_title_abs.tsv", "".join(f"q\t9\t{n}\t{n}-0\n" for n in range(4)), "no code for 3 of 3 documents"),
        ("9.pt.code", "[[1], [2]]", "one code for each of the 3 documents"),
        ("9.pt.code", "[[1], [2], [true]]", "entry 2"),
        ("t5_url_top.txt", "[d17]\t212,5,1\n", "line 1: not the tokens of a pq or atomic id"),
        ("docid_to_smtid.json", '{"D17": [4]}', "starts with -1"),
    ],
)
def test_an_invalid_docid_file_is_rejected(name, text, message, tmp_path):
    with pytest.raises(BmiError, match=message):
        import_codes(write_files(tmp_path, {name: text}) / name)


@pytest.mark.parametrize("name", ["IDMapping.pkl", "codes.tsv", "9.pt.code", "docid_to_smtid.json"])
def test_a_pickle_is_never_loaded(name, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(BmiError):
        import_codes(write_files(tmp_path, {name: pickle.dumps(Marker())}) / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("docid", "name", "message", "compatible_format"),
    [
        (
            "random(k=2,c=200)",
            "nci",
            r"below 30, but the largest digit is 159.*bmi\(k=30,c=30\).*'nci\(k=160\)'",
            "nci(k=160)",
        ),
        ("random(k=2,c=1)", "bmi", r"at most 8 digits, but the longest has 9.*'bmi\(length=9\)'", "bmi(length=9)"),
        ("atomic", "bmi", "cannot read single-digit codes", "nci(k=320)"),
        ("atomic", "ripor", r"below 256.*'ripor\(bits=9\)'", "ripor(bits=9)"),
        ("atomic", "genret(code_num=256)", r"'genret\(code_num=320\)'", "genret(code_num=320)"),
        ("random(k=300,c=1)", "webultron", r"k and c of at most 256", "genret"),
    ],
)
def test_unsupported_codes_are_rejected_with_a_suggested_setting(docid, name, message, compatible_format):
    directory = index(docid=docid).folder
    with pytest.raises(BmiError, match=message):
        export(directory, format=name, out="out")
    assert not Path("out").exists()
    assert "id_map.tsv" in export(directory, format=compatible_format, out="out").files


def test_multiple_codes_per_document_and_baselines_are_rejected(index_directory):
    write_files(Path(), {"codes.csv": f"{CODES}D9,5-0\n"})
    with pytest.raises(BmiError, match=r"one code per document.*bmi-kl"):
        export(index(dataset="dataset", docid="codes(file=codes.csv)").folder)
    with pytest.raises(BmiError, match="has no docids"):
        export(run(dataset="dataset", retriever="bm25").folder)


def test_recoding_changes_only_the_codes(index_directory, tmp_path):
    nci = {
        "nq_train_doc_newid.tsv": '"a ""b""\nc"\t91\t0\t{0}\tx\nNA\t92\t2\t{2}\tx\n',
        "NQ_512_qg.tsv": "external query\t93\t1\t{1}\n",
    }
    bmi = {
        "docid2index.tsv": "docid\tindex\nD9\t{2}\nD17\t{0}\nan id\t{1}\n",
        "genq.tsv": "query\tindex\tdocid\nexternal query\t{1}\tan id\n",
        "realq_dev.tsv": "query\tdocid\nq\tD9\n",
    }
    for name, files in (("nci", nci), ("bmi", bmi)):
        source_directory = write_files(
            tmp_path / name, {file: text.format("0-0", "0-1", "1") for file, text in files.items()}
        )
        directory = export(index_directory, format=name, recode=source_directory).folder
        for file, text in files.items():
            assert (directory / file).read_text() == text.format("4-29-0", "4-7-12-1", "3")
        with pytest.raises(BmiError, match="choose another --out"):
            export(index_directory, format=name, recode=source_directory, out=source_directory)


@pytest.mark.parametrize(("name", "dev_file"), [("nci", "nq_dev_doc_newid.tsv"), ("bmi", "realq_dev.tsv")])
def test_recoding_rejects_an_index_built_from_the_dev_queries(name, dev_file, index_directory, tmp_path):
    source_directory = export(index_directory, format=name).folder
    with pytest.raises(BmiError, match="contains an export"):
        export(source_directory)
    assert dev_file in export(index_directory, format=name, recode=source_directory).files
    write_files(
        tmp_path, {"dataset/test.csv": "query,docid\nw6,D9\n", "dataset/train.csv": "query,docid\nW4 w9?,an id\n"}
    )
    leaked_index = index(dataset="dataset", docid="codes(file=codes.csv)").folder
    with pytest.raises(BmiError, match=r"had 1 of the evaluation queries .* 'w4 w9'"):
        export(leaked_index, format=name, recode=source_directory)


@pytest.mark.full
def test_imported_codes_score_as_the_originals_and_an_edited_file_invalidates_the_run(quick_settings):
    settings = quick_settings | {"seeds": 1, "out": "out"}
    original = run(**quick_settings, docid="hkm(k=3,c=3)")
    export(original.folder, format="nci", out="exported")
    (imported,) = compare(**settings, docid="codes(file=exported)").runs
    assert (imported.docids, imported.measures) == (original.docids, original.measures)
    for path in Path("exported").glob("[nN]*.tsv"):
        path.write_text(path.read_text().replace("\n", "-0\n"))
    assert compare(**settings, docid="codes(file=exported)").runs[0].docids != original.docids
