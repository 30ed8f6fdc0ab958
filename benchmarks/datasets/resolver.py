"""Resolves the `--dataset` and `--train-dataset` names to a document source and train, dev and test splits."""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from bmi_plugin import BmiError
from bmi_plugin.benchmarks import datasets
from bmi_plugin.benchmarks.datasets.directory import open_directory
from bmi_plugin.benchmarks.datasets.reader import Reader
from bmi_plugin.benchmarks.datasets.records import DocumentSource, OpenedDataset, Query, Split
from bmi_plugin.benchmarks.settings import SAMPLE_DATASET
from bmi_plugin.errors import suggest_alternatives
from bmi_plugin.runtime.progress import ProgressReporter
from bmi_plugin.storage.files import expand_path

PAPER_DATASETS = ("nq320k", "marco-lite")
"""The keys of `paper.RECIPES`. That module is slow to import, so it is loaded only when one of them is read."""


class DatasetSource(NamedTuple):
    """A resolved dataset. No document has been read or downloaded yet."""

    documents: DocumentSource
    splits: dict[str, Split]
    reader: Reader
    training_documents: DocumentSource | None = None
    """The documents that the training judgments refer to, if they differ from `documents`."""


def resolve_dataset_name(name: str) -> str:
    """Return the absolute path if `name` is a directory, and otherwise `name` unchanged."""
    directory = expand_path(name)
    return str(directory.resolve()) if name and name != SAMPLE_DATASET and directory.is_dir() else name


def resolve_dataset(
    dataset: str,
    train_dataset: str | None = None,
    columns: str | None = None,
    encoding: str | None = None,
    is_version_1: bool = False,
    progress: ProgressReporter | None = None,
) -> DatasetSource:
    """Resolve `dataset`, taking the training split from `train_dataset` if set. Raise `BmiError` for an unknown name.

    `columns` and `encoding` are the values of those flags. `is_version_1` reproduces a run of split version 1: an id
    without qrels then resolves to its judged siblings, and only that version's label column names are recognized.
    """
    reader = Reader(columns, encoding, legacy_labels=is_version_1)
    open_dataset = partial(_open_dataset, reader, progress or ProgressReporter(), is_version_1)
    documents, splits, custom_split = open_dataset(resolve_dataset_name(dataset))
    if custom_split is not None:
        splits["test"] = custom_split
    elif "test" not in splits and "dev" in splits:
        # As in MS MARCO and Natural Questions, whose test labels are not public. Dev is then split off from train.
        splits["test"] = splits.pop("dev")
    if train_dataset is None:
        return DatasetSource(documents, splits, reader)

    training = open_dataset(resolve_dataset_name(train_dataset), split_by_hash=False)
    # An id that has judgments selects those judgments, even if it is a dev or test split.
    named_splits = (split for split in training.splits.values() if split.name == train_dataset)
    train_split = training.custom_split or next(named_splits, training.splits.get("train"))
    if train_split is None:
        raise BmiError(f"The training dataset {train_dataset!r} has no judged training queries.")
    training_documents = None if _is_same_source(documents, training.documents) else training.documents
    return DatasetSource(documents, splits | {"train": train_split}, reader, training_documents)


def _is_directory_name(name: str) -> bool:
    return name == SAMPLE_DATASET or Path(name).is_absolute()


def _open_dataset(
    reader: Reader, progress: ProgressReporter, allow_unjudged: bool, name: str, split_by_hash: bool = True
) -> OpenedDataset:
    if _is_directory_name(name):
        directory = Path(__file__).parents[1] / SAMPLE_DATASET if name == SAMPLE_DATASET else Path(name)
        if directory.is_dir():
            return open_directory(directory, name, reader, split_by_hash)
    elif name.lower() in PAPER_DATASETS:
        return _open_paper_dataset(name.lower(), reader, progress)
    elif dataset := datasets.open_registered_dataset(name, reader, allow_unjudged):
        return dataset
    raise _build_unknown_dataset_error(name)


def _open_paper_dataset(name: str, reader: Reader, progress: ProgressReporter) -> OpenedDataset:
    """The dataset is built when its documents or queries are first read."""

    @cache
    def build_and_open() -> OpenedDataset:
        return open_directory(datasets.build_paper_dataset(name, progress), name, reader)

    def read_queries(split: str) -> list[Query]:
        return build_and_open().splits[split].read()

    splits = {split: Split(f"{name}/{split}", partial(read_queries, split), is_log=True) for split in ("train", "test")}
    documents = DocumentSource(
        name, lambda: build_and_open().documents.read(), lambda column: build_and_open().documents.read_column(column)
    )
    return OpenedDataset(documents, splits)


def _is_same_source(first: DocumentSource, second: DocumentSource) -> bool:
    if any(_is_directory_name(name) or name in PAPER_DATASETS for name in (first.name, second.name)):
        return first.name == second.name
    return datasets.has_same_documents(first.name, second.name)


def _build_unknown_dataset_error(name: str) -> BmiError:
    path = expand_path(name)
    if path.is_file():
        return BmiError(f"The dataset {name!r} is a file. Specify the directory that contains a file such as docs.csv.")
    candidates = [str(sibling) for sibling in path.parent.glob("*") if sibling.is_dir()]
    if not (path.is_absolute() or name.startswith(".")):
        candidates = [SAMPLE_DATASET, *PAPER_DATASETS, *candidates, *datasets.list_dataset_ids()]
    return BmiError(
        f"The dataset {name!r} is neither a directory nor an ir_datasets id.{suggest_alternatives(name, candidates)}"
    )
