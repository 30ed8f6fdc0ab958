"""Adds the option `lookahead` to the retrievers that decode along a trie."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import model_validator

from bmi_plugin import DocidTable, Ranker, Retriever, TrainingTask, option
from bmi_plugin.adapters import lookahead
from bmi_plugin.adapters.hf.retriever import Hf
from bmi_plugin.adapters.nci.retriever import Dsi, Nci
from bmi_plugin.adapters.probe.retriever import Probe
from bmi_plugin.data.docids import DocidKind

if TYPE_CHECKING:
    from bmi_plugin import Revision

_TrainingResult = tuple[Ranker, Any]  # each retriever has its own type of statistics


class LookaheadMixin(Retriever):
    """Wraps the rankers of the next base class. It does not affect their training."""

    lookahead: float = option(
        0.0, "weight of BM25 scores in beam search (PAG), usually 1; 0: purely generative", ge=0, le=100
    )

    @model_validator(mode="after")
    def _reject_length_penalty(self) -> Self:
        if self.lookahead and getattr(self, "length_penalty", 0):
            raise ValueError("lookahead requires length_penalty=0")
        return self

    def get_docid_kinds(self) -> frozenset[DocidKind]:
        return self.docid_kinds - {"terms"} if self.lookahead else self.docid_kinds  # term sets form no trie

    def fit(self, task: TrainingTask) -> _TrainingResult:
        return self._wrap_result(super().fit(task), task)  # type: ignore[safe-super]

    def adapt(self, ranker: Ranker, task: TrainingTask, revision: Revision) -> _TrainingResult:
        return self._wrap_result(super().adapt(self._unwrap_ranker(ranker), task, revision), task)

    def continue_training(self, ranker: Ranker, task: TrainingTask) -> _TrainingResult:
        return self._wrap_result(super().continue_training(self._unwrap_ranker(ranker), task), task)

    def load(self, directory: Path, docids: DocidTable) -> Ranker:
        model = super().load(directory, docids)  # type: ignore[safe-super]
        if not self.lookahead:
            return model
        return lookahead.add_lookahead(model, lookahead.load_word_index(directory, len(docids.doc_ids)), self.lookahead)

    def _wrap_result(self, result: _TrainingResult, task: TrainingTask) -> _TrainingResult:
        if not self.lookahead:
            return result
        model, statistics = result
        return lookahead.add_lookahead(model, lookahead.index_words(task.corpus), self.lookahead), statistics

    def _unwrap_ranker(self, ranker: Ranker) -> Ranker:
        return cast(lookahead.LookaheadRanker, ranker).model if self.lookahead else ranker


class LookaheadProbe(LookaheadMixin, Probe):
    __doc__ = Probe.__doc__


class LookaheadNci(LookaheadMixin, Nci):
    __doc__ = Nci.__doc__


class LookaheadDsi(LookaheadMixin, Dsi):
    __doc__ = Dsi.__doc__


class LookaheadHf(LookaheadMixin, Hf):
    __doc__ = Hf.__doc__
