"""Registers the built-in strategies and query sources, through the same hooks as any other plugin."""

from bmi_plugin import QuerySource, Strategy, hookimpl
from bmi_plugin.discovery.hookspecs import Preset
from bmi_plugin.modeling.hub import PAPER_INDEX_ENCODER
from bmi_plugin.sources.extracted import Openings, Passages, Real
from bmi_plugin.sources.generated import Generated
from bmi_plugin.strategies.distributional import BmiKl, BmiMulti
from bmi_plugin.strategies.learned import Rqvae
from bmi_plugin.strategies.nonsemantic import Atomic, Naive, Random
from bmi_plugin.strategies.precomputed import Embeddings
from bmi_plugin.strategies.quantized import Pq, Rq
from bmi_plugin.strategies.semantic import Bmi, Hkm, Lsh
from bmi_plugin.strategies.textual import Terms, Title


@hookimpl
def bmi_strategies() -> list[type[Strategy]]:
    return [Atomic, Naive, Random, Lsh, Hkm, Bmi, BmiKl, BmiMulti, Rq, Pq, Rqvae, Embeddings, Title, Terms]


@hookimpl
def bmi_query_sources() -> list[type[QuerySource]]:
    return [Real, Generated, Passages, Openings]


@hookimpl
def bmi_presets() -> dict[str, Preset]:
    return {
        "paper": {
            "settings": {"index_encoder": PAPER_INDEX_ENCODER, "queries": "real,generated,passages,openings"},
            "generated": {"model": "castorini/doc2query-t5-base-msmarco", "count": 15, "tune_epochs": 10, "top_k": 50},
            "datasets": {"marco-lite": {"generated": {"count": 5, "tune_epochs": 0}}},
            "passages": {
                "count": 10,
                "shortest": 64,
                "longest": 64,
                "extra_every": 3000,
                "titled": 0,
                "spread": False,
                "cover_above": None,
            },
        }
    }
