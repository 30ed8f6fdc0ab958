"""The typed content of result.json. An alias is the stored key, where that differs from the field name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from bmi_plugin.data.docids import DocidKind
from bmi_plugin.runtime.truncation import Truncation

FORMAT_VERSION = 1
LEAK_COUNT_KEY = "{}_queries_worded_like_a_training_query"
"""The key in `RunResult.counts` for each held-out split."""
DROPPED_GENERATED_KEY = "generated_queries_dropped_as_held_out"
HeldOutSplit = Literal["dev", "test"]
Command = Literal["run", "index", "evaluate"]


class StoredModel(BaseModel):
    """A JSON object in a run directory. Keys that this release does not know are preserved."""

    model_config = ConfigDict(
        strict=True, extra="allow", validate_by_name=True, serialize_by_alias=True, defer_build=True
    )

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form: the fields that were set, under their stored keys."""
        return self.model_dump(exclude_unset=True)


class ComponentLabels(StoredModel):
    """Option strings such as `bmi(k=10)`. A component that the run does not use is None."""

    docid: str | None
    queries: str | None
    retriever: str


class Continuation(StoredModel):
    """The additional budget of one `run --continue-from`."""

    steps: int | None
    minutes: float | None
    first_step: int
    origin_hash: Annotated[str, Field(alias="from")]
    """A hash of the files of the run that was continued."""


class StoredSettings(ComponentLabels):
    """The settings of a run. The labels omit default options, and a setting that has no effect is None."""

    dataset: str
    split: HeldOutSplit
    beam: PositiveInt
    depth: PositiveInt
    measures: str
    seed: int | None
    index_encoder: str | None
    full_labels: Annotated[ComponentLabels, Field(alias="in_full")]
    """With every option, because defaults can change between releases."""
    steps: int | None
    minutes: float | None
    sample_seed: int | None
    train_dataset: str | None
    columns: str | None
    encoding: str | None
    max_docs: PositiveInt | None
    subset_seed: int | None
    encoder: str | None = None
    size: str | None = None
    preset: str | None = None
    updates: list[dict[str, JsonValue]] = []
    """The settings of each update so far."""
    early_stopping: PositiveInt | None = None
    continuations: list[Continuation] = []
    """`steps` and `minutes` are the budget before the first of these."""

    @model_validator(mode="after")
    def _validate_labels(self) -> Self:
        required_values = (self.queries, self.seed, self.full_labels.docid, self.full_labels.queries)
        if self.docid is not None and None in required_values:
            raise ValueError("docid is set, so queries, seed and their in_full entries must be set too")
        return self


class DataHashes(StoredModel):
    documents: str
    train: str
    dev: str
    test: str
    codes: str


class RelevanceRule(StoredModel):
    threshold: PositiveInt
    """The lowest relevant label."""
    self_matches: list[str]
    """The ids of queries that are documents too, and are excluded from their own rankings."""


class CodebookStatistics(StoredModel):
    size: PositiveInt
    used: NonNegativeInt
    perplexity: float


class TreeStatistics(StoredModel):
    """The fields of `DocidTable.shape`."""

    documents: PositiveInt
    codes: PositiveInt
    min_depth: int
    mean_depth: float
    max_depth: int
    root_branches: int
    largest_branch: int
    balance: float
    largest_leaf: int
    kind: DocidKind = "digits"
    collisions: int | None = None
    codebooks: list[CodebookStatistics] | None = None
    distinct_vectors: int | None = None
    largest_duplicate_group: int | None = None


class HardwareDescription(StoredModel):
    device: str
    precision: str
    name: str
    threads: int
    processes: int = 1


class StoredTruncation(StoredModel):
    text_group: Annotated[str, Field(alias="texts")]
    limit: str
    truncated_count: Annotated[int, Field(alias="cut")]
    total_count: Annotated[int, Field(alias="of")]

    @classmethod
    def from_truncation(cls, truncation: Truncation) -> Self:
        return cls.model_validate(truncation._asdict())

    def to_truncation(self) -> Truncation:
        return Truncation(self.text_group, self.limit, self.truncated_count, self.total_count)


class BottleneckPoint(StoredModel):
    """The information quantities, in bits, where T is a code's prefix."""

    prefix_length: Annotated[int, Field(alias="length")]
    rate: float
    """I(X;T)."""
    exact_distortion: Annotated[float, Field(alias="exact")]
    """I(X;Q|T), which a perfect decoder would reach."""
    distortion: float
    """The decoder's upper bound on I(X;Q|T)."""


class GroupMeasures(StoredModel):
    query_count: Annotated[int, Field(alias="queries")]
    measures: dict[str, float]


class UpdateSummary(StoredModel):
    document_counts: Annotated[dict[str, int], Field(alias="documents")]
    """By the reason of the change."""
    logged_query_count: Annotated[int, Field(alias="logged_queries")]
    skipped_counts: Annotated[dict[str, int], Field(alias="left_out")]
    measures_by_age: Annotated[dict[str, GroupMeasures], Field(alias="by_age")] = {}


