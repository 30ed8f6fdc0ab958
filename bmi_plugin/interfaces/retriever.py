"""The plugin interface for retrievers, and for the rankers that they train."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from bmi_plugin.data.docids import DocidKind, DocidTable
from bmi_plugin.errors import BmiError
from bmi_plugin.interfaces.component import Component
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.training.budget import Budget

if TYPE_CHECKING:
    from bmi_plugin.interfaces.corpus import Corpus
    from bmi_plugin.interfaces.revision import Revision
    from bmi_plugin.training.checkpoints import CheckpointStore


class Rankings(NamedTuple):
    """The result of `Ranker.rank`."""

    hits: list[list[tuple[int, float]]]
    """For each query, (document row, score) pairs with distinct rows, sorted by descending score."""
    nodes_scored: int = 0
    """The number of trie nodes that were scored, summed over the queries."""


class Ranker(ABC):
    """A trained retriever. A subclass implements `rank` and `save`."""

    @abstractmethod
    def rank(self, queries: Sequence[str], beam: int, depth: int) -> Rankings:
        """Return at most `depth` hits for each of `queries`. `beam` is the beam size, if the ranker decodes docids."""

    @abstractmethod
    def save(self, directory: Path) -> None:
        """Write the files that `Retriever.load` reads into the existing `directory`. Do not use pickle."""

    def get_tokenizer(self) -> Any:
        """Return the transformers tokenizer of queries, or None. `search` rejects a query of mostly unknown tokens."""
        return None


class GenerativeRanker(Ranker):
    """A ranker that assigns probabilities to codes, which enables the bottleneck curve."""

    @abstractmethod
    def digit_log_probs(self, queries: Sequence[str], codes: Sequence[int]) -> Sequence[Sequence[float]]:
        """Return ln p(digit | query, prefix) for each digit of `codes[i]`, given `queries[i]`.

        `codes` holds indexes into the list of all codes in document order. The probabilities of the digits that can
        follow a prefix must sum to 1. Trailing digits that have no alternative may be omitted.
        """


@dataclass(frozen=True)
class TrainingTask:
    """The input of `Retriever.fit`, `Retriever.adapt` and `Retriever.continue_training`."""

    corpus: Corpus
    docids: DocidTable
    seed: int = 0
    budget: Budget = Budget()  # noqa: RUF009 (a named tuple is immutable)
    monitor: Callable[[Ranker], float | None] = lambda ranker: None
    """Returns a ranker's dev Rec@1, or None if there are no dev queries. It does not expose the queries."""
    checkpoints: CheckpointStore | None = None
    """The store in which training loops save their state, so that an interrupted run can resume."""
    first_step: int = 0
    """In `Retriever.continue_training`, the number of steps already taken. `budget` excludes them."""

    @property
    def context(self) -> RunContext:
        """The execution state of the current command."""
        return self.corpus.context


class Retriever(Component):
    """A method that trains a `Ranker` from samples and docids. A subclass implements `fit` and `load`."""

    uses_docids: ClassVar[bool] = True
    """False for a baseline such as BM25. No strategy runs, and each code is the document's row."""
    docid_kinds: ClassVar[frozenset[DocidKind]] = frozenset({"digits", "text"})
    """The kinds of docid that `fit` accepts. The integer codes of text docids form a trie of words, like any codes."""
    is_trained: ClassVar[bool] = True
    """False if the ranker is independent of the samples, the seed and the budget, so that `compare` runs it once."""

    def get_docid_kinds(self) -> frozenset[DocidKind]:
        """Return the subset of `docid_kinds` that `fit` accepts under the current options. By default, all of them."""
        return self.docid_kinds

    def default_steps(self, samples: int) -> int | None:
        """Return the step count for `samples` training samples when there is no budget, or None if it has no default.

        Without a budget, `compare` gives every run the largest default.
        """
        return None

    @abstractmethod
    def fit(self, task: TrainingTask) -> tuple[Ranker, Mapping[str, Any]]:
        """Train on `task`. Return the ranker, and JSON statistics for result.json, such as `steps`.

        `compare --minutes` computes the common step count from the statistic `step_seconds`.
        """

    @abstractmethod
    def load(self, directory: Path, docids: DocidTable) -> Ranker:
        """Return the ranker that `Ranker.save` wrote into `directory`. `docids` is the table that it was trained on."""

    def adapt(self, ranker: Ranker, task: TrainingTask, revision: Revision) -> tuple[Ranker, Mapping[str, Any]]:
        """Continue training `ranker` on `task`, whose corpus has changed by `revision`.

        The return value is the same as for `fit`. By default, it trains from scratch.
        """
        return self.fit(task)

    def continue_training(self, ranker: Ranker, task: TrainingTask) -> tuple[Ranker, Mapping[str, Any]]:
        """Train the loaded `ranker` for the additional `task.budget`. By default, this is not supported.

        The return value is the same as for `fit`. The caller adds `task.first_step` to `steps` and `best_step`.
        """
        raise BmiError(f"{self.name} does not implement continue_training.")
