"""The format of GenRet: JSON arrays that identify a document by its row."""

from collections.abc import Sequence
from pathlib import Path

from bmi_plugin import BmiError, Code, DocidTable, Document, Export, Format, option
from bmi_plugin.adapters.formats import common

_MAX_CODE_LENGTH = 64


class GenRet(Format):
    """sunnweiwei/GenRet."""

    name = "genret"
    id_tables = ("*.pt.code", "*.pt.code.last", "id.*.json")
    allows_collisions = True
    code_num: int = option(512, "every digit must be below this (its --code_num)", ge=2)

    def check_codes(self, docids: DocidTable) -> None:
        radix_hint = f"export with --format 'genret(code_num={common.get_radix(docids)})'"
        common.check_code_limits(docids, self.name, self.code_num, _MAX_CODE_LENGTH, radix_hint)

    def write(self, export: Export, directory: Path) -> list[str]:
        codes, messages = common.pad_codes(export.docids, common.get_max_length(export.docids))
        held_out = [sample for _, sample in export.held_out]
        seen_rows = {row for _, row in export.real}
        files: dict[str, object] = {
            "corpus_lite.json": [document.full_text for document in export.documents],
            "train.json": export.real,
            "train.json.qg.json": [*export.generated, *export.passages],
            "dev.json": held_out,
            "dev.json.seen": [index for index, (_, row) in enumerate(held_out) if row in seen_rows],
            "dev.json.unseen": [index for index, (_, row) in enumerate(held_out) if row not in seen_rows],
            "bmi.pt.code": codes,
        }
        for file_name, content in files.items():
            common.write_json_lines(directory / file_name, [content])
        messages += common.write_id_map(directory, export.docids, common.create_row_ids(export.docids.doc_ids))
        return [*messages, "GenRet has no flag for external codes: set its .pt.code or id.*.json path to bmi.pt.code."]

    def read(self, path: Path, documents: Sequence[Document]) -> dict[int, list[Code]]:
        entries = common.read_json(path)
        if not isinstance(entries, list) or len(entries) != len(documents):
            raise BmiError(f"{path} must list one code for each of the {len(documents):,} documents, in their order.")
        return {row: [common.parse_json_code(entry, f"{path}, entry {row}")] for row, entry in enumerate(entries)}
