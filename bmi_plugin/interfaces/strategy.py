"""The plugin interface for docid strategies."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

from bmi_plugin import clustering, interfaces
from bmi_plugin.data.docids import Code, DocidKind
from bmi_plugin.interfaces.component import Component

if TYPE_CHECKING:
    import numpy as np

    from bmi_plugin.interfaces.corpus import Corpus
    from bmi_plugin.interfaces.revision import Revision

Docid = Code | str | Collection[str]


class Strategy(Component):
    """A method that assigns docids (codes) to documents. A subclass implements `assign`."""

    docid_kind: ClassVar[DocidKind] = "digits"
    """What `assign` returns: integer codes ("digits"), strings ("text") or order-invariant term sets ("terms")."""
    uses_embeddings: ClassVar[bool] = True
    """False if the codes are independent of the index encoder, so that `compare` runs it once for all encoders."""

    @property
    def uses_samples(self) -> bool:
        """False if the codes are independent of the query sources, so that `index` loads no query generator."""
        return self.uses_embeddings

    @property
    def document_columns(self) -> tuple[str, ...]:
        """The columns of the documents' file, such as `url`, that the strategy reads with `Corpus.get_column`."""
        return ()

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        """For a quantizer, the number of entries of each leading digit's codebook. Their usage is then reported."""
        return ()

    @abstractmethod
    def assign(self, corpus: Corpus, seed: int) -> Iterable[Docid | Sequence[Docid]]:
        """Return a docid, or a list of docids with the primary one first, for each of `corpus.documents` in order.

        According to `docid_kind`, a docid is a tuple of non-negative integers, a string, or a set or a sequence of
        terms with the most important first. The caller numbers equal docids, and raises `BmiError` if an integer code
        is a prefix of another. The same `seed` must give the same docids.
        """

    def points(self, corpus: Corpus) -> np.ndarray:
        """Return vectors [documents, dimension] that are close for documents with similar codes. `update` uses them.

        The default is the document embeddings, or hashes of the document ids if `uses_embeddings` is False.
        """
        return corpus.document_embeddings() if self.uses_embeddings else interfaces.hash_ids_to_vectors(corpus)

    def limits(self, codes: Sequence[Sequence[Code]]) -> tuple[int, int]:
        """Return (branching factor, maximum leaf size) for `update`. By default, they are inferred from `codes`."""
        return clustering.infer_tree_limits(codes)

    def update(self, corpus: Corpus, revision: Revision, seed: int) -> Iterable[Docid | Sequence[Docid]]:
        """Return a list of codes for each of `corpus.documents`, preserving `revision.codes` where possible.

        By default, a new document joins the nearest leaf under `points`, and a leaf that exceeds `limits` is split.
        For text docids and term sets, the default is `assign`, and the caller uses only the new documents' docids.
        """
        if self.docid_kind != "digits":
            return self.assign(corpus, seed)
        return interfaces.update_codes(self.points, self.limits(revision.earlier_docids.codes), corpus, revision, seed)
