"""Functions that the formats share: code limits, document id mapping, and JSON files."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bmi_plugin import BmiError, Code, DocidTable, Document
from bmi_plugin.limits import check_code_length
from bmi_plugin.readers.tables import write_tsv
from bmi_plugin.readers.text import read_text

logger = logging.getLogger(__name__)

_ID_MAP_FILE = "id_map.tsv"


def check_single_codes(docids: DocidTable, format_name: str) -> None:
    if any(len(codes) > 1 for codes in docids.codes):
        raise BmiError(f"{format_name} requires one code per document, but this index has several. Use --docid bmi-kl.")


def check_code_limits(
    docids: DocidTable, format_name: str, radix: int, max_length: int, radix_hint: str = "", length_hint: str = ""
) -> None:
    """Raise `BmiError` unless each document has one code of at most `max_length` digits, each below `radix`.

    `radix_hint` and `length_hint` tell the user how to raise these limits instead of indexing again.
    """
    check_single_codes(docids, format_name)
    example = f"as in --docid 'bmi(k={min(radix, 30)},c={min(radix, 30)})'"
    if (required_radix := get_radix(docids)) > radix:
        raise BmiError(
            f"{format_name} requires digits below {radix:,}, but the largest digit is {required_radix - 1:,}. "
            f"Index with k and c of at most {radix:,}, {example}{f', or {radix_hint}' if radix_hint else ''}."
        )
    if (length := get_max_length(docids)) > max_length:
        raise BmiError(
            f"{format_name} requires codes of at most {max_length} digits, but the longest has {length}. "
            f"Index with a shallower tree, {example}{f', or {length_hint}' if length_hint else ''}."
        )


def get_radix(docids: DocidTable) -> int:
    """Return the largest digit of the primary codes, plus 1."""
    return max(max(codes[0]) for codes in docids.codes) + 1


def get_max_length(docids: DocidTable) -> int:
    return max(len(codes[0]) for codes in docids.codes)


def format_codes(docids: DocidTable) -> list[str]:
    """Return each document's docid as a string. `check_codes` has rejected a table with several for one document."""
    return list(map(docids.format_docids, range(len(docids.codes))))


def pad_codes(docids: DocidTable, length: int) -> tuple[list[Code], list[str]]:
    """Return the codes padded with zeros to `length`, and messages for the user. Prefix-free codes stay distinct."""
    padded_count = sum(len(codes[0]) < length for codes in docids.codes)
    message = f"{padded_count:,} codes were padded with zeros to {length} digits, which preserves the tree structure."
    return [codes[0] + (0,) * (length - len(codes[0])) for codes in docids.codes], [message] if padded_count else []


def get_doc_ids(documents: Sequence[Document]) -> list[str]:
    return [document.doc_id for document in documents]


def has_only_integer_ids(doc_ids: Iterable[str]) -> bool:
    return all(re.fullmatch("0|[1-9][0-9]{0,17}", doc_id) for doc_id in doc_ids)


def create_row_ids(doc_ids: Sequence[str]) -> list[str]:
    return list(map(str, range(len(doc_ids))))


def write_id_map(directory: Path, docids: DocidTable, exported_ids: Sequence[str]) -> list[str]:
    """Write each document's id, code and exported id. Return a message for the user if the ids differ."""
    rows = zip(docids.doc_ids, format_codes(docids), exported_ids, strict=True)
    write_tsv(directory / _ID_MAP_FILE, ["docid", "index", "exported_id"], rows)
    message = f"The export uses different document ids: {_ID_MAP_FILE} maps them to the original ids."
    return [] if tuple(exported_ids) == docids.doc_ids else [message]


def match_ids_to_rows(
    file_ids: Iterable[str], doc_ids: Sequence[str], exported_ids: Sequence[str], path: Path
) -> dict[str, int]:
    """Map the ids in the file `path`, which are either `doc_ids` or `exported_ids`, to document rows.

    Raise `BmiError` if a document is missing from `file_ids`.
    """
    unique_ids = set(file_ids)
    # Exported ids can be row indexes, which are meaningful only if they match this collection exactly.
    uses_exported_ids = not unique_ids >= set(doc_ids) and unique_ids == set(exported_ids)
    row_by_id = {doc_id: row for row, doc_id in enumerate(exported_ids if uses_exported_ids else doc_ids)}
    if missing_ids := [doc_id for doc_id in row_by_id if doc_id not in unique_ids]:
        raise BmiError(
            f"{path} has no code for {len(missing_ids):,} of {len(doc_ids):,} documents, such as {missing_ids[0]!r}. "
            f"It has {len(unique_ids):,} ids{f', such as {min(unique_ids)!r:.60}' if unique_ids else ''}."
        )
    if len(unique_ids) > len(row_by_id):
        logger.info(f"Ignored the codes of {len(unique_ids) - len(row_by_id):,} unknown documents in {path}.")
    return row_by_id


def group_codes_by_row(
    entries: Iterable[tuple[str, Code]], doc_ids: Sequence[str], exported_ids: Sequence[str], path: Path
) -> dict[int, list[Code]]:
    """Return the distinct codes of each document row, from the (id, code) `entries` of the file `path`."""
    codes_by_id: dict[str, dict[Code, None]] = defaultdict(dict)
    for doc_id, code in entries:
        codes_by_id[doc_id][code] = None
    row_by_id = match_ids_to_rows(codes_by_id, doc_ids, exported_ids, path)
    return {row: list(codes_by_id[doc_id]) for doc_id, row in row_by_id.items()}


def parse_json_code(value: Any, source_location: str) -> Code:
    if not (isinstance(value, list) and value and all(type(digit) is int and digit >= 0 for digit in value)):
        raise BmiError(f"{source_location}: {value!r:.60} is not a list of non-negative integers.")
    check_code_length(len(value), source_location)
    return tuple(value)


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BmiError(f"{path} is not JSON: {error}.") from None


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    """Write one JSON value per line, in ASCII, because some code bases open files in the locale's encoding."""
    write_lines(path, map(json.dumps, values))
