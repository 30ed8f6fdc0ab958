"""The settings of each command. A field is both a command-line flag and a keyword argument of the Python API."""

from collections.abc import Collection, Mapping
from pathlib import Path
from shutil import which
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from bmi_plugin import BmiError, limits, option
from bmi_plugin.errors import suggest_alternatives
from bmi_plugin.interfaces.component import Component
from bmi_plugin.modeling.hub import DEFAULT_ENCODER
from bmi_plugin.option_syntax import format_call, split_list
from bmi_plugin.options import Options

SAMPLE_DATASET = "sample"
MAX_UNKNOWN = 0.15
SAMPLE_CAVEAT = "The sample is model-written and tiny. It shows that the tool works, not which method is best."
_SEARCH_STAGES = ("search", "query")
_DEFAULT_STAGES = (*_SEARCH_STAGES, "training", "hf", "embedding", "generation", "clustering", "probe", "commands")
_SPEED_STAGES = (*_DEFAULT_STAGES, "learning", "scale")


def _format_python_value(value: Any) -> Any:
    """Convert a path, a list or a component from a Python caller to its command-line form."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, Path | Component) else value


class SearchSettings(Options):
    """The settings of `evaluate`, which are also settings of a run."""

    split: Literal["dev", "test"] = option("test", "the split to evaluate")
    beam: int = option(100, "the beam width", ge=1, le=limits.MAX_BEAM)
    depth: int = option(100, "the number of documents to rank for each query", ge=1, le=limits.MAX_DEPTH)
    measures: str = option("", "additional measures, such as nDCG@10,R@20")

    @field_validator("*", mode="before")
    @classmethod
    def _format_values(cls, value: Any) -> Any:
        return _format_python_value(value)


class BudgetSettings(Options):
    """The training budget. Without one, the retriever derives it from the collection size."""

    minutes: float | None = option(None, "the maximum training time", gt=0)
    steps: int | None = option(None, "the number of training steps; unlike --minutes, it is reproducible", ge=0)

    @model_validator(mode="after")
    def _validate_single_budget(self) -> Self:
        if self.minutes is not None and self.steps is not None:
            raise ValueError("specify minutes or steps, not both")
        return self


class FileSettings(Options):
    """The settings for parsing a user's tables."""

    columns: str | None = option(None, "custom column names, as in id=sku,text=body")
    encoding: str | None = option(None, "the encoding of text files, such as cp1252; by default, UTF-8")

    @field_validator("columns", mode="before")
    @classmethod
    def _format_columns(cls, value: Any) -> Any:
        return format_call("", value)[1:-1] if isinstance(value, Mapping) else value

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("no such text encoding. Try utf-8, utf-16, cp1252 or shift_jis") from None
        return name


class Settings(BudgetSettings, SearchSettings, FileSettings):
    """The settings of `run`. `model_fields_set` has those that a user or a preset specified."""

    docid: str = option("bmi", "the docid strategy, such as hkm or bmi(k=10)")
    dataset: str = option(SAMPLE_DATASET, "a directory, an ir_datasets id, nq320k or marco-lite")
    train_dataset: str | None = option(None, "another dataset that provides the training queries")
    max_docs: int | None = option(None, "use a subset of this many documents, and their queries", ge=1)
    subset_seed: int | None = option(None, "the seed that selects the document subset", ge=0, lt=2**32)
    queries: str = option("real,passages", "the query sources; a dataset without queries also uses generated")
    index_encoder: str = option(DEFAULT_ENCODER, "the embedding model of the docid strategy")
    retriever: str = option("nci", "the retriever, such as probe or nci(size=base)")
    encoder: str | None = option(None, "the retriever's encoder")
    size: str | None = option(None, "the retriever's size, such as base or small(layers=2)")
    early_stopping: int | None = option(None, "stop after this many evaluations without a new best dev recall", ge=1)
    seed: int = option(0, "the seed for samples, codes and training", ge=0, lt=2**32)
    sample_seed: int | None = option(None, "a separate seed for the samples", ge=0, lt=2**32)
    preset: str | None = option(None, "best for the highest recall, or paper for the published recipe")
    max_unknown: float = option(MAX_UNKNOWN, "the maximum fraction of text mapped to unknown tokens", ge=0, le=1)

    @model_validator(mode="after")
    def _validate_subset_seed(self) -> Self:
        if self.subset_seed is not None and self.max_docs is None:
            raise ValueError("subset_seed needs max_docs")
        return self


