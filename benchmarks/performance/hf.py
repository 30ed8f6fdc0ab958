"""Times the `hf` retriever with t5-small against `generate` and `Trainer` of transformers, on integer codes."""

from collections.abc import Iterator
from itertools import islice, product
from tempfile import gettempdir
from typing import Any

import numpy as np
import torch
import transformers

from bmi_plugin import Budget, Corpus, TrainingTask
from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.adapters.hf.model import HfModel, create_model
from bmi_plugin.adapters.hf.retriever import Hf
from bmi_plugin.adapters.hf.training import create_stream, train_on_pool
from bmi_plugin.adapters.nci.config import ModelSize
from bmi_plugin.adapters.nci.head import START_TOKEN
from bmi_plugin.adapters.sampling.pool import SamplePool
from bmi_plugin.benchmarks.performance.generate_ranker import GenerateRanker, PrefixTable
from bmi_plugin.benchmarks.performance.harness import BenchmarkResult, Candidate, Workload, compare_candidates
from bmi_plugin.benchmarks.performance.inputs import Inputs, read_codes, read_texts
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.runtime.device import PRECISIONS, detect_hardware, use_seed

_CODE_COUNT, _EXAMPLE_COUNT, _BEAM = 2_000, 2048, 100


def benchmark_hf(inputs: Inputs) -> Iterator[BenchmarkResult]:
    """Yield a comparison of search throughput, and one of training throughput."""
    hardware = detect_hardware()
    scale, precisions = 1 if hardware.device == "cpu" else 16, dict.fromkeys(["float32", hardware.precision])
    files = {"model": inputs.get_model("t5"), "codes": inputs.get_codes_file(_CODE_COUNT), "texts": inputs.texts_file}
    variants = [{"precision": precision, "batch": size * scale} for precision, size in product(precisions, (1, 4, 16))]
    arguments = files | {"query_count": 16 * scale}
    candidates = [
        Candidate("bmi-bench", __file__, prepare_search.__name__, files | {"query_count": 64 * scale}),
        Candidate("generate", __file__, prepare_generate.__name__, arguments, variants),
    ]
    yield from compare_candidates("hf", f"search, beam {_BEAM}, {_CODE_COUNT:,} codes", "queries", candidates)
    settings = [
        {"precision": precision, "attention": name} for precision, name in product(precisions, ("sdpa", "eager"))
    ]
    arguments = files | {"steps": 6 * scale}
    candidates = [
        Candidate("bmi-bench", __file__, prepare_training.__name__, arguments),
        Candidate("Trainer", __file__, prepare_trainer.__name__, arguments, settings, {"steps": 3 * scale}),
    ]
    yield from compare_candidates("hf", f"training, batch {Hf().batch}, {_CODE_COUNT:,} codes", "examples", candidates)


def prepare_search(model: str, codes: str, texts: str, query_count: int) -> Workload:
    """Prepare a search with `hf`. `model`, `codes` and `texts` are the paths that `Inputs` provides."""
    ranker, queries = _build_model(model, codes), read_texts(texts, "queries", query_count)
    ranker.rank(queries[:1], _BEAM, _BEAM)  # warm-up
    metadata = {"items": query_count, "precision": detect_hardware().precision}
    return lambda: ranker.rank(queries, _BEAM, _BEAM), lambda _: metadata


def prepare_generate(model: str, codes: str, texts: str, query_count: int, precision: str, batch: int) -> Workload:
    """Prepare a search with `generate`, in batches of `batch`."""
    ranker, queries = _build_peer(model, codes, PRECISIONS[precision]), read_texts(texts, "queries", query_count)
    ranker.rank(queries[:1], _BEAM, batch)  # warm-up
    return lambda: ranker.rank(queries, _BEAM, batch), lambda _: {"items": query_count, "precision": precision}


def prepare_training(model: str, codes: str, texts: str, steps: int) -> Workload:
    """Prepare `steps` training steps of `hf`."""
    config, ranker, docids = Hf(model=model), _build_model(model, codes), read_codes(codes)
    pool = _create_examples(ranker.encoder, texts, len(docids.codes))

    def train_model(step_count: int = steps) -> None:
        train_on_pool(config, ranker, TrainingTask(Corpus([]), docids, budget=Budget(step_count)), pool)

    train_model(1)  # warm-up
    return train_model, lambda _: {"items": steps * config.batch, "precision": detect_hardware().precision}


def prepare_trainer(model: str, codes: str, texts: str, steps: int, precision: str, attention: str) -> Workload:
    """Prepare `steps` steps of `Trainer`, with the optimizer, batches by length and frozen embeddings of `hf`."""
    peer = _build_peer(model, codes, torch.float32, dropout_rate=0.0, attn_implementation=attention)
    peer.model.config.decoder_start_token_id = START_TOKEN
    peer.model.encoder.embed_tokens.requires_grad_(False)
    docids, batch_size = read_codes(codes), Hf().batch
    stream = create_stream(Hf(), _create_examples(peer.encoder, texts, len(docids.codes)), [0, 0])
    examples = [  # the batches that `hf` gets, which are grouped by length
        {"input_ids": ids, "labels": [peer.prefixes.vocabulary[key] for key in enumerate(docids.codes[row][0])]}
        for positions in islice(stream.iterate_batches(), steps)
        for ids, row in zip(
            stream.get_token_ids(positions).iterate_lists(),
            stream.pool.rows[stream.get_pool_indices(positions)],
            strict=True,
        )
    ]
    arguments = transformers.TrainingArguments(
        gettempdir(),  # nothing is saved
        per_device_train_batch_size=batch_size,
        max_steps=1,
        optim="adamw_torch_fused",
        bf16=precision == "bfloat16",
        use_cpu=peer.device == "cpu",
        train_sampling_strategy="sequential",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        peer.model,
        arguments,
        transformers.DataCollatorForSeq2Seq(peer.encoder.tokenizer),
        examples,
    )
    trainer.train()  # warm-up
    arguments.max_steps = steps
    return trainer.train, lambda output: {"items": output.global_step * batch_size, "precision": precision}


def _build_model(model: str, codes: str) -> HfModel:
    config = Hf(model=model)
    with use_seed(0):
        ranker = create_model(config, LanguageModel(config.get_encoder_spec()), read_codes(codes))
        torch.nn.init.normal_(ranker.head.outputs)  # as the peer's are; zeros would make all scores equal
    return ranker


def _build_peer(model: str, codes: str, dtype: torch.dtype, **config_options: Any) -> GenerateRanker:
    """The peer has the layers of `model`. Its output vocabulary has only the digits, which saves most of its logits."""
    encoder, device = TextEncoder(EncoderSpec(model=model, max_tokens=Hf().query_tokens)), detect_hardware().device
    config = encoder.model.config
    size = ModelSize(model, config.num_decoder_layers, config.d_model, config.d_ff, config.num_heads)
    with use_seed(0):
        return GenerateRanker(encoder, size, PrefixTable(read_codes(codes), device), device, dtype, **config_options)


def _create_examples(encoder: TextEncoder, texts: str, document_count: int) -> SamplePool:
    rows = np.random.default_rng(0).integers(document_count, size=_EXAMPLE_COUNT)
    return SamplePool.from_tokens(rows, encoder.tokenize(read_texts(texts, "queries", _EXAMPLE_COUNT)))
