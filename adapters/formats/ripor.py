"""The format of RIPOR: fixed-length codes that start with -1."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from bmi_plugin import BmiError, Code, DocidTable, Document, Export, Format, option
from bmi_plugin.adapters.formats import common
from bmi_plugin.readers.tables import write_tsv

_CODE_LENGTHS = (1, 4, 8, 16, 32)  # RIPOR's dataset class rejects other lengths


class Ripor(Format):
    """HansiZeng/RIPOR."""

    name = "ripor"
    id_tables = ("docid_to_smtid.json",)
    allows_collisions = True
    bits: int = option(8, "bits per digit", ge=1, le=32)

    def check_codes(self, docids: DocidTable) -> None:
        radix_hint = f"export with --format 'ripor(bits={(common.get_radix(docids) - 1).bit_length()})'"
        common.check_code_limits(docids, self.name, 2**self.bits, _CODE_LENGTHS[-1], radix_hint)

    def write(self, export: Export, directory: Path) -> list[str]:
        length = next(length for length in _CODE_LENGTHS if length >= common.get_max_length(export.docids))
        ids = _get_exported_ids(export.docids.doc_ids)
        codes, messages = common.pad_codes(export.docids, length)
        table = {doc_id: [-1, *code] for doc_id, code in zip(ids, codes, strict=True)}
        common.write_json_lines(directory / "aq_smtid/docid_to_smtid.json", [table])
        samples = chain(export.real, export.generated, export.passages)
        training = ({"docid": ids[row], "query": text} for text, row in samples)
        common.write_json_lines(directory / "query_to_docid.train.json", training)
        documents = (f"{doc_id}\t{document.full_text}" for doc_id, document in zip(ids, export.documents, strict=True))
        common.write_lines(directory / "raw.tsv", documents)

        queries = {query_id: text for query_id, (text, _) in export.held_out}
        query_lines = (f"{index}\t{text}" for index, text in enumerate(queries.values()))
        common.write_lines(directory / "dev_queries/raw.tsv", query_lines)
        index_by_query_id = {query_id: index for index, query_id in enumerate(queries)}
        qrels: dict[int, dict[str, int]] = {}
        for query_id, (_, row) in export.held_out:
            qrels.setdefault(index_by_query_id[query_id], {})[ids[row]] = 1
        common.write_json_lines(directory / "dev_qrel.json", [qrels])
        qrel_rows = ((index, 0, doc_id, 1) for index, relevant_ids in qrels.items() for doc_id in relevant_ids)
        write_tsv(directory / "dev_queries/qrels.tsv", [], qrel_rows)
        return [
            *messages,
            *common.write_id_map(directory, export.docids, ids),
            f"Use {length} codebooks of size {2**self.bits:,}, and remove any outdated list_smtid_to_nextids.pkl.",
        ]

    def read(self, path: Path, documents: Sequence[Document]) -> dict[int, list[Code]]:
        table = common.read_json(path)
        if not (
            isinstance(table, dict) and all(isinstance(code, list) and code[:1] == [-1] for code in table.values())
        ):
            raise BmiError(f"{path} must map each id to a list that starts with -1.")
        entries = ((key, common.parse_json_code(code[1:], f"{path}, {key!r:.60}")) for key, code in table.items())
        doc_ids = common.get_doc_ids(documents)
        return common.group_codes_by_row(entries, doc_ids, _get_exported_ids(doc_ids), path)


def _get_exported_ids(doc_ids: Sequence[str]) -> Sequence[str]:
    """RIPOR reads the code length from the document with the id 0, so that id must exist."""
    return doc_ids if "0" in doc_ids and common.has_only_integer_ids(doc_ids) else common.create_row_ids(doc_ids)
