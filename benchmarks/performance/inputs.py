"""Provides the collections, models and codes for the benchmarks. Each is created when a stage first requests it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bmi_plugin import DocidTable
from bmi_plugin.adapters.hf.retriever import Hf
from bmi_plugin.adapters.nci.config import MODEL_SIZES
from bmi_plugin.benchmarks import pipeline
from bmi_plugin.benchmarks.datasets.collection import read_collection, sample_evenly
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset
from bmi_plugin.benchmarks.performance.synthetic import DOCUMENT_TABLE, QUERY_TABLE, WORDS, write_collection
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.benchmarks.settings import SpeedSettings
from bmi_plugin.clustering.hierarchical import hierarchical_kmeans
from bmi_plugin.modeling.hub import DEFAULT_ENCODER
from bmi_plugin.modeling.loading import silence_transformers
from bmi_plugin.option_syntax import split_list
from bmi_plugin.readers.tables import read_records
from bmi_plugin.runtime.context import RunContext
from bmi_plugin.runtime.device import use_seed
from bmi_plugin.sources.generated import Generated

_DOCUMENT_COUNT = 2000
_PRETRAINED_MODELS = {"minilm": DEFAULT_ENCODER, "flan": Generated().model, "t5": Hf().model} | {
    name: size.encoder for name, size in MODEL_SIZES.items()
}
_SPECIAL_TOKENS: dict[str, Any] = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_BERT_CONFIGS = {
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536},
    "tiny-bert": {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64},
}


class Dataset(NamedTuple):
    label: str
    name: str
    """The value of `--dataset`."""


class _Texts(TypedDict):
    queries: list[str]
    documents: list[str]


@dataclass
class Inputs:
    """The inputs of one `speed` command. They are files in a temporary directory, so that workers can read them."""

    settings: SpeedSettings
    run: Run | None
    temporary_directory: Path

    def iterate_datasets(self) -> Iterator[Dataset]:
        """Yield the datasets that the settings name, or else synthetic ones."""
        if self.settings.dataset is not None:
            yield from (Dataset(Path(name).name, name) for name in split_list(self.settings.dataset))
            return
        for document_count in (_DOCUMENT_COUNT, 10 * _DOCUMENT_COUNT) if self.settings.large else (_DOCUMENT_COUNT,):
            if not (directory := self.temporary_directory / f"synthetic-{document_count}").exists():
                write_collection(directory, document_count)
            yield Dataset(f"{document_count:,} synthetic documents", str(directory))

    def get_model(self, architecture: str) -> str:
        """Return the location of a model, which is pretrained for real datasets and otherwise has random weights.

        `architecture` is a key of `MODEL_SIZES`, "t5" (t5-small), "flan" (flan-t5-small), "minilm" or "tiny-bert".
        """
        if self.settings.dataset is not None and architecture in _PRETRAINED_MODELS:
            return _PRETRAINED_MODELS[architecture]
        if not (directory := self.temporary_directory / architecture).exists():
            _write_random_model(directory, architecture)
        return str(directory)

    @cached_property
    def texts_file(self) -> str:
        """The file with the queries and documents of the first dataset, for `read_texts`."""
        is_synthetic = self.run is None and self.settings.dataset is None
        texts = self._read_synthetic_texts() if is_synthetic else self._read_real_texts()
        (path := self.temporary_directory / "texts.json").write_text(json.dumps(texts))
        return str(path)

    def get_codes_file(self, count: int) -> str:
        """Return a file with the k-means codes of `count` random vectors, for `read_codes`."""
        if not (path := self.temporary_directory / f"codes-{count}.json").exists():
            vectors = np.random.default_rng(0).standard_normal((count, 16), np.float32)
            path.write_text(json.dumps(hierarchical_kmeans(vectors, k=30, leaf_size=30, seed=0)))
        return str(path)

    def _read_synthetic_texts(self) -> _Texts:
        directory = Path(next(self.iterate_datasets()).name)
        return _Texts(
            queries=[text for _, (text,) in read_records(directory / QUERY_TABLE, [("query",)])],
            documents=[text for _, (text,) in read_records(directory / DOCUMENT_TABLE, [("text",)])],
        )

    def _read_real_texts(self) -> _Texts:
        if self.run is not None and self.settings.dataset is None:
            collection, split = pipeline.load_run_collection(RunContext(), self.run), self.run.metadata.settings.split
        else:
            collection, split = read_collection(resolve_dataset(next(self.iterate_datasets()).name)), "test"
        return _Texts(
            queries=[query.text for query in collection.get_queries(split)],
            documents=[document.full_text for document in sample_evenly(collection.documents, _DOCUMENT_COUNT)],
        )


def read_texts(file: str, text_type: str, count: int) -> list[str]:
    """Return `count` "queries" or "documents", evenly spaced because neighbors are similar, and repeated if too few."""
    texts = json.loads(Path(file).read_text())[text_type]
    return [texts[index * max(count, len(texts)) // count % len(texts)] for index in range(count)]


def read_codes(file: str) -> DocidTable:
    """Return the codes in `file`. Each document's id is its row number."""
    codes = tuple((tuple(code),) for code in json.loads(Path(file).read_text()))
    return DocidTable(tuple(map(str, range(len(codes)))), codes)


def _write_random_model(directory: Path, architecture: str) -> None:
    vocabulary = {word: token_id for token_id, word in enumerate([*_SPECIAL_TOKENS.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    options: dict[str, Any] = {"vocab_size": len(vocabulary)}
    with use_seed(0), silence_transformers():
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, model_max_length=512, **_SPECIAL_TOKENS
        ).save_pretrained(directory)
        if architecture in MODEL_SIZES:
            _, decoder_layer_count, hidden_size, feed_forward_size, head_count, *_ = MODEL_SIZES[architecture]
            options |= {"d_model": hidden_size, "d_ff": feed_forward_size, "num_heads": head_count}
            config = transformers.T5Config(num_layers=2 * decoder_layer_count, **options)
            transformers.T5EncoderModel(config).save_pretrained(directory)
        elif architecture in ("t5", "flan"):
            if architecture == "flan":  # the defaults are those of t5-small
                options |= {"d_ff": 1024, "num_heads": 6, "num_layers": 8, "feed_forward_proj": "gated-gelu"}
            config = transformers.T5Config(**options)
            config.decoder_start_token_id = 0
            transformers.T5ForConditionalGeneration(config).save_pretrained(directory)
        else:
            options |= _BERT_CONFIGS[architecture]
            transformers.BertModel(transformers.BertConfig(**options)).save_pretrained(directory)