class ReproductionSummary(StoredModel):
    original_path: Annotated[str, Field(alias="of")]
    differences: list[str]
    original_measures: Annotated[dict[str, float], Field(alias="measures")]


class JobIdentity(StoredModel):
    """The keys that decide whether an output directory belongs to a job."""

    format_version: Annotated[int, Field(alias="format")]
    command: Command
    settings: StoredSettings
    data_hash: Annotated[str | None, Field(alias="data")] = None
    """Unset until the dataset is read."""
    evaluated_run: Annotated[str | None, Field(alias="run")] = None


class Evaluation(StoredModel):
    measures: dict[str, float] = {}
    measures_by_exposure: Annotated[dict[str, GroupMeasures], Field(alias="by_exposure")] = {}
    is_at_chance: Annotated[bool, Field(alias="at_chance")] = False
    chance_recall: Annotated[float | None, Field(alias="chance_of_Rec@1")] = None
    nodes_scored: float = 0.0
    bottleneck: list[BottleneckPoint] = []
    error_depth_counts: Annotated[list[NonNegativeInt], Field(alias="departures")] = []
    """Entry i counts the queries whose top hit first differs from a relevant code at digit i. Entry 0 counts hits."""


class TrainingSummary(StoredModel):
    training: dict[str, Any] = {}
    """The statistics that `Retriever.fit` returned. Their keys depend on the retriever."""
    resumed_from_step: int = 0
    failure: str | None = None


class IndexDescription(StoredModel):
    tree: TreeStatistics | None
    sample_counts: Annotated[dict[str, int], Field(alias="samples")] = {}


class DataDescription(StoredModel):
    split_origins: Annotated[dict[str, str], Field(alias="splits")] = {}
    split_version: Annotated[int, Field(ge=1, le=2)]
    relevance: dict[str, RelevanceRule]
    counts: dict[str, int]
    hashes: DataHashes


class Costs(StoredModel):
    truncations: Annotated[list[StoredTruncation], Field(alias="cut")]
    seconds: dict[str, float]


class Environment(StoredModel):
    hardware: HardwareDescription
    versions: dict[str, str]


# pydantic orders fields from the last base class to the first, so result.json starts with the identity.
class RunResult(Environment, Costs, DataDescription, IndexDescription, TrainingSummary, Evaluation, JobIdentity):
    """The result of `run`, `index`, `evaluate` or `update`. Each base class is the section that one stage builds.

    docs/run-directory.md describes each key.
    """

    data_hash: Annotated[str, Field(alias="data")]
    update: UpdateSummary | None = None
    reproduction: Annotated[ReproductionSummary | None, Field(alias="repeats")] = None
    max_unknown: float | None = None
    input_hashes: Annotated[dict[str, str], Field(alias="inputs")] = {}
    model_hashes: Annotated[dict[str, str], Field(alias="models")] = {}
    checksums: dict[str, str] = {}
    history_checksum: str | None = None
    """Separate from `checksums`, which are equal for equal runs, because history.tsv contains elapsed times."""

    @classmethod
    def from_sections(cls, *sections: StoredModel) -> Self:
        """Combine the fields that are set in `sections`, which are instances of the base classes."""
        return cls(**{name: getattr(section, name) for section in sections for name in section.model_fields_set})

    @property
    def has_leak(self) -> bool:
        """Whether dev or test queries were trained on."""
        return any(self.counts.get(LEAK_COUNT_KEY.format(split)) for split in ("dev", "test"))

    @model_validator(mode="after")
    def _validate_required_keys(self) -> Self:
        if self.settings.docid is not None and self.tree is None:
            raise ValueError("settings.docid is set, so tree must be set too")
        required_keys = [f"relevance.{split}" for split in ("train", "dev", "test")]
        if self.command == "run":
            required_keys += ["samples", "training", "resumed_from_step"]
        if self.command == "run" and self.measures:
            required_keys += ["nodes_scored", "counts.documents", "seconds.train", "seconds.search"]
        stored = self.to_dict()
        for key in required_keys:
            outer_key, _, inner_key = key.partition(".")
            if outer_key not in stored or (inner_key and inner_key not in stored[outer_key]):
                raise ValueError(f"{key}: Field required")
        return self


class ExportOrigin(StoredModel):
    """Identifies the run that was exported."""

    data_hash: Annotated[str, Field(alias="data")]
    codes_hash: Annotated[str, Field(alias="codes")]
    settings: StoredSettings


class StoredExport(StoredModel):
    """The result of `export`. The required fields are the job's identity."""

    format_version: Annotated[int, Field(alias="format")]
    command: Literal["export"]
    settings: dict[str, JsonValue]
    origin: Annotated[ExportOrigin, Field(alias="from")]
    files: list[str] = []
    notes: list[str] = []
    checksums: dict[str, str] = {}
