"""The validated table of document codes, and its file format."""

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, pairwise, repeat
from math import exp, log
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict, cast

from bmi_plugin import data
from bmi_plugin.errors import BmiError
from bmi_plugin.limits import MAX_CODE_DIGITS, check_code_length
from bmi_plugin.readers.tables import read_records, write_tsv
from bmi_plugin.storage.hashing import hash_values

Code = tuple[int, ...]
DocidKind = Literal["digits", "text", "terms"]
KIND_DESCRIPTIONS: dict[DocidKind, str] = {"digits": "integer codes", "text": "text docids", "terms": "term sets"}
_TEXT_KINDS: tuple[DocidKind, ...] = ("text", "terms")
_EXPECTED_TYPES = {
    "digits": "a code is one or more non-negative integers",
    "text": "a text docid is a string",
    "terms": "a term set is a set or a sequence of strings",
}
_MAX_DIGIT = 2**62
_MAX_CODE_CHARACTERS = 2**16


def format_code(code: Code) -> str:
    """Join the digits with dashes, as in `4-29-0`."""
    return "-".join(map(str, code))


def parse_code(text: str, source_location: str) -> Code:
    """Parse digits that are separated by dashes, commas or spaces, or raise a `BmiError` at `source_location`."""
    if len(text) > _MAX_CODE_CHARACTERS:
        raise BmiError(
            f"{source_location}: a code has {len(text):,} characters. The limit is {MAX_CODE_DIGITS} digits."
        )
    if not re.fullmatch(r"[0-9]{1,19}((-|, ?| )[0-9]{1,19})*", text.strip("[]() ")):
        raise BmiError(f"{source_location}: {text!r:.60} is not a code such as 4-29-0.")
    return tuple(map(int, re.findall("[0-9]+", text)))


def resolve_collisions(codes: Sequence[Code]) -> list[Code]:
    """Return `codes` with a distinguishing digit appended to those that occur more than once."""
    suffixes = {code: count() for code, frequency in Counter(codes).items() if frequency > 1}
    return [(*code, next(suffixes[code])) if code in suffixes else code for code in codes]


def has_changed_branch(previous_code: Code, code: Code) -> bool:
    """Return whether `code` has left the leaf cluster of `previous_code`. A split of that cluster is not a change."""
    return code[: len(previous_code) - 1] != previous_code[:-1]


class CodebookUsage(TypedDict):
    """How the codes use the entries of one digit's codebook."""

    size: int
    used: int
    perplexity: float


class TreeShape(TypedDict):
    """The statistics of a code tree. docs/strategies.md defines them."""

    documents: int
    codes: int
    min_depth: int
    mean_depth: float
    max_depth: int
    root_branches: int
    largest_branch: int
    balance: float
    largest_leaf: int
    kind: NotRequired[DocidKind]
    collisions: NotRequired[int]
    codebooks: NotRequired[list[CodebookUsage]]
    distinct_vectors: NotRequired[int]
    largest_duplicate_group: NotRequired[int]