class ExportSettings(Options):
    """The settings of `export`."""

    format: str = option("bmi", "the target code base, such as nci or ripor(bits=10)")
    split: Literal["dev", "test"] = option("test", "the split for the evaluation file")
    queries: str | None = option(None, "the query sources for the training files; by default, the run's")


class CoverageSettings(Options):
    """The tokenizer coverage limit of the commands that pass new text to a trained run."""

    max_unknown: float | None = option(
        None, "the maximum fraction of text mapped to unknown tokens; by default, the run's", ge=0, le=1
    )


class UpdateSettings(BudgetSettings, FileSettings, CoverageSettings):
    """The settings of `update`."""

    margin: float = option(
        0.1, "the relative decrease in distance at which new queries move a document to another branch", ge=0, lt=1
    )
    encoder: str | None = option(None, "the new location of the retriever's encoder, if it has moved")
    index_encoder: str | None = option(None, "the new location of the index encoder, if it has moved")
    generator: str | None = option(None, "the new location of the query generator, if it has moved")

    @field_validator("encoder", "index_encoder", "generator", mode="before")
    @classmethod
    def _format_path(cls, value: Any) -> Any:
        return _format_python_value(value)


class ReportSettings(Options):
    """The settings of `report`, which `compare` and `sweep` also accept."""

    baseline: str | None = option(None, "the strategy, retriever, size or index encoder to test the others against")
    by: str = option("Rec@1", "the measure for significance tests")
    cost: Literal["search", "train", "size", "nodes"] = option("search", "the cost axis of the Pareto frontier")
    title: str = option("Docid strategies compared", "the report's heading")

    def check_measure(self, measure_names: Collection[str]) -> None:
        """Raise `BmiError` unless `by` is one of `measure_names`."""
        if self.by not in measure_names:
            suggestion = suggest_alternatives(self.by, measure_names)
            raise BmiError(f"by={self.by!r} is not measured: see --measures.{suggestion}")


class SpeedSettings(Options):
    """The settings of `speed`."""

    stages: str | None = option(None, f"any of {', '.join(_SPEED_STAGES)}; by default, all except the last two")
    large: bool = option(False, "add the large inputs, which take about half an hour on two cores")
    dataset: str | None = option(None, "real collections, with pretrained models; by default, synthetic inputs")
    size: Literal["tiny", "mini", "small", "base"] = option("small", "the size of the T5 model")
    pecos: str | None = option(None, "a Python interpreter with libpecos, the peer of probe")

    @field_validator("stages", "dataset", "pecos", mode="before")
    @classmethod
    def _format_values(cls, value: Any) -> Any:
        return _format_python_value(value)

    def get_stages(self, has_run: bool) -> list[str]:
        """Return the stages to run. Raise `BmiError` for an unknown stage or a missing prerequisite."""
        default_names = _SEARCH_STAGES if has_run else _DEFAULT_STAGES
        names = list(default_names) if self.stages is None else split_list(self.stages.lower())
        for name in names or [""]:
            if name not in _SPEED_STAGES:
                raise BmiError(f"speed: there is no stage {name!r}.{suggest_alternatives(name, _SPEED_STAGES)}")
        if "learning" in names and self.dataset is None:
            raise BmiError("speed: the stage learning requires real queries. Pass --dataset.")
        if self.pecos is not None and not which(self.pecos):
            raise BmiError(f"speed: pecos={self.pecos!r} is not an executable. Pass a Python that has libpecos.")
        return list(dict.fromkeys(names))
