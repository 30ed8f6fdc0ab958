"""Registers the built-in retrievers and formats, through the same hooks as any other plugin."""

from bmi_plugin import Format, Retriever, Strategy, hookimpl
from bmi_plugin.adapters.baselines.retrievers import Bm25, Dense, Pyserini
from bmi_plugin.adapters.defaults import GRID_DEFAULTS
from bmi_plugin.adapters.formats.bmi import BmiFormat
from bmi_plugin.adapters.formats.code_import import Codes
from bmi_plugin.adapters.formats.dsi_qg import DsiQg
from bmi_plugin.adapters.formats.genret import GenRet
from bmi_plugin.adapters.formats.nci import NciFormat
from bmi_plugin.adapters.formats.ripor import Ripor
from bmi_plugin.adapters.formats.ultron import Ddro, WebUltron
from bmi_plugin.adapters.hybrid.retriever import Hybrid
from bmi_plugin.adapters.lookahead.retrievers import LookaheadDsi, LookaheadHf, LookaheadNci, LookaheadProbe
from bmi_plugin.discovery.hookspecs import Preset
from bmi_plugin.discovery.presets import DEFAULTS_PRESET
from bmi_plugin.modeling.hub import PAPER_INDEX_ENCODER

_E5 = "intfloat/e5-small-v2"
_PAPER_TRAINING = {
    "size": "small",
    "warm_start": False,
    "init": "random",
    "resample": False,
    "end_step": True,
    "length_penalty": 0.8,
    "epochs": 40,
    "batch": 64,
    "accumulation": 8,
    "encoder_rate": 2e-4,
    "decoder_rate": 1e-4,
    "digit_rate": None,
    "embedding_rate": None,
    "warmup": 0,
    "decay": 1,
    "dropout": 0.1,
    "tune_embeddings": True,
    "keep_best": False,
}


@hookimpl
def bmi_retrievers() -> list[type[Retriever]]:
    return [LookaheadNci, LookaheadDsi, LookaheadHf, LookaheadProbe, Hybrid, Bm25, Pyserini, Dense]


@hookimpl
def bmi_formats() -> list[type[Format]]:
    return [BmiFormat, NciFormat, DsiQg, GenRet, WebUltron, Ddro, Ripor]


@hookimpl
def bmi_strategies() -> list[type[Strategy]]:
    return [Codes]


@hookimpl
def bmi_presets() -> dict[str, Preset]:
    return {
        DEFAULTS_PRESET: GRID_DEFAULTS,
        "paper": {
            "nci": {**_PAPER_TRAINING, "consistency": 0.15},
            "dsi": _PAPER_TRAINING,
            "probe": {"encoder": PAPER_INDEX_ENCODER, "lexical": False},
        },
        "best": {
            "settings": {
                "docid": "hkm(k=100,c=100)",
                "index_encoder": f'{_E5}(prefix="passage: ")',  # as the retriever embeds documents, so it is done once
                "queries": "real",
                "retriever": "hybrid",
                "beam": 20,
            },
            "hybrid": {"encoder": f'{_E5}(prefix="query: ")', "document_prefix": "passage: "},
        },
    }
