"""The plugin interface for the file formats of other code bases."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from bmi_plugin.data.docids import Code, DocidKind, DocidTable
from bmi_plugin.data.records import Document, Sample
from bmi_plugin.errors import BmiError
from bmi_plugin.interfaces.component import Component


class Export(NamedTuple):
    """The data that `Format.write` receives. Every text is a single line without tabs, and no sample is empty."""

    docids: DocidTable
    documents: Sequence[Document]
    real: Sequence[Sample]
    """The queries of the training split."""
    generated: Sequence[Sample]
    passages: Sequence[Sample]
    openings: Sequence[Sample]
    """The title and first words of each document, in document order."""
    held_out: Sequence[tuple[str, Sample]]
    """(query id, sample) for each relevant document of each evaluation query. Never write these to a training file."""


class Format(Component):
    """The file format of one code base. A subclass implements `write`; the other methods are optional."""

    id_tables: ClassVar[tuple[str, ...]] = ()
    """Glob patterns of the files that `read` accepts. `codes(file=...)` infers the format from them."""
    docid_kinds: ClassVar[frozenset[DocidKind]] = frozenset({"digits"})
    """The kinds of docid that `write` accepts."""
    allows_collisions: ClassVar[bool] = False
    """True if documents may share a code in these files. `codes(file=...)` then numbers them instead of failing."""

    def find_id_tables(self, directory: Path) -> list[Path]:
        """Return the sorted paths in `directory` that match `id_tables`."""
        return sorted({path for pattern in self.id_tables for path in directory.glob(pattern)})

    def check_codes(self, docids: DocidTable) -> None:
        """Raise `BmiError` if the format cannot represent `docids`. The message should suggest a compatible setting."""

    @abstractmethod
    def write(self, export: Export, directory: Path) -> list[str]:
        """Write `export` into the existing `directory`. Return messages for the user, such as the training flags."""

    def read(self, path: Path, documents: Sequence[Document]) -> Mapping[int, Sequence[Code]]:
        """Return the codes in `path` for each row of `documents`, or raise `BmiError`. Never unpickle the file."""
        raise BmiError(f"The format {self.name} cannot be imported.")

    def recode(self, source_directory: Path, docids: DocidTable, output_directory: Path) -> list[str]:
        """Copy the files in `source_directory` to `output_directory`, replacing their codes with `docids`.

        Return messages as `write` does. Raise `BmiError` if the files and `docids` cover different documents.
        """
        raise BmiError(f"The format {self.name} does not support --recode: export without it.")

    def real_queries(self, source_directory: Path, is_held_out: bool) -> Sequence[str]:
        """Return the evaluation queries in `source_directory` if `is_held_out`, and otherwise the training queries.

        `--recode` uses them to reject an index that was built from the evaluation queries.
        """
        return ()
