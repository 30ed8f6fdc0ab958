"""The `hf` retriever, compared with the plain forward pass of transformers, and through the public commands."""

import json
import shutil
from itertools import count, permutations
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from bmi_plugin import BmiError, DocidTable
from bmi_plugin.adapters.hf import attention
from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.adapters.hf.model import create_model
from bmi_plugin.adapters.hf.retriever import Hf
from bmi_plugin.adapters.sampling.pool import SamplePool
from bmi_plugin.adapters.sampling.stream import SampleStream
from bmi_plugin.benchmarks import evaluate, run, update
from bmi_plugin.modeling.tokenization import TokenBatch
from bmi_plugin.training.batches import Batch
from bmi_plugin.training.loop import TrainingLoop
from support import assert_same_hits, assert_same_weights, generate_collection, write_beir, write_tiny_model

ARCHITECTURES = ["t5", "bart", "gpt2", "llama"]
QUERIES = ["w1", "w9 w2 w1 w30 w4", "w5 w3"]
ASSIGNMENTS = {
    "digits": [[(5,)], [(6, 0), (0, 0, 1)], [(6, 900)], [(0, 0, 0)], [(0, 1, 4), (6, 1)]],
    "text": ["w1 w2", "w1 w2 w3", "w1 w4", "w5", "w1 w9 w9"],
    "terms": [["w1", "w2"], ["w2", "w3", "w1"], ["w4", "w1", "w9"], ["w5"], ["w3", "w5"]],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_tiny_model(tmp_path_factory.mktemp(name), name) for name in ARCHITECTURES}


@pytest.fixture
def small_dataset(tmp_path):
    return write_beir(tmp_path / "small", *generate_collection(6))


def build_model(directory, kind, assignments=None, **options):
    assignments, config = assignments or ASSIGNMENTS[kind], Hf(model=directory, **options)
    docids = DocidTable.from_assignments([f"d{row}" for row in range(len(assignments))], assignments, "the test", kind)
    torch.manual_seed(0)
    model = create_model(config, LanguageModel(config.get_encoder_spec()), docids)
    for parameter in [model.head.outputs, *(model.head.copy_gate.parameters() if model.head.copy_gate else [])]:
        parameter.data.normal_()
    return model, docids


def create_reference(directory, model):
    """Return the logits after each prefix of a docid, from a separately loaded model with a resized vocabulary."""
    is_seq2seq, head = model.encoder.is_encoder_decoder, model.head
    loader = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    reference = loader.from_pretrained(directory, attn_implementation="eager").eval()
    size = model.vocabulary.pretrained_size
    reference.resize_token_embeddings(size + len(head.outputs), mean_resizing=False)
    output_layer = reference.get_output_embeddings()
    output_layer.weight = torch.nn.Parameter(torch.cat([output_layer.weight[:size], head.outputs * head.output_scale]))
    reference.get_input_embeddings().weight.data[size : size + len(head.inputs)] = head.inputs * head.input_scale

    @torch.no_grad()
    def compute_logits(query, tokens):
        query_ids, docid_ids = model.encoder.tokenizer(query).input_ids, [model.vocabulary.start_id, *tokens[:-1]]
        if is_seq2seq:
            return reference(torch.tensor([query_ids]), decoder_input_ids=torch.tensor([docid_ids])).logits[0]
        return reference(torch.tensor([query_ids + docid_ids])).logits[0, -len(tokens) :]

    return compute_logits


def compute_loss(model, query_rows):
    pool = SamplePool.from_tokens(np.array(query_rows), model.encoder.tokenize(QUERIES))
    positions = np.arange(len(QUERIES))
    return model.compute_loss(SampleStream(pool, len(QUERIES), [0]), Batch(positions, positions), None).item()


