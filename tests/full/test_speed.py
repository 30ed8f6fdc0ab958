"""The benchmark harness and stages, on minimal inputs. No test asserts a duration."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from bmi_plugin import BmiError
from bmi_plugin.benchmarks import run, speed
from bmi_plugin.benchmarks.cli.app import main
from bmi_plugin.benchmarks.performance import (
    commands,
    embedding,
    generation,
    hf,
    inputs,
    learning,
    probe,
    suite,
    synthetic,
    training,
)
from bmi_plugin.benchmarks.performance.harness import Candidate, compare_candidates, launch, timing
from bmi_plugin.benchmarks.settings import SpeedSettings

pytestmark = pytest.mark.full
CANDIDATES_SOURCE = """
import os, time

def prepare(items, megabytes=0):
    print("output that must not reach the harness")
    buffer = b"x" * megabytes * 10**6
    return lambda: time.sleep(0.05), lambda _: {"items": items, "pid": os.getpid(), "buffer_size": len(buffer)}

def fail():
    raise ValueError("no such peer")
"""


def measure_workload(workload):
    run_workload, describe_output = workload
    return describe_output(run_workload())


def test_a_peer_is_timed_with_its_fastest_variant_in_a_separate_process():
    Path("candidates.py").write_text(CANDIDATES_SOURCE)
    variants = [{"items": 1, "megabytes": 400}, {"items": 10**6, "megabytes": 100}]
    candidates = [
        Candidate("a", "candidates.py", "prepare", {"items": 1}),
        Candidate("b", "candidates.py", "prepare", {}, variants),
    ]
    (result,) = compare_candidates("test", "", "items", candidates)
    assert result["peer"]["setting"] == variants[1]
    assert result["ours"]["pid"] != result["peer"]["pid"]
    assert len(result["peer"]["rounds"]) == 3
    if sys.platform == "linux":
        assert result["ours"]["peak_bytes"] < 10**8 < result["peer"]["peak_bytes"] < 2 * 10**8
    with pytest.raises(BmiError, match="b exited with status 1: ValueError: no such peer"):
        compare_candidates("test", "", "items", [Candidate("b", "candidates.py", "fail", {})])


@pytest.mark.usefixtures("short_search_benchmarks")
def test_speed_runs_offline_with_random_weights(monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", "no models")
    monkeypatch.setattr(timing, "_ROUND_COUNT", 1)
    monkeypatch.setattr(inputs, "_DOCUMENT_COUNT", 60)
    temporary_directories = []

    def create_inputs(settings, trained_run, directory):
        temporary_directories.append(directory)
        return inputs.Inputs(settings, trained_run, directory)

    monkeypatch.setattr(suite, "Inputs", create_inputs)
    assert main(["speed", "--stages", "query,clustering", "--size", "tiny", "--json"]) == 0
    query_row, sklearn_row, faiss_row = json.loads(capsys.readouterr().out)["rows"]
    assert query_row["ours"]["operations"] > 0
    assert query_row["ratio"] > 0
    assert faiss_row["peer"]["name"] == "faiss"
    assert sklearn_row["ours"]["quality"] == pytest.approx(sklearn_row["peer"]["quality"], rel=0.01)
    (directory,) = temporary_directories
    assert directory.is_relative_to(Path("cache").resolve())
    assert not directory.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": "serch"}, "search"),
        ({"stages": ""}, "no stage"),
        ({"stages": "learning"}, "--dataset"),
        ({"pecos": "nowhere"}, "not an executable"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(BmiError, match=message):
        speed(**settings)


def test_workloads_process_synthetic_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_DOCUMENT_COUNT", 60)
    provider = inputs.Inputs(SpeedSettings(), None, tmp_path)
    texts_file, encoder, generator = provider.texts_file, provider.get_model("tiny-bert"), provider.get_model("flan")
    nci = {
        "size": "tiny",
        "encoder": provider.get_model("tiny"),
        "codes": provider.get_codes_file(300),
        "texts": texts_file,
    }
    for prepare in (training.prepare_training, training.prepare_reference_training):
        assert measure_workload(prepare(1, **nci))["items"] == 128

    files = {"model": provider.get_model("t5"), "codes": nci["codes"], "texts": texts_file}
    workloads = [hf.prepare_search(**files, query_count=1), hf.prepare_training(**files, steps=1)]
    workloads += [hf.prepare_generate(**files, query_count=1, precision="float32", batch=1)]
    workloads += [hf.prepare_trainer(**files, steps=1, precision="float32", attention="eager")]
    assert [measure_workload(workload)["items"] for workload in workloads] == [1, 32, 1, 32]

    candidate = measure_workload(embedding.prepare_embedding(encoder, texts_file, "queries", 16))
    peer = measure_workload(embedding.prepare_peer_embedding(encoder, "cpu", texts_file, "queries", 16))
    assert candidate["items"] == peer["items"] == 16
    np.testing.assert_allclose(candidate["directions"], peer["directions"], atol=1e-5)

    candidate = measure_workload(generation.prepare_generation(generator, texts_file, 1))
    peer = measure_workload(generation.prepare_peer_generation(generator, texts_file, 1, "float32", 1, "eager"))
    assert candidate["items"] == peer["items"] == 1

    probe._write_embeddings(next(provider.iterate_datasets()).name, encoder, tmp_path)
    candidate = measure_workload(probe.prepare_probe(str(tmp_path), encoder))
    assert candidate["items"] == 960
    assert candidate["quality"]["Rec@1"] > 0.1  # chance is 1 in 60


def test_the_commands_stage_succeeds_on_synthetic_inputs(tmp_path, monkeypatch):
    """The commands run in this process, to save their startup time."""

    def run_in_process(script, *arguments):
        if script == launch._CLI_SCRIPT:
            assert main(arguments) == 0
        else:
            run(**json.loads(arguments[0]))
        return 1

    def time_in_process(candidates, round_count=None):
        workloads = (getattr(launch, candidate.function)(**candidate.arguments) for candidate in candidates)
        return [measure_workload(workload) | {"rate": 1.0} for workload in workloads]

    monkeypatch.setattr(launch, "_run_script", run_in_process)
    for module in (commands, timing):
        monkeypatch.setattr(module, timing.time_candidates.__name__, time_in_process)
    monkeypatch.setattr(inputs, "_DOCUMENT_COUNT", 10)
    monkeypatch.setattr(synthetic, "_HELD_OUT_QUERY_COUNT", 10)
    monkeypatch.setitem(inputs._BERT_CONFIGS, "minilm", inputs._BERT_CONFIGS["tiny-bert"])
    results = list(commands.benchmark_commands(inputs.Inputs(SpeedSettings(size="tiny"), None, tmp_path)))
    assert [result["case"].split()[0] for result in results] == ["--help", "list", "run", "run", "search"]


@pytest.mark.parametrize(
    ("retriever", "timeout", "was_stopped"),
    [("nci(size=tiny)", 600, False), ("nci(size=tiny,warm_start=false)", 0, True)],
)
def test_learning_stops_at_the_target_or_the_timeout(quick_settings, retriever, timeout, was_stopped):
    settings = {name: str(value) for name, value in (quick_settings | {"retriever": retriever}).items()}
    assert measure_workload(learning.prepare_learning(settings, "cache", timeout))["was_stopped"] is was_stopped
