"""Size limits on inputs. docs/data.md lists them, and the checks here raise `BmiError` above them."""

from pathlib import Path

from bmi_plugin.errors import BmiError

MAX_LINE_CHARACTERS = 2**26  # a document at its limit, with every character escaped for JSON
MAX_DOCUMENT_CHARACTERS = 10_000_000
MAX_QUERY_CHARACTERS = 1_000_000
MAX_ID_CHARACTERS = MAX_BRANCHES = MAX_BEAM = MAX_DEPTH = MAX_TOKENS = 100_000
MAX_CODE_DIGITS = 256
MAX_DOCID_WORDS = MAX_CODE_DIGITS - 2  # the code also has a collision number and a terminator
MAX_DOCID_CHARACTERS = 10_000
MAX_LIST_ITEMS = 1_000_000
MAX_COMPRESSED_LINES, COMPRESSED_PREFIX_BYTES = 2_000_000, 2**18
"""The maximum line count in a prefix of a gzip file. Even a file of only row numbers compresses less."""
_MAX_COMPRESSION_RATIO = 200


def check_document(text: str, title: str, source_location: str) -> None:
    """Check the combined length of `text` and `title`. `source_location` starts the error message."""
    if (length := len(text) + len(title)) > MAX_DOCUMENT_CHARACTERS:
        raise BmiError(
            f"{source_location}: the document has {length:,} characters. "
            f"The limit is {MAX_DOCUMENT_CHARACTERS:,}: split it."
        )


def validate_query(text: str, source_location: str) -> str:
    """Return `text` if its length is within the limit. `source_location` starts the error message."""
    if len(text) > MAX_QUERY_CHARACTERS:
        raise BmiError(
            f"{source_location}: the query has {len(text):,} characters. The limit is {MAX_QUERY_CHARACTERS:,}."
        )
    return text


def get_max_decompressed_size(path: Path) -> int:
    return max(4 * MAX_LINE_CHARACTERS, _MAX_COMPRESSION_RATIO * path.stat().st_size)


def check_decompressed_size(byte_count: int, path: Path) -> None:
    """Check `byte_count`, the size that the compressed or encoded file `path` expands to."""
    if byte_count > get_max_decompressed_size(path):
        raise BmiError(f"{path} decompresses to over {_MAX_COMPRESSION_RATIO} times its size, which is the limit.")


def check_row_count(row_count: int, path: Path) -> None:
    """Apply the line density limit of gzip files to a format that declares `row_count`: rows have overhead."""
    if row_count > MAX_COMPRESSED_LINES * max(1, path.stat().st_size / COMPRESSED_PREFIX_BYTES):
        raise BmiError(
            f"{path} has {row_count:,} rows. "
            f"The limit is {MAX_COMPRESSED_LINES:,} for each {COMPRESSED_PREFIX_BYTES // 1024} kB of file."
        )


def check_code_length(digit_count: int, source_location: str) -> None:
    if digit_count > MAX_CODE_DIGITS:
        raise BmiError(f"{source_location}: a code has {digit_count:,} digits. The limit is {MAX_CODE_DIGITS}.")
