"""Synthetic collections, code tables and tiny models, so that the quick tests need no download."""

import json
import random
from contextlib import contextmanager
from http.server import HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import numpy as np
import torch
from hypothesis import strategies as st

from bmi_plugin import Corpus, DocidTable, Document
from bmi_plugin.benchmarks.datasets.collection import read_collection
from bmi_plugin.benchmarks.datasets.resolver import resolve_dataset
from bmi_plugin.discovery.registry import get_registry

WORDS = [f"w{index}" for index in range(200)]
SPECIAL_CHARACTERS = "=1+1 <script> a_b & c [bold] $x$ *y* | 5%"
MARKUP = "</script><script>window.ran=1</script><img src=x> {{7*7}}"


def write_tiny_model(directory, architecture, layers=1):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import (
        BartConfig,
        BartForConditionalGeneration,
        BertConfig,
        BertModel,
        GPT2Config,
        GPT2LMHeadModel,
        LlamaConfig,
        LlamaForCausalLM,
        PreTrainedTokenizerFast,
        T5Config,
        T5ForConditionalGeneration,
    )

    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(directory)
    torch.manual_seed(0)
    if architecture == "t5":
        shape = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": layers, "num_heads": 4}
        model = T5ForConditionalGeneration(T5Config(vocab_size=len(vocabulary), decoder_start_token_id=0, **shape))
    elif architecture == "flan":
        shape = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 3, "tie_word_embeddings": False}
        config = T5Config(vocab_size=len(vocabulary), decoder_start_token_id=0, feed_forward_proj="gated-gelu", **shape)
        model = T5ForConditionalGeneration(config)
    elif architecture == "bart":
        shape = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
        ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0, "forced_eos_token_id": None}
        model = BartForConditionalGeneration(BartConfig(vocab_size=len(vocabulary), d_model=16, **shape, **ids))
    elif architecture == "gpt2":
        shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 128, "initializer_range": 0.2}
        model = GPT2LMHeadModel(GPT2Config(vocab_size=len(vocabulary), bos_token_id=1, eos_token_id=1, **shape))
    elif architecture == "llama":
        shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), **shape, **heads))
    else:
        shape = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
        model = BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, **shape))
    model.save_pretrained(directory)
    return str(directory)


def write_beir(directory, documents, splits):
    """`documents` is {id: text}, and `splits` is {split: [(query text, document id), ...]}."""
    (directory / "qrels").mkdir(parents=True, exist_ok=True)
    corpus = [{"_id": doc_id, "title": "", "text": text} for doc_id, text in documents.items()]
    queries = []
    for split, pairs in splits.items():
        queries += [{"_id": f"{split}{index}", "text": text} for index, (text, _) in enumerate(pairs)]
        rows = [f"{split}{index}\t{doc_id}\t1\n" for index, (_, doc_id) in enumerate(pairs)]
        (directory / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows), encoding="utf-8")
    for name, records in (("corpus", corpus), ("queries", queries)):
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return directory


def write_files(directory, files):
    """`files` is {name: text or bytes}."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def format_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def read_dataset(name, train=None, **reader_options):
    return read_collection(resolve_dataset(str(name), train and str(train), **reader_options))


@contextmanager
def serve_http(handler):
    """Yield the URL of a local HTTP server."""
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def generate_collection(count=24, seed=0):
    """Each document has six unique words, and a query consists of three of them."""
    rng = random.Random(seed)
    words = {f"d{row}": WORDS[6 * row : 6 * row + 6] for row in range(count)}

    def sample_queries(count_per_document):
        return [
            (" ".join(rng.sample(document_words, 3)), doc_id)
            for doc_id, document_words in words.items()
            for _ in range(count_per_document)
        ]

    documents = {doc_id: " ".join(document_words) for doc_id, document_words in words.items()}
    return documents, {"train": sample_queries(4), "dev": sample_queries(1), "test": sample_queries(1)}


def generate_queries(count):
    """Return seeded queries of 1 to 20 words."""
    rng = random.Random(0)
    return [" ".join(rng.sample(WORDS, rng.randint(1, 20))) for _ in range(count)]


def write_markup_collection(parent):
    """The name, documents and queries contain formulas and markup. Some queries match other documents."""
    documents, splits = generate_collection()
    test = [
        (f"{text} w{7 * index} w{5 * index + 3} {MARKUP}", doc_id)
        for index, (text, doc_id) in enumerate(splits["test"])
    ]
    return write_beir(
        parent / SPECIAL_CHARACTERS,
        {doc: f"{MARKUP} {text}" for doc, text in documents.items()},
        splits | {"test": test},
    )


class VectorCorpus(Corpus):
    """A corpus with fixed embeddings and no model."""

    def __init__(self, points, sources=()):
        super().__init__([Document(f"d{row}", "") for row in range(len(points))])
        self.points, self.sources = np.asarray(points, dtype=np.float32), list(sources)

    def document_embeddings(self):
        return self.points

    def source_embeddings(self, source_names=None):
        return self.sources


def build_strategy(text):
    return get_registry().strategies.build_component(text)


def build_docid_table(codes):
    return DocidTable.from_assignments([f"d{row}" for row in range(len(codes))], codes, "the test")


@st.composite
def generate_code_tables(draw):
    """Prefix-free codes of mixed lengths, with gaps in the digits, and some documents with several."""
    candidates = draw(st.sets(st.lists(st.sampled_from([0, 1, 3, 900]), min_size=1, max_size=4).map(tuple), min_size=1))
    codes = [
        code for code in sorted(candidates) if not any(other[: len(code)] == code != other for other in candidates)
    ]
    codes = draw(st.permutations(codes))
    count = draw(st.sampled_from([len(codes), (len(codes) + 1) // 2]))
    return build_docid_table([codes[row::count] for row in range(count)])


def assert_same_hits(actual, expected, tolerance=2e-3):
    """Compare two values of `Rankings.hits`. Documents whose scores are within `tolerance` may swap ranks."""
    for actual_hits, expected_hits in zip(actual, expected, strict=True):
        rows, scores = zip(*actual_hits, strict=True)
        np.testing.assert_allclose(scores, [score for _, score in expected_hits], atol=tolerance)
        scores_by_row, lowest_score = dict(expected_hits), expected_hits[-1][1]
        np.testing.assert_allclose(scores, [scores_by_row.get(row, lowest_score) for row in rows], atol=tolerance)


def assert_same_weights(actual, expected):
    for name in ("model/decoder.safetensors", "model/encoder/model.safetensors"):
        assert (actual / name).read_bytes() == (expected / name).read_bytes(), name


@contextmanager
def create_temporary_directory():
    """For a property test, whose examples would share one `tmp_path`."""
    with TemporaryDirectory(dir=".") as directory:
        yield Path(directory).resolve()


@st.composite
def generate_corruptions(draw, content):
    """Truncate `content`, or replace, delete or insert a byte range."""
    start = draw(st.integers(0, len(content)))
    end = draw(st.integers(start, min(start + 4, len(content))) | st.just(len(content)))
    inserts = st.sampled_from([b"", b'"', b"\t", b",", b"\n", b"\r", b"\0", b"-", b"[", b"{}", b"null", b"9" * 5000])
    return content[:start] + draw(inserts | st.binary(max_size=4)) + content[end:]


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