@dataclass(frozen=True)
class DocidTable:
    """The codes of each document. They are unique and prefix-free."""

    doc_ids: tuple[str, ...]
    codes: tuple[tuple[Code, ...], ...]
    vector_counts: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The duplicate statistics of the vectors that were clustered. Empty for a table that was read from a file."""
    kind: DocidKind = "digits"
    texts: tuple[tuple[tuple[str, ...], ...], ...] | None = None
    """For each document and each of its codes, the words or the terms. A collision number, such as `#2`, comes last.

    It is None for the kind "digits". Otherwise, a code has one digit for each word, and then the terminator 0.
    """
    collision_count: int | None = field(default=None, compare=False)
    """The number of assigned docids that equaled an earlier one. None for a table that was read from a file."""
    codebook_sizes: tuple[int, ...] = field(default=(), compare=False)
    """`Strategy.codebook_sizes`. Empty for a table that was read from a file, or updated."""

    @classmethod
    def from_assignments(
        cls,
        doc_ids: Sequence[str],
        assignments: Iterable[Any],
        source_name: str,
        kind: DocidKind = "digits",
        previous: "tuple[DocidTable, Sequence[int | None]] | None" = None,
    ) -> Self:
        """Create a table from a strategy's `assignments`: one docid, or a sequence of docids, for each of `doc_ids`.

        Equal docids are numbered. For an update, `previous` has the earlier table and each document's row in it.
        Raise a `BmiError` that names `source_name` if a docid is missing or not of `kind`, or if an integer code is too
        long or is a prefix of another.
        """
        if kind not in KIND_DESCRIPTIONS:
            raise BmiError(f'{source_name}: docid_kind is {kind!r}, but must be "digits", "text" or "terms".')
        entries = list(assignments) if isinstance(assignments, Iterable) else []
        if len(entries) != len(doc_ids):
            raise BmiError(f"{source_name} returned codes for {len(entries)} of {len(doc_ids)} documents.")
        docids = [_parse_entry(entry, kind, *context) for entry, *context in zip(entries, doc_ids, repeat(source_name))]
        if previous is not None and previous[0].kind != kind:
            raise BmiError(
                f"{source_name} cannot add {KIND_DESCRIPTIONS[kind]} to {KIND_DESCRIPTIONS[previous[0].kind]}."
            )
        if kind == "digits":
            codes, collision_count = _number_codes(doc_ids, docids, previous[1] if previous else (), source_name)
            check_code_length(max(map(len, chain.from_iterable(codes)), default=0), source_name)
            return cls(tuple(doc_ids), codes, collision_count=collision_count)
        retained = () if previous is None else (previous[0].texts or (), previous[0].codes, previous[1])
        texts, codes, collision_count = data.encode_text_docids(docids, kind == "terms", *retained)
        return cls(tuple(doc_ids), codes, kind=kind, texts=texts, collision_count=collision_count)

    def rows(self) -> list[tuple[int, Code]]:
        """Return (document row, code) for every code, in document order."""
        return [(row, code) for row, document_codes in enumerate(self.codes) for code in document_codes]

    def compute_digest(self) -> str:
        """Return the SHA-256 of the document ids, their codes and their texts."""
        rows = zip(self.doc_ids, self.codes, strict=True)
        return hash_values(rows if self.texts is None else chain(rows, [self.kind], self.texts))

    def format_docids(self, row: int) -> str:
        """Return the docids of the document at `row` for display, as in `4-29-0 7-1` or `Tide | Tide table`."""
        if self.texts is None:
            return " ".join(map(format_code, self.codes[row]))
        return " | ".join(map(" ".join, self.texts[row]))

    def shape(self) -> TreeShape:
        """Return a dictionary of statistics that reveal an unbalanced or collapsed tree."""
        codes = list(chain.from_iterable(self.codes))
        if self.texts is not None:
            codes = [code[:-1] for code in codes]  # the terminator is not a word
        depths = [len(code) for code in codes]
        branch_sizes = Counter(code[0] for code in codes).values()
        entropy = _compute_entropy(branch_sizes)
        shape = TreeShape(
            documents=len(self.doc_ids),
            codes=len(codes),
            min_depth=min(depths),
            mean_depth=sum(depths) / len(depths),
            max_depth=max(depths),
            root_branches=len(branch_sizes),
            largest_branch=max(branch_sizes),
            balance=entropy / log(len(branch_sizes)) if len(branch_sizes) > 1 else float(len(codes) == 1),
            largest_leaf=max(Counter(code[:-1] for code in codes).values()),
        )
        if self.kind != "digits":
            shape["kind"] = self.kind
        if self.collision_count is not None:
            shape["collisions"] = self.collision_count
        for position, size in enumerate(self.codebook_sizes):
            counts = Counter(code[position] for code in codes if position < len(code)).values()
            usage = CodebookUsage(size=size, used=len(counts), perplexity=exp(_compute_entropy(counts)))
            shape.setdefault("codebooks", []).append(usage)
        return cast("TreeShape", {**shape, **self.vector_counts})

    def write(self, path: Path) -> None:
        """Write a TSV file with one row for each code: `docid`, `index`, and `text` or `terms` for those kinds."""
        header, rows = ["docid", "index"], ((self.doc_ids[row], format_code(code)) for row, code in self.rows())
        if self.texts is None:
            write_tsv(path, header, rows)
        else:
            texts = map(" ".join, chain.from_iterable(self.texts))
            write_tsv(path, [*header, self.kind], ((*row, text) for row, text in zip(rows, texts, strict=True)))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file in the format of `write`. Raise `BmiError` if it is invalid."""
        codes: dict[str, list[Code]] = {}
        texts: dict[str, list[tuple[str, ...]]] = {}
        kind: DocidKind = "digits"
        records = read_records(path, [("docid",), ("index",)], [(name,) for name in _TEXT_KINDS])
        for source_location, (doc_id, code_text, text, terms) in records:
            code = parse_code(code_text, source_location)
            if not codes and (text or terms):
                kind = "text" if text else "terms"
            codes.setdefault(doc_id, []).append(code)
            if kind != "digits":
                words = tuple((text or terms).split())
                if len(words) != len(code) - 1:
                    raise BmiError(f"{source_location}: {len(words)} words do not match the code {code_text:.60}.")
                texts.setdefault(doc_id, []).append(words)
        doc_ids = tuple(codes)
        parsed_codes = tuple(_parse_entry(codes[doc_id], "digits", doc_id, str(path)) for doc_id in doc_ids)
        check_prefix_free(doc_ids, parsed_codes, str(path))
        return cls(doc_ids, parsed_codes, kind=kind, texts=tuple(map(tuple, texts.values())) or None)


