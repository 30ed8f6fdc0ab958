"""Text docids, term sets and the numbering of collisions."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmi_plugin import BmiError, DocidTable
from bmi_plugin.limits import MAX_CODE_DIGITS
from bmi_plugin.storage.hashing import hash_values
from property_support import TEXTS

WORDS = st.sampled_from(["a", "A", "b", "#1", "#2", "#3", '"', "東京"])
ASSIGNMENTS = st.lists(st.lists(WORDS | TEXTS, max_size=3), min_size=1, max_size=12)


def build_table(assignments, kind, previous=None):
    return DocidTable.from_assignments(
        [f"d{row}" for row in range(len(assignments))], assignments, "mine", kind, previous
    )


def list_docids(table):
    return [table.format_docids(row) for row in range(len(table.doc_ids))]


def test_equal_texts_are_numbered_without_colliding_with_a_later_text():
    table = build_table(["Tide", " TIDE\t", "tide #2", "Tide table", "", "\n", "\ufb01n", "fin"], "text")
    assert list_docids(table) == ["Tide", "TIDE #3", "tide #2", "Tide table", "#1", "#2", "\ufb01n", "fin #2"]
    assert table.collision_count == 3
    # The vocabulary is #1, #2, #3, fin, table, tide.
    assert [code for _, code in table.rows()][:5] == [(6, 0), (6, 3, 0), (6, 2, 0), (6, 5, 0), (1, 0)]
    shape = table.shape()
    assert (shape["kind"], shape["collisions"], shape["min_depth"], shape["max_depth"]) == ("text", 3, 1, 2)


def test_term_sets_are_equal_in_any_order_and_a_set_is_sorted():
    table = build_table([["b", "a", "B"], frozenset("ab"), ("a",), {"d", "c", "e f"}, [], [{"x"}, ["y", "z"]]], "terms")
    assert list_docids(table) == ["b a", "a b #2", "a", "c d e f", "#1", "x | y z"]
    assert table.collision_count == 1


def test_equal_integer_codes_are_numbered_and_keep_their_digest():
    table = build_table([(1, 2), (3,), (1, 2), [(1, 2), (1, 2), (4,)]], "digits")
    assert list_docids(table) == ["1-2-0", "3", "1-2-1", "1-2-2 4"]
    assert table.collision_count == 2
    assert table.compute_digest() == hash_values(zip(table.doc_ids, table.codes, strict=True))


def test_an_update_continues_the_counter_of_an_integer_code():
    previous = build_table([(1, 2), (1, 2)], "digits")
    table = build_table([*previous.codes, (1, 2), (1, 2)], "digits", (previous, [0, 1, None, None]))
    assert list_docids(table) == ["1-2-0", "1-2-1", "1-2-2", "1-2-3"]
    assert table.collision_count == 2


@pytest.mark.parametrize(
    ("kind", "docid", "message"),
    [
        ("digits", "Tide", 'declare docid_kind = "text"'),
        ("digits", ["a", "b"], 'declare docid_kind = "terms"'),
        ("text", {"a"}, 'declare docid_kind = "terms"'),
        ("text", (1, 2), 'declare docid_kind = "digits"'),
        ("terms", "a b", 'declare docid_kind = "text"'),
        ("text", None, "a text docid is a string"),
        ("text", [], "a text docid is a string"),
        ("terms", ["a", 1], "a set or a sequence of strings"),
        ("terms", {"a": 1.0}, "a set or a sequence of strings"),
        ("words", "a", "docid_kind is 'words'"),
    ],
)
def test_a_docid_of_another_kind_is_rejected_with_the_remedy(kind, docid, message):
    with pytest.raises(BmiError, match=message):
        build_table([docid], kind)


def test_long_texts_are_truncated_before_they_are_numbered():
    table = build_table(["word " * 5000 + "a", "word " * 5000 + "b", "x" * 100_000], "text")
    assert [len(code) for _, code in table.rows()] == [MAX_CODE_DIGITS - 1, MAX_CODE_DIGITS, 2]
    assert len(table.format_docids(2)) == 10_000


def test_the_digest_covers_the_words_and_the_kind():
    tables = [build_table(["a"], "text"), build_table(["b"], "text"), build_table([["a"]], "terms")]
    assert len({table.codes for table in tables}) == 1
    assert len({table.compute_digest() for table in tables}) == 3


@given(ASSIGNMENTS, ASSIGNMENTS, st.sampled_from(["text", "terms"]))
def test_docids_are_unique_round_trip_and_survive_an_update(first, added, kind):
    def convert_assignments(assignments):
        return list(map(" ".join, assignments)) if kind == "text" else assignments

    previous = build_table(convert_assignments(first), kind)
    retained_rows = list(range(1, len(first)))
    assignments = convert_assignments([["ignored"]] * len(retained_rows) + added)
    table = build_table(assignments, kind, (previous, retained_rows + [None] * len(added)))
    assert table.texts[: len(retained_rows)] == previous.texts[1:]
    assert table.codes[: len(retained_rows)] == previous.codes[1:]
    for current in (previous, table):
        keys = {(tuple if kind == "text" else frozenset)(map(str.lower, words)) for (words,) in current.texts}
        assert len(keys) == len(current.doc_ids)
        current.write(Path("docids.tsv"))
        assert DocidTable.read(Path("docids.tsv")) == current  # `read` rejects codes that are not prefix-free
