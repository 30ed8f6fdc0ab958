"""The record types that stages exchange."""

from typing import NamedTuple

Columns = dict[str, dict[str, str]]
"""Additional columns of the documents: the nonempty values by column name and document id."""


class Document(NamedTuple):
    """A document of the corpus. `full_text` is its title followed by its text."""

    doc_id: str
    text: str
    title: str = ""

    @property
    def full_text(self) -> str:
        return f"{self.title} {self.text}".strip()


class Sample(NamedTuple):
    """A training query, and the corpus row of the document that it should retrieve."""

    text: str
    row: int
