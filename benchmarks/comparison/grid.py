"""A comparison's settings, from flags or a TOML file, expanded into a plan for each grid run."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from os.path import isdir
from pathlib import Path
from typing import Any, Self

from bmi_plugin import BmiError
from bmi_plugin.benchmarks.pipeline.plan import Plan
from bmi_plugin.benchmarks.settings import ReportSettings, Settings
from bmi_plugin.discovery.registry import get_registry
from bmi_plugin.errors import suggest_alternatives
from bmi_plugin.option_syntax import parse_call, split_list
from bmi_plugin.options import drop_none_values
from bmi_plugin.storage.files import expand_path

AXES = ("dataset", "queries", "index_encoder", "retriever", "size", "encoder", "docid")
"""The settings that take several values. Runs are nested in this order, so that consecutive runs share stages."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "compare": {"seeds": 3, "sample_seed": 0},
    "sweep": {"seeds": 1, "sample_seed": 0, "title": "Rate, distortion and capacity"},
}
RUN_SETTINGS = [name for name in Settings.model_fields if name != "seed"]
EXPERIMENTS = Path(__file__).parent.parent / "experiments"
_RETRIEVER_OPTIONS = ("size", "encoder")
_MAX_RUN_COUNT = 10_000


@dataclass(frozen=True)
class Grid:
    """The plans and the report settings of a comparison."""

    plans: dict[str, list[Plan]]
    """Keyed by dataset. Plans can be equivalent: BM25, for example, ignores the strategy."""
    report: ReportSettings
    skipped_pairings: Sequence[str] = ()
    """A message for each strategy and retriever that are omitted, because only other retrievers decode its docids."""

    @classmethod
    def from_settings(cls, file: Path | str | None, flags: Mapping[str, Any]) -> Self:
        """Build a grid from the TOML `file` and the `flags` that override it, without loading data or models.

        Raises BmiError if a setting, component name or option is invalid, or if no retriever can decode a strategy.
        """
        flags = drop_none_values(flags)
        file_settings = {} if file is None else read_grid_file(file)
        preset = get_registry().get_preset((file_settings | flags).get("preset"))
        settings = {
            name: preset.get("settings", {}).get(name, value) for name, value in get_grid_defaults("compare").items()
        } | file_settings
        if "steps" in flags or "minutes" in flags:
            settings |= {"steps": None, "minutes": None}
        settings |= flags
        valid_names = [*RUN_SETTINGS, "seeds", *ReportSettings.model_fields]
        for name in settings:
            if name not in valid_names:
                raise BmiError(f"compare has no setting {name!r}.{suggest_alternatives(name, valid_names)}")
        report = ReportSettings.build(
            {name: settings.pop(name) for name in ReportSettings.model_fields if name in settings}, "compare"
        )
        axes = {name: parse_axis_values(name, settings.pop(name, None)) for name in AXES} | {
            "seed": _parse_seeds(settings.pop("seeds"))
        }
        validate_run_count(prod(map(len, axes.values())))
        all_plans = [Plan.from_settings(settings | combination, "compare") for combination in _expand_axes(axes)]
        decoded_kinds = {
            kind for plan in all_plans if plan.retriever.uses_docids for kind in plan.retriever.get_docid_kinds()
        }
        plans: dict[str, list[Plan]] = {}
        skipped_pairings: dict[str, None] = {}
        for plan in all_plans:
            if plan.strategy.docid_kind not in decoded_kinds:
                plan.check_docid_kind()
            if plan.is_docid_kind_supported:
                plans.setdefault(plan.settings.dataset, []).append(plan)
            else:
                skipped_pairings[f"Skipped: {plan.describe_unsupported_kind()}"] = None
        return cls(plans, report, list(skipped_pairings))


def get_grid_defaults(command: str) -> dict[str, Any]:
    """Return the default settings of `compare` or `sweep`."""
    return {**get_registry().get_defaults(command), **_DEFAULTS[command]}


def validate_run_count(run_count: int) -> None:
    """Raise BmiError if `run_count` exceeds the size limit of a grid."""
    if run_count > _MAX_RUN_COUNT:
        raise BmiError(f"This grid has {run_count:,} runs. The limit is {_MAX_RUN_COUNT:,}.")


def list_experiments() -> list[str]:
    """Return the sorted names of the packaged experiments."""
    return sorted(path.stem for path in EXPERIMENTS.glob("*.toml"))


def read_grid_file(file: Path | str) -> dict[str, Any]:
    """Return the settings in `file`, a TOML path or an experiment name. Raises BmiError if it is invalid."""
    path = expand_path(file)
    if not path.is_file():
        if str(file).removesuffix(".toml") not in list_experiments():
            valid_names = [*list_experiments(), *map(str, path.parent.glob("*.toml"))]
            raise BmiError(
                f"{str(file)!r} is neither a file nor a packaged experiment."
                f"{suggest_alternatives(str(file), valid_names)}"
            )
        path = EXPERIMENTS / path.with_suffix(".toml")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise BmiError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise BmiError(f"{path} is not valid TOML: {error}.") from None
    if not table:
        raise BmiError(f"{path} contains no settings.")
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise BmiError(f"{path} defines a setting twice: keys ignore case, and - is equivalent to _.")
    for key, value in settings.items():
        if isinstance(value, dict):
            raise BmiError(f"{path}: {key} is a table. Write each setting at the top level, as in docid = [...].")
    return settings


def parse_axis_values(axis: str, value: Any) -> Sequence[Any]:
    """Split `value` into the values of `axis`. Returns [None] if it is None, and raises BmiError if it is empty."""
    if value is None:
        return [None]
    values: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        # A comma also joins the query sources of one run, and can occur in a directory name.
        is_directory = isinstance(item, str) and "," in item and isdir(expand_path(item))  # noqa: PTH112
        is_single_value = not isinstance(item, str) or axis == "queries" or is_directory
        values += [item] if is_single_value else split_list(item)
    if not values:
        raise BmiError(f"compare: {axis} needs at least one value.")
    return values


def _parse_seeds(value: Any) -> Sequence[Any]:
    """Return the seeds in `value`: an explicit list, or a count n for the seeds 0 to n - 1."""
    if isinstance(value, list | tuple | range) or "," in str(value):
        return parse_axis_values("seeds", list(value) if isinstance(value, range) else value)
    if not re.fullmatch("[0-9]{1,9}", str(value)) or not 1 <= int(value) <= _MAX_RUN_COUNT:
        raise BmiError(
            f"compare: seeds={value!r:.60}: give a count from 1 to {_MAX_RUN_COUNT:,}, or a list such as 4,7."
        )
    return range(int(value))


def _expand_axes(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Yield each combination of `axes`, with size and encoder unset for retrievers that lack the option."""
    fields_by_retriever = {
        str(text): get_registry().retrievers.get_class(parse_call(str(text))[0]).model_fields
        for text in axes["retriever"]
    }
    for name in _RETRIEVER_OPTIONS:
        if axes[name] != [None] and not any(name in fields for fields in fields_by_retriever.values()):
            raise BmiError(f"compare: {name} is given, but none of {', '.join(fields_by_retriever)} has one.")
    for values in product(*axes.values()):
        combination = dict(zip(axes, values, strict=True))
        yield combination | {
            name: None for name in _RETRIEVER_OPTIONS if name not in fields_by_retriever[str(combination["retriever"])]
        }
