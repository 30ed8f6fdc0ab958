"""Validates a run's settings and builds the components that they name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from bmi_plugin import BmiError, Budget, QuerySource, Retriever, Strategy, modeling
from bmi_plugin.benchmarks.results.schema import StoredSettings
from bmi_plugin.benchmarks.settings import SAMPLE_DATASET, BudgetSettings, Settings
from bmi_plugin.data.docids import KIND_DESCRIPTIONS
from bmi_plugin.discovery.hookspecs import Preset
from bmi_plugin.discovery.presets import specialize_preset
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.interfaces.component import Component
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.hub import DEFAULT_ENCODER
from bmi_plugin.option_syntax import format_call, parse_call, split_list
from bmi_plugin.options import drop_none_values

_FALLBACK_SOURCES = "real,passages,generated"  # `real` is empty until an update adds a query log


def get_sample_seed(settings: Settings | StoredSettings) -> int:
    """Return the seed of the query sources: `sample_seed`, or else `seed`."""
    return (settings.seed or 0) if settings.sample_seed is None else settings.sample_seed


def _resolve_preset(name: str | None, dataset: object) -> Preset:
    preset = get_registry().get_preset(name)
    return specialize_preset(preset, str(dataset or preset.get("settings", {}).get("dataset", SAMPLE_DATASET)))


@dataclass(frozen=True)
class Plan:
    """The validated settings of one run, with its strategy, query sources and retriever."""

    settings: Settings
    strategy: Strategy
    sources: Sequence[QuerySource]
    retriever: Retriever

    @classmethod
    def from_settings(cls, values: Mapping[str, Any], command: str) -> Self:
        """Validate the settings `values` and build their components. No model is loaded.

        Raises `BmiError`, which names `command`, for an invalid setting.
        """
        registry = get_registry()
        values = drop_none_values(values)
        preset = _resolve_preset(values.get("preset"), values.get("dataset"))
        defaults = dict(preset.get("settings", {}))
        if values.keys() & BudgetSettings.model_fields:  # `minutes` overrides a preset's `steps`, and vice versa
            defaults |= dict.fromkeys(BudgetSettings.model_fields)
        settings = Settings.build(defaults | values, command)
        sources = [registry.sources.build_component(label, preset) for label in split_list(settings.queries)]
        if not sources or len(set(map(str, sources))) < len(sources):
            raise BmiError(f"queries={settings.queries!r}: name at least one source, and each only once.")
        overrides: dict[str, str | None] = {} if settings.encoder is None else {"encoder": settings.encoder}
        if settings.size is not None:
            size, options = parse_call(settings.size)
            overrides |= {"size": size.lower(), **options}
        retriever = registry.retrievers.build_component(settings.retriever, preset, **overrides)
        return cls(settings, registry.strategies.build_component(settings.docid, preset), sources, retriever)

    @classmethod
    def from_stored_settings(cls, stored: StoredSettings, command: str, overrides: Mapping[str, Any]) -> Self:
        """Rebuild the plan of a stored run, with `overrides`. This is the inverse of `describe`."""
        # The full labels already include the effects of `preset`, `encoder` and `size`.
        values = stored.model_dump(include=Settings.model_fields.keys() - {"preset", "encoder", "size"})
        return cls.from_settings(values | stored.full_labels.to_dict() | dict(overrides), command)

    def use_fallback_sources(self) -> Self:
        """Return the plan for a dataset without queries. Sources that the user or a preset specified are kept."""
        if "queries" in self.settings.model_fields_set:
            return self
        preset = _resolve_preset(self.settings.preset, self.settings.dataset)
        sources = [get_registry().sources.build_component(label, preset) for label in split_list(_FALLBACK_SOURCES)]
        return replace(self, sources=sources)

    @property
    def budget(self) -> Budget:
        return Budget(self.settings.steps, self.settings.minutes, self.settings.early_stopping)

    @property
    def uses_samples(self) -> bool:
        return self.retriever.uses_docids or self.retriever.is_trained

    @property
    def uses_index_encoder(self) -> bool:
        return self.retriever.uses_docids and self.strategy.uses_embeddings

    @property
    def document_columns(self) -> tuple[str, ...]:
        return self.strategy.document_columns if self.retriever.uses_docids else ()

    @property
    def is_docid_kind_supported(self) -> bool:
        return not self.retriever.uses_docids or self.strategy.docid_kind in self.retriever.get_docid_kinds()

    def describe_unsupported_kind(self) -> str:
        """Return why the retriever cannot decode the strategy's docids."""
        kind = self.strategy.docid_kind
        reason = ", which require order-invariant decoding" if kind == "terms" else ""
        label = self.retriever if kind in self.retriever.docid_kinds else self.retriever.name  # an option is the cause
        return f"{label} cannot decode the {KIND_DESCRIPTIONS[kind]} of {self.strategy}{reason}."

    def check_docid_kind(self) -> None:
        """Raise `BmiError`, which names the alternatives, if the retriever cannot decode the strategy's docids."""
        if not self.is_docid_kind_supported:
            classes, kind = get_registry().retrievers.classes.values(), self.strategy.docid_kind
            names = [other.name for other in classes if other.uses_docids and kind in other.docid_kinds]
            alternative = f"--retriever {' or '.join(names)}, or " if names else ""
            raise BmiError(f"{self.describe_unsupported_kind()} Use {alternative}another --docid.")

    def get_components(self) -> dict[str, Sequence[Component]]:
        """Return the components that affect the result, by the setting that names them."""
        return {
            "docid": [self.strategy] if self.retriever.uses_docids else [],
            "queries": self.sources if self.uses_samples else [],
            "retriever": [self.retriever],
        }

    def get_active_components(self, is_training: bool) -> dict[str, Sequence[Component]]:
        """Return the components that are called. Without training, only a strategy that uses samples calls sources."""
        components = self.get_components()
        if is_training:
            return components
        return {"docid": components["docid"], "queries": components["queries"] if self.strategy.uses_samples else []}

    def get_name_parts(self) -> list[str]:
        """Return the parts of the default directory name: the dataset, the strategy and the retriever."""
        return [Path(self.settings.dataset).name, *map(str, self.get_components()["docid"]), self.retriever.name]

    def describe(self) -> dict[str, Any]:
        """Return `StoredSettings` as a dictionary: canonical labels, and every option under `in_full`.

        A setting that has no effect is None, so that plans that do the same work have equal descriptions.
        """
        description = self.settings.model_dump(exclude={"max_unknown"})
        if not self.uses_index_encoder:
            description.update(index_encoder=None)
        if not self.uses_samples:
            description.update(seed=None, sample_seed=None)
        if not self.retriever.is_trained:
            description.update(steps=None, minutes=None)
        if not (self.retriever.is_trained and self.settings.early_stopping):
            del description["early_stopping"]  # so that the hashes equal those of releases without this setting
        description["in_full"] = {}
        for setting, components in self.get_components().items():
            full_labels = [format_call(component.name, component.model_dump()) for component in components]
            description[setting] = ",".join(map(str, components)) or None
            description["in_full"][setting] = ",".join(full_labels) or None
        return description


def check_early_stopping(plans: Sequence[Plan], dev_query_count: int) -> None:
    """Raise `BmiError` if one of `plans` stops early, but their dataset has no dev queries."""
    for plan in plans:
        if plan.settings.early_stopping and plan.retriever.is_trained and not dev_query_count:
            raise BmiError(f"--early-stopping requires dev queries, but {plan.settings.dataset} has none.")


def check_components(plans: Sequence[Plan], is_training: bool = True) -> None:
    """Raise `BmiError` for a model or file that would fail later. Each distinct component is checked once."""
    # The default index encoder is not downloaded until a strategy uses it.
    for name in dict.fromkeys(plan.settings.index_encoder for plan in plans if plan.uses_index_encoder):
        if name != DEFAULT_ENCODER:
            modeling.TextEncoder(EncoderSpec.resolve(name))
    groups = [group for plan in plans for group in plan.get_active_components(is_training).values()]
    for component in {repr(component): component for group in groups for component in group}.values():
        component.check()