@pytest.mark.usefixtures("shape_mode")
@pytest.mark.parametrize("kind", ["digits", "text"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_search_and_loss_equal_exhaustive_scoring_with_the_plain_model(models, architecture, kind):
    model, docids = build_model(models[architecture], kind, copy_bias=False)
    compute_logits, vocabulary = create_reference(models[architecture], model), model.vocabulary
    if kind == "digits":
        sequences = [[vocabulary.added_ids.get(token, 0) for token in enumerate(code)] for _, code in docids.rows()]
    else:
        sequences = [[*model.encoder.tokenizer(text).input_ids[:-1], vocabulary.end_id] for text in ASSIGNMENTS[kind]]
    expected = np.full((len(QUERIES), len(docids.codes)), -np.inf)
    for index, query in enumerate(QUERIES):
        for (row, _), tokens in zip(docids.rows(), sequences, strict=True):
            score = 0.0
            for length, logits in enumerate(compute_logits(query, tokens)):
                valid_tokens = list({other[length] for other in sequences if other[:length] == tokens[:length]})
                score += float(logits[tokens[length]] - logits[valid_tokens].logsumexp(0))
            expected[index, row] = np.logaddexp(expected[index, row], score)
    expected_hits = [sorted(enumerate(scores), key=lambda hit: -hit[1]) for scores in expected]
    assert_same_hits(model.rank(QUERIES, 100, 100).hits, expected_hits)
    assert compute_loss(model, [1, 4, 0]) == pytest.approx(-expected[range(3), [1, 4, 0]].mean(), abs=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_term_set_has_the_score_of_its_best_permutation_under_the_plain_model(models, architecture):
    model, _ = build_model(models[architecture], "terms", copy_bias=False, min_terms=4)  # so every set is completed
    compute_logits, vocabulary = create_reference(models[architecture], model), model.vocabulary
    get_id, token_ids = model.encoder.tokenizer.convert_tokens_to_ids, model.term_sets.token_ids

    def score_permutation(query, terms):
        tokens = [*(token for term in terms for token in (get_id(term), vocabulary.separator_id)), vocabulary.end_id]
        logits = compute_logits(query, tokens)
        return float((logits[range(len(tokens)), tokens] - logits[:, token_ids].logsumexp(1)).sum())

    scores = [
        [max(score_permutation(query, order) for order in permutations(terms)) for terms in ASSIGNMENTS["terms"]]
        for query in QUERIES
    ]
    expected_hits = [sorted(enumerate(row), key=lambda hit: -hit[1]) for row in scores]
    assert_same_hits(model.rank(QUERIES, 100, 100).hits, expected_hits)


@pytest.mark.parametrize("kind", ["text", "terms"])
def test_training_and_search_have_the_same_copy_bias(models, kind):
    model, _ = build_model(models["t5"], kind, ["w1", "w2", "w5"] if kind == "text" else [["w1"], ["w2"], ["w5"]])
    scores = [dict(hits)[row] for row, hits in enumerate(model.rank(QUERIES, 100, 100).hits)]
    assert compute_loss(model, [0, 1, 2]) == pytest.approx(-np.mean(scores), abs=1e-3)


def test_a_target_starts_with_the_rarest_terms_of_the_query(models):
    model, _ = build_model(models["t5"], "terms")
    queries = TokenBatch.pad(model.encoder.tokenize(["w1 w7 w9", "w5 w8", "w7"]), "cpu")
    targets = model.matcher.select_targets(queries, torch.tensor([2, 3, 1]), 3)
    names = [*model.encoder.tokenizer.convert_ids_to_tokens(range(model.vocabulary.pretrained_size)), "^", "$", ","]
    texts = [
        " ".join(names[i] for i in model.term_sets.token_ids[ids[mask]]) for ids, mask in zip(*targets, strict=True)
    ]
    assert texts == ["w9 , w1 , w4 ,", "w5 , $", "w2 , w3 , w1 ,"]


@pytest.mark.parametrize("assignments", [["cat", "dog", "</s>", "w1"], [["w1", "cat"], ["dog", "w1"], ["w1"], ["w2"]]])
def test_docids_that_the_tokenizer_makes_equal_are_numbered(models, assignments):
    model, _ = build_model(models["t5"], "text" if isinstance(assignments[0], str) else "terms", assignments)
    assert model.vocabulary.collision_count == 1
    assert sorted(row for row, _ in model.rank(["w1"], 100, 100).hits[0]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("architecture", "docid", "options"),
    [
        ("t5", "random(k=3,c=3)", "decoder_rate=3e-3"),
        ("llama", "title", "lora=4,decoder_rate=2e-2"),
        ("gpt2", "terms", "layers=1"),
    ],
)
def test_a_run_learns_and_is_loaded_continued_and_updated(models, small_dataset, architecture, docid, options):
    shutil.copytree(models[architecture], "pretrained")
    retriever = f"hf(model=pretrained,batch=16,{options})"
    trained = run(dataset=small_dataset, docid=docid, retriever=retriever, steps=30, beam=10, out="first")
    assert trained.measures["Rec@1"] > 0.8
    assert trained.result["training"]["token_collisions"] == 0
    assert run(continue_from="first", steps=1).result["training"]["steps"] == 31
    Path("pretrained").rename("moved")
    assert evaluate("first")["measures"] == trained.measures
    updated = update("first", add=[("new", "w190 w191 w192")], remove=["d0"], steps=15, encoder="moved")
    assert [hits[0].doc_id for hits in updated.search_many(["w190 w191", "w6 w7 w8"])] == ["new", "d1"]


def test_an_update_transfers_the_embeddings_of_renumbered_digits(models):
    previous, _ = build_model(models["t5"], "digits", [(1, 0), (1, 5), (3, 5), (3, 7)])
    model, _ = build_model(models["t5"], "digits", [(1, 0), (1, 5), (3, 5), (3, 7), (0, 1), (0, 2)])
    model.head.transfer_weights(previous.head)
    expected, actual = (np.array(ranker.digit_log_probs(["w1"] * 4, range(4))) for ranker in (previous, model))
    np.testing.assert_allclose(actual[:, 1], expected[:, 1], atol=1e-5)


@pytest.mark.usefixtures("checkpoint_every_step")
def test_an_interrupted_run_resumes_exactly(models, small_dataset, monkeypatch):
    retriever = f"hf(model={models['bart']},batch=4,lora=2,dropout=0.1)"
    settings = {"dataset": small_dataset, "docid": "terms", "retriever": retriever, "steps": 3, "beam": 2}
    expected = run(**settings, out="expected")
    run_step, step_numbers = TrainingLoop._run_step, count(1)

    def interrupt_third_step(*arguments):
        if next(step_numbers) == 3:
            raise KeyboardInterrupt
        return run_step(*arguments)

    monkeypatch.setattr(TrainingLoop, "_run_step", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        run(**settings, out="resumed")
    resumed = run(**settings, out="resumed")
    assert resumed.result["resumed_from_step"] == 2
    assert_same_weights(resumed.folder, expected.folder)


def test_a_saved_model_is_validated(models):
    model, docids = build_model(models["gpt2"], "text")
    Path("model").mkdir()
    model.save(Path("model"))
    config_path = Path("model/encoder/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"transformers_weights": "other.bin"}))
    with pytest.raises(BmiError, match="sets transformers_weights"):
        Hf().load(Path("model"), docids)


def test_an_unusable_model_is_rejected_with_the_reason(models, tiny_bert, monkeypatch):
    for retriever, message in [
        (Hf(model=tiny_bert), "is a bert model"),
        (Hf(model=models["gpt2"], decoder_layers=1), "has no separate decoder"),
        (Hf(model=models["bart"], decoder_layers=3), "has only 2 decoder layers"),
    ]:
        with pytest.raises(BmiError, match=message):
            retriever.check()
    with pytest.raises(BmiError, match=r"a docid has 3 tokens, but .* has positions for 2"):
        build_model(models["gpt2"], "text", query_tokens=126)
    multiply_shared = attention._multiply_shared
    monkeypatch.setattr(attention, "_multiply_shared", lambda *arguments: 2 * multiply_shared(*arguments))
    with pytest.raises(BmiError, match="differ from those of its plain forward pass"):
        Hf(model=models["llama"]).check()
