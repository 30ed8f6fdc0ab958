"""A strategy that imports its codes from a plain table or from another code base's docid file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from bmi_plugin import BmiError, Code, Format, Strategy, option
from bmi_plugin.adapters.formats import common
from bmi_plugin.data.docids import check_prefix_free, parse_code
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.readers.tables import read_values
from bmi_plugin.storage.files import expand_path
from bmi_plugin.storage.hashing import hash_file

if TYPE_CHECKING:
    from bmi_plugin import Corpus, Revision

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")
_ID_COLUMN_NAMES = ("docid", "document-id", "docno", "_id", "id")
_CODE_COLUMN_NAMES = ("index", "code", "codes", "semantic-id", "identifier")


class Codes(Strategy):
    """Precomputed codes from a table with the columns docid and index, or from another code base's docid file."""

    name = "codes"
    uses_embeddings = False
    file: str = Field(description="the file, or a directory that contains it")
    format: str | None = option(None, "an export format; none: inferred from the file name, or a plain table")

    def check(self) -> None:
        self._locate_file()

    def fingerprint(self) -> list[Any]:
        path, file_format = self._locate_file()
        sibling_paths = file_format.find_id_tables(path.parent) if file_format else []
        return [*super().fingerprint(), *map(hash_file, sorted({path, *sibling_paths}))]

    def assign(self, corpus: Corpus, seed: int) -> list[Sequence[Code]]:
        path, file_format = self._locate_file()
        codes = file_format.read(path, corpus.documents) if file_format else _read_table(path, corpus.documents.ids)
        document_codes = [codes[row] for row in range(len(corpus.documents))]
        if not (file_format and file_format.allows_collisions):  # a duplicate is then probably a mistake
            check_prefix_free(corpus.documents.ids, document_codes, str(self))
        return document_codes

    def update(self, corpus: Corpus, revision: Revision, seed: int) -> Iterable[Sequence[Code]]:
        """Read the file again. It must already contain the codes of the new documents."""
        return self.assign(corpus, seed)

    def _locate_file(self) -> tuple[Path, Format | None]:
        """Return the path of the docid file and its format, which is None for a plain table."""
        path = expand_path(self.file)
        if not path.exists():
            raise BmiError(f"{self}: there is no such file.")
        if path.suffix.lower() in _PICKLE_SUFFIXES:
            raise BmiError(f"{path} is a pickle, which can execute code when loaded. Use a TSV or JSON file instead.")
        catalog = get_registry().formats
        formats = [catalog.build_component(name) for name in ([self.format] if self.format else catalog.classes)]
        if path.is_dir():
            return self._search_directory(path, formats)
        matches = (candidate for candidate in formats if self.format or any(map(path.match, candidate.id_tables)))
        return path, next(matches, None)

    def _search_directory(self, directory: Path, formats: Sequence[Format]) -> tuple[Path, Format | None]:
        if self.format is None and (directory / "docids.tsv").is_file():
            return directory / "docids.tsv", None
        for file_format in formats:
            for pattern in file_format.id_tables:
                paths = sorted([*directory.glob(pattern), *directory.glob(f"*/{pattern}")])
                if len(paths) > 1:
                    raise BmiError(f"{directory} has both {paths[0]} and {paths[1]}: set file= to one of them.")
                if paths:
                    return paths[0], file_format
        raise BmiError(f"{directory} has no docid file of {self.format or 'any format'}: set file= to the file's path.")


def _read_table(path: Path, doc_ids: Sequence[str]) -> Mapping[int, Sequence[Code]]:
    entries = (
        (str(doc_id).strip(), parse_code("-".join(map(str, code)) if isinstance(code, list) else str(code), location))
        for location, (doc_id, code) in read_values(path, [_ID_COLUMN_NAMES, _CODE_COLUMN_NAMES])
    )
    return common.group_codes_by_row(entries, doc_ids, doc_ids, path)
