"""Upgrades the result.json of a previous release in memory. The file is never changed."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from bmi_plugin.adapters.lookahead.retrievers import LookaheadDsi, LookaheadNci, LookaheadProbe
from bmi_plugin.benchmarks.datasets.records import DEFAULT_RELEVANCE
from bmi_plugin.benchmarks.results.schema import StoredSettings
from bmi_plugin.interfaces.component import Component
from bmi_plugin.option_syntax import format_call, parse_call, split_list
from bmi_plugin.sources.extracted import Passages
from bmi_plugin.strategies.distributional import BmiKl, BmiMulti

_OPTIONAL_SETTINGS = (
    *("steps", "minutes", "sample_seed", "train_dataset"),
    *("columns", "encoding", "max_docs", "subset_seed"),
)
_PROBE_OPTIONS = {"resample": False, "tune_lexical": False}
_SEQ2SEQ_OPTIONS = _PROBE_OPTIONS | {
    "ranking": False,
    "synthetic_share": 0,
    "init": "random",
    "digit_rate": None,
    "embedding_rate": None,
    "decay": 1,
    "keep_best": False,
}
_ADDED_OPTIONS: dict[str, dict[type[Component], Mapping[str, Any]]] = {
    "docid": {BmiKl: {"neighbors": 0}, BmiMulti: {"neighbors": 0}},
    "queries": {Passages: {"cover_above": None}},
    "retriever": {LookaheadProbe: _PROBE_OPTIONS, LookaheadNci: _SEQ2SEQ_OPTIONS, LookaheadDsi: _SEQ2SEQ_OPTIONS},
}
"""By setting and component: the options that later releases added, with the values that give the earlier behavior."""


def add_missing_options(settings: StoredSettings) -> None:
    """Complete the labels of the components that a run stored before they had all of today's options."""
    for setting, options_by_class in _ADDED_OPTIONS.items():
        labels, full_labels = (split_list(getattr(owner, setting) or "") for owner in (settings, settings.full_labels))
        for index, (name, options) in enumerate(map(parse_call, full_labels)):
            for component_class, added_options in options_by_class.items():
                if name == component_class.name and added_options.keys() - options.keys():
                    component = component_class.build({**added_options, **options}, name)
                    labels[index : index + 1], full_labels[index] = (
                        [str(component)],
                        format_call(name, component.model_dump()),
                    )
                    setattr(settings, setting, ",".join(labels))
                    setattr(settings.full_labels, setting, ",".join(full_labels))


def add_missing_keys(result: dict[str, Any]) -> None:
    """Add the keys that later releases introduced. An absent setting is one that was not set."""
    for name in _OPTIONAL_SETTINGS:
        result["settings"].setdefault(name, None)
    result.setdefault("cut", [])
    result.setdefault("split_version", 1)
    result.setdefault("relevance", {split: deepcopy(DEFAULT_RELEVANCE) for split in ("train", "dev", "test")})
