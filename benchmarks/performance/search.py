"""Times beam search against `generate` of transformers, for batches of queries and for single queries."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from time import perf_counter
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from bmi_plugin import BmiError, DocidTable
from bmi_plugin.adapters.lookahead.ranker import LookaheadRanker
from bmi_plugin.adapters.nci.model import NciModel
from bmi_plugin.adapters.nci.retriever import Nci, Seq2Seq
from bmi_plugin.benchmarks.performance.generate_ranker import GenerateRanker, PrefixTable
from bmi_plugin.benchmarks.performance.harness import BenchmarkResult, Candidate, Workload, compare_candidates
from bmi_plugin.benchmarks.performance.inputs import Inputs, read_codes, read_texts
from bmi_plugin.benchmarks.results.files import MODEL_DIRECTORY
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.encoder_spec import EncoderSpec
from bmi_plugin.modeling.packed_linear import PackedLinear
from bmi_plugin.runtime.device import PRECISIONS, detect_hardware, use_seed

_CODE_COUNTS = (2_000, 100_000, 1_000_000)


class ModelSource(TypedDict, total=False):
    """A model for a worker process: either a trained run, or the inputs of a model with random weights."""

    run_directory: str
    size: str
    encoder: str
    codes_file: str


def benchmark_search(inputs: Inputs) -> Iterator[BenchmarkResult]:
    """Yield a comparison of batched search throughput for each model."""
    scale = 1 if detect_hardware().device == "cpu" else 8
    batch_sizes = (1, 4, 16) if scale == 1 else (32, 128, 512)
    variants = [{"precision": precision, "batch": size} for precision, size in product(PRECISIONS, batch_sizes)]
    for label, source in _iterate_models(inputs, _CODE_COUNTS if inputs.settings.large else _CODE_COUNTS[:1]):
        arguments = {"source": source, "texts_file": inputs.texts_file, "beam": 100, "query_count": 64 * scale}
        candidates = [
            Candidate("bmi-bench", __file__, prepare_search.__name__, arguments | {"query_count": 1024 * scale}),
            Candidate(
                "generate", __file__, prepare_generate.__name__, arguments, variants, {"query_count": max(batch_sizes)}
            ),
        ]
        yield from compare_candidates("search", f"beam 100, {label}", "queries", candidates)


def benchmark_query(inputs: Inputs) -> Iterator[BenchmarkResult]:
    """Yield a comparison of single-query search for each model."""
    variants = [{"precision": precision, "batch": 1} for precision in PRECISIONS]
    for label, source in _iterate_models(inputs, _CODE_COUNTS[:2] if inputs.settings.large else _CODE_COUNTS[:1]):
        arguments = {"source": source, "texts_file": inputs.texts_file, "beam": 10, "query_count": 128}
        candidates = [
            Candidate("bmi-bench", __file__, prepare_search.__name__, arguments | {"is_batched": False}),
            Candidate("generate", __file__, prepare_generate.__name__, arguments, variants, {"query_count": 32}),
        ]
        yield from compare_candidates("query", f"one query, beam 10, {label}", "queries", candidates)


def prepare_search(
    source: ModelSource, texts_file: str, beam: int, query_count: int, is_batched: bool = True
) -> Workload:
    """Prepare a search with `NciModel` for `query_count` queries."""
    hardware, queries = detect_hardware(), read_texts(texts_file, "queries", query_count)
    with use_seed(0):
        ranker = Run(source["run_directory"]).ranker if "run_directory" in source else NciModel(*_load_inputs(**source))
    if isinstance(ranker, LookaheadRanker):  # `generate` has no equivalent, so only the model is timed
        ranker = ranker.model
    assert isinstance(ranker, NciModel) and ranker.head is not None
    ranker.to(hardware.device).eval()
    start_time = perf_counter()
    with hardware.autocast():
        ranker.head.fill_output_caches(ranker.trie)
    metadata = {"items": query_count, "precision": hardware.precision, "table_seconds": perf_counter() - start_time}

    def rank_queries() -> None:
        for batch in [queries] if is_batched else [[query] for query in queries]:
            ranker.rank(batch, beam, beam)

    flop_count = _count_linear_flops(ranker, rank_queries)  # this is also the warm-up
    return rank_queries, lambda _: metadata | {"operations": flop_count, "matrix_rate": _measure_peak_flops()}


def prepare_generate(
    source: ModelSource, texts_file: str, beam: int, query_count: int, precision: str, batch: int
) -> Workload:
    """Prepare a search with `generate` for `query_count` queries, in batches of `batch`."""
    config, encoder, _ = _load_inputs(**source)
    queries, device = read_texts(texts_file, "queries", query_count), detect_hardware().device
    with use_seed(0):
        ranker = GenerateRanker(
            encoder, config.model_size, _build_prefix_table(**source), device, PRECISIONS[precision]
        )
    ranker.rank(queries[:batch], beam, batch)  # warm-up
    return lambda: ranker.rank(queries, beam, batch), lambda _: {"items": query_count, "precision": precision}


def _iterate_models(inputs: Inputs, code_counts: tuple[int, ...]) -> Iterator[tuple[str, ModelSource]]:
    """Yield the label and the source of each model to time."""
    if (run := inputs.run) is not None:
        run.check_has_model()
        if not (isinstance(run.retriever, Seq2Seq) and run.retriever.decoder):
            raise BmiError(f"{run.folder} has no T5 decoder to time: it was trained with {run.retriever}.")
        yield f"{len(run.docids.rows()):,} codes, trained", {"run_directory": str(run.folder)}
    if run is None or inputs.settings.dataset:
        size = inputs.settings.size
        for count in code_counts:
            yield (
                f"{count:,} codes",
                {"size": size, "encoder": inputs.get_model(size), "codes_file": inputs.get_codes_file(count)},
            )


@cache
def _load_inputs(
    run_directory: str = "", size: str = "", encoder: str = "", codes_file: str = ""
) -> tuple[Seq2Seq, TextEncoder, DocidTable]:
    """Return the arguments of `NciModel` for the fields of a `ModelSource`."""
    if run_directory:
        run = Run(run_directory)
        assert isinstance(run.retriever, Seq2Seq)
        return run.retriever, TextEncoder(EncoderSpec(model=str(run.folder / MODEL_DIRECTORY / "encoder"))), run.docids
    # The `generate` model has no node vectors, so the warm start is disabled to give both the same architecture.
    config = Nci.build({"size": size, "encoder": encoder, "warm_start": False}, "speed")
    return config, TextEncoder(config.get_encoder_spec()), read_codes(codes_file)


@cache
def _build_prefix_table(**source: str) -> PrefixTable:
    _, _, docids = _load_inputs(**source)
    return PrefixTable(docids, detect_hardware().device)


def _count_linear_flops(model: nn.Module, workload: Callable[[], None]) -> int:
    """Count the operations of the linear layers during `workload`. A multiply-add counts as two."""
    counts = []

    def record_call(layer: nn.Linear, inputs: Any, output: Tensor) -> None:
        counts.append(2 * output.numel() * layer.in_features)

    hooks = [layer.register_forward_hook(record_call) for layer in model.modules() if isinstance(layer, nn.Linear)]
    workload()
    for hook in hooks:
        hook.remove()
    return sum(counts)


@cache
@torch.inference_mode()
def _measure_peak_flops() -> float:
    """Return the operations per second of one large matrix product at the run's precision."""
    hardware = detect_hardware()
    dimension = 2048 if hardware.device == "cpu" else 8192
    layer = PackedLinear(dimension, dimension, bias=False, device=hardware.device).eval()
    matrix = torch.randn(dimension, dimension, device=hardware.device, dtype=PRECISIONS[hardware.precision])
    durations = []
    with hardware.autocast():
        for _ in range(5):
            start_time = perf_counter()
            layer(matrix)[0, 0].item()
            durations.append(perf_counter() - start_time)
    return 2 * dimension**3 / min(durations)