def check_prefix_free(
    doc_ids: Sequence[str], codes: Sequence[Sequence[Code]], source_name: str, allows_equal: bool = False
) -> None:
    """Raise a `BmiError` that names `source_name` if one of the documents' `codes` is a prefix of another."""
    # In sorted order, a code that is a prefix of any other code is a prefix of its successor.
    sorted_codes = sorted((code, doc_id) for row, doc_id in enumerate(doc_ids) for code in codes[row])
    for (code, doc_id), (next_code, next_doc_id) in pairwise(sorted_codes):
        if next_code[: len(code)] == code and not (allows_equal and next_code == code):
            relation = "equals" if next_code == code else "is a prefix of"
            raise BmiError(
                f"{source_name}: {doc_id!r}'s code {format_code(code)} {relation} "
                f"{next_doc_id!r}'s {format_code(next_code)}."
            )


def _compute_entropy(counts: Collection[int]) -> float:
    total = sum(counts)
    return -sum(size / total * log(size / total) for size in counts)


def _number_codes(
    doc_ids: Sequence[str], codes: Sequence[Sequence[Code]], previous_rows: Sequence[int | None], source_name: str
) -> tuple[tuple[tuple[Code, ...], ...], int]:
    """Return `codes` with a counter appended to those that several documents have, and the collision count."""
    codes = [list(dict.fromkeys(document_codes)) for document_codes in codes]
    codes, collision_count = _extend_numbered_groups(codes, previous_rows) if previous_rows else (codes, 0)
    check_prefix_free(doc_ids, codes, source_name, allows_equal=True)
    flat_codes = list(chain.from_iterable(codes))
    unique_codes = iter(resolve_collisions(flat_codes))
    numbered_codes = tuple(tuple(next(unique_codes) for _ in document_codes) for document_codes in codes)
    return numbered_codes, collision_count + len(flat_codes) - len(set(flat_codes))


def _extend_numbered_groups(
    codes: Sequence[Sequence[Code]], previous_rows: Sequence[int | None]
) -> tuple[list[list[Code]], int]:
    """Give a new code the next counter if existing documents have that code with a counter. Count these collisions."""
    last_digits: dict[Code, int] = {}
    for document_codes, previous_row in zip(codes, previous_rows, strict=True):
        for code in () if previous_row is None else document_codes:
            last_digits[code[:-1]] = max(last_digits.get(code[:-1], 0), code[-1])
    extended_codes, collision_count = list(map(list, codes)), 0
    for document_codes, previous_row in zip(extended_codes, previous_rows, strict=True):
        for index, code in enumerate(document_codes if previous_row is None else ()):
            if code in last_digits:
                last_digits[code] += 1
                document_codes[index] = (*code, last_digits[code])
                collision_count += 1
    return extended_codes, collision_count


def _parse_entry(entry: Any, kind: DocidKind, doc_id: str, source_name: str) -> Any:
    """Return the codes or the strings that `entry` has for `doc_id`, or raise `BmiError` if it is not of `kind`."""
    if docids := _parse_docids(entry, kind):
        return docids
    problem = f"{source_name} assigned {doc_id!r} the {'code' if kind == 'digits' else 'docid'} {entry!r:.60}"
    # A list of strings is more probably a term set than several texts.
    for other_kind in ("digits", "terms", "text"):
        if _parse_docids(entry, other_kind) and len(entry):
            raise BmiError(
                f'{problem}, but its docid_kind is "{kind}". '
                f'To return {KIND_DESCRIPTIONS[other_kind]}, declare docid_kind = "{other_kind}".'
            )
    raise BmiError(f"{problem}: {_EXPECTED_TYPES[kind]}.")


def _parse_docids(entry: Any, kind: DocidKind) -> Sequence[Code] | Sequence[str] | None:
    with suppress(TypeError, LookupError):
        if kind != "digits":
            return data.parse_text_docids(entry, kind == "terms")
        raw_codes = entry if isinstance(entry[0], Iterable) else [entry]
        codes = tuple(tuple(map(operator.index, code)) for code in raw_codes)
        if all(code and min(code) >= 0 and max(code) <= _MAX_DIGIT for code in codes):
            return codes
    return None
