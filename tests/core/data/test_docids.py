from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

from bmi_plugin import BmiError, DocidTable
from bmi_plugin.adapters.decoding.trie import Trie
from support import build_docid_table, generate_code_tables


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([(1, 2), (1,)], "'b''s code 1 is a prefix of 'a''s 1-2"),
        ([(1,)], "codes for 1 of 2 documents"),
        (None, "codes for 0 of 2 documents"),
        *(
            ([(1,), invalid_code], "assigned 'b' the code")
            for invalid_code in [(), (-1,), (0.5,), "12", 3, None, [(2,), ()]]
        ),
    ],
)
def test_invalid_codes_are_rejected_with_the_document_id(codes, message):
    with pytest.raises(BmiError, match=message):
        DocidTable.from_assignments(["a", "b"], codes, "mine")


def test_arrays_and_several_codes_are_accepted():
    assert build_docid_table(np.array([[0, 1], [1, 1]])).codes == (((0, 1),), ((1, 1),))
    assert build_docid_table([[(0,), (1, 0)], (1, 1)]).rows() == [(0, (0,)), (0, (1, 0)), (1, (1, 1))]


def test_shape_matches_a_worked_example():
    shape = build_docid_table([(0, 0), (0, 1), (0, 2), (1,)]).shape()
    assert shape.pop("balance") == pytest.approx(0.8113, abs=1e-4)  # the entropy of 3:1, in bits
    assert list(shape.values()) == [4, 4, 1, 1.75, 2, 2, 3, 3, 0]
    assert build_docid_table([(0, 0), (0, 1)]).shape()["balance"] == 0


def test_ids_with_special_characters_round_trip():
    ids = ["007", "NA", 'a "b"', "tab\there", "docid", "=1+1", "é 東京", "a,b;c"]
    table = DocidTable.from_assignments(ids, [(4, row) for row in range(len(ids))], "mine")
    table.write(Path("docids.tsv"))
    assert Path("docids.tsv").read_text(encoding="utf-8").startswith("docid\tindex\n007\t4-0\n")
    assert DocidTable.read(Path("docids.tsv")) == table


@given(generate_code_tables())
def test_the_trie_has_one_node_for_each_prefix(table):
    codes = [code for _, code in table.rows()]
    full_trie = Trie(table, end_step=True)
    assert len(full_trie) == len({code[:length] for code in codes for length in range(len(code) + 1)}) + len(codes)
    pruned_trie = Trie(table)
    assert pruned_trie.document[pruned_trie.leaf].tolist() == [row for row, _ in table.rows()]
    for code, leaf in zip(codes, pruned_trie.leaf, strict=True):
        unique_prefix_length = next(n for n in range(1, 5) if sum(other[:n] == code[:n] for other in codes) == 1)
        assert pruned_trie.depth[leaf] == unique_prefix_length
