"""The format of WebUltron and DDRO, which encode a code as tokens that are appended to T5's vocabulary."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bmi_plugin import BmiError, Code, DocidTable, Document, Export, Format, Sample, modeling, option
from bmi_plugin.adapters.formats import common
from bmi_plugin.data.docids import parse_code
from bmi_plugin.modeling.hub import locate_model
from bmi_plugin.readers.tables import read_lines

_T5_VOCABULARY_SIZE = 32128
_CODEBOOK_SIZE = 256  # each position in a code has a separate range of tokens
_MAX_CODE_LENGTH = 64
_MAX_TEXT_TOKENS = 100


class _EncodedDocids(NamedTuple):
    encoding_name: str
    tokens: list[list[int]]
    added_token_count: int
    messages: list[str]


class WebUltron(Format):
    """smallporridge/WebUltron."""

    name = "webultron"
    id_tables = ("t5_*.txt", "*_docid*.txt")
    docid_kinds = frozenset({"digits", "text"})
    allows_collisions = True
    tokenizer: str = option(
        "google-t5/t5-small", "a model with T5's vocabulary, which tokenizes queries and text docids"
    )
    query_tokens: int = option(64, "maximum tokens per query; a longer query is truncated", ge=4)

    def check_codes(self, docids: DocidTable) -> None:
        if docids.kind == "text":
            common.check_single_codes(docids, self.name)
            return
        radix = common.get_radix(docids) if common.get_max_length(docids) == 1 else _CODEBOOK_SIZE
        common.check_code_limits(docids, self.name, radix, _MAX_CODE_LENGTH)

    def write(self, export: Export, directory: Path) -> list[str]:
        docids, tokenizer = export.docids, modeling.load_tokenizer(locate_model(self.tokenizer))
        ids = _get_exported_ids(docids.doc_ids)
        encoded = self._encode_texts(docids, tokenizer) if docids.kind == "text" else _encode_codes(docids)
        code_tokens = [",".join(map(str, tokens)) for tokens in encoded.tokens]
        table_lines = (f"[{doc_id}]\t{tokens}" for doc_id, tokens in zip(ids, code_tokens, strict=True))
        common.write_lines(directory / f"encoded_docid/t5_{encoded.encoding_name}_bmi.txt", table_lines)

        def create_records(file_name: str, samples: Sequence[Sample]) -> Iterator[dict[str, object]]:
            token_ids = modeling.tokenize_texts(tokenizer, [text for text, _ in samples], self.query_tokens)
            self.run_context.truncations.add_records(token_ids.get_truncation(f"texts in {file_name}"))
            for input_ids, (_, row) in zip(token_ids.iterate_lists(), samples, strict=True):
                yield {"input_ids": input_ids, "query_id": f"[{ids[row]}]", "doc_id": code_tokens[row]}

        files = {
            "passages.json": [*export.openings, *export.passages],
            "generated.json": export.generated,
            "train.json": export.real,
            "dev.json": [sample for _, sample in export.held_out],
        }
        for file_name, samples in files.items():
            common.write_json_lines(directory / file_name, create_records(file_name, samples))
        flags = f"--add_doc_num {encoded.added_token_count} --max_docid_length {max(map(len, encoded.tokens))}"
        return [*encoded.messages, *common.write_id_map(directory, docids, ids), f"Train with: {flags}"]

    def _encode_texts(self, docids: DocidTable, tokenizer: Any) -> _EncodedDocids:
        """Return ordinary tokens that end with the end token, as in WebUltron's title and URL ids."""
        # A space keeps a word such as </s> from being read as a special token.
        special_token = re.compile("|".join(map(re.escape, tokenizer.all_special_tokens)))
        texts = [
            special_token.sub(lambda match: " ".join((match[0][0], match[0][1:])), text)
            for text in common.format_codes(docids)
        ]
        token_ids = modeling.tokenize_texts(tokenizer, texts, _MAX_TEXT_TOKENS)
        self.run_context.truncations.add_records(token_ids.get_truncation("docids"))
        tokens = list(token_ids.iterate_lists())
        collision_count = len(tokens) - len(set(map(tuple, tokens)))
        message = f"{collision_count:,} docids have the same tokens as another, so WebUltron cannot distinguish them."
        return _EncodedDocids("url", tokens, 0, [message] if collision_count else [])

    def read(self, path: Path, documents: Sequence[Document]) -> dict[int, list[Code]]:
        entries = []
        for location, line in read_lines(path):
            doc_id, _, tokens = line.strip().rpartition("\t" if "\t" in line.strip() else " ")
            code = tuple(token - _get_first_token(i) for i, token in enumerate(parse_code(tokens, location)))
            if min(code) < 0 or (len(code) > 1 and max(code) >= _CODEBOOK_SIZE):
                raise BmiError(f"{location}: not the tokens of a pq or atomic id. URL and title ids are not supported.")
            entries.append((doc_id.removeprefix("[").removesuffix("]").lower(), code))
        ids = _get_exported_ids(common.get_doc_ids(documents))
        return common.group_codes_by_row(entries, ids, ids, path)


class Ddro(WebUltron):
    """kidist-amde/ddro, which reads WebUltron's files."""

    name = "ddro"


def _encode_codes(docids: DocidTable) -> _EncodedDocids:
    length = common.get_max_length(docids)
    codes, messages = common.pad_codes(docids, length)
    tokens = [[_get_first_token(position) + digit for position, digit in enumerate(code)] for code in codes]
    if length == 1:
        return _EncodedDocids("atomic", tokens, common.get_radix(docids), messages)
    return _EncodedDocids("pq", tokens, _CODEBOOK_SIZE * length, messages)


def _get_first_token(position: int) -> int:
    """Return the token id of the digit 0 at `position` in a code."""
    return _T5_VOCABULARY_SIZE + _CODEBOOK_SIZE * position


def _get_exported_ids(doc_ids: Sequence[str]) -> Sequence[str]:
    lowercase_ids = [doc_id.lower() for doc_id in doc_ids]
    is_valid = len(set(lowercase_ids)) == len(doc_ids) and not any("\t" in doc_id for doc_id in doc_ids)
    return lowercase_ids if is_valid else common.create_row_ids(doc_ids)
