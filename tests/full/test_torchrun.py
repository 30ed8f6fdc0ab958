"""A torchrun job with two processes gives the results of a single process."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bmi_plugin import benchmarks
from bmi_plugin.benchmarks import Run
from support import format_flags, generate_collection, write_beir

pytestmark = pytest.mark.full
BIN_DIRECTORY = Path(sys.executable).parent
RETRIEVERS = {
    "split-batches": "nci(size=tiny,batch=15)",
    "accumulation": "nci(size=tiny,batch=8,accumulation=2,warm_start=false,end_step=true,consistency=0.1)",
}


def run_torchrun(directory, *command):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
    environment = os.environ | {
        "BMI_BENCH_CACHE": str(directory / "cache"),
        "BMI_BENCH_DEVICE": "cpu",
        "BMI_BENCH_PRECISION": "float32",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    # `timeout` sends SIGTERM to torchrun, which then terminates its workers.
    command = ["timeout", "300", BIN_DIRECTORY / "torchrun", *options, *command]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory)


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_t5):
    """One finished torchrun job, which has run the commands of all tests."""
    directory = tmp_path_factory.mktemp("torchrun")
    dataset = write_beir(directory / "data", *generate_collection())
    common = {"dataset": dataset, "index_encoder": tiny_t5, "encoder": tiny_t5}
    queries = f"real,passages,generated(model={tiny_t5},count=200,query_tokens=3)"  # enough for several batches
    settings = {
        name: common | {"retriever": retriever, "docid": "bmi(k=3,c=3)", "queries": queries, "steps": 8}
        for name, retriever in RETRIEVERS.items()
    }
    settings["hf"] = {"dataset": dataset, "docid": "terms", "retriever": f"hf(model={tiny_t5},batch=15)", "steps": 8}
    grid = common | {"docid": "atomic,bmi", "retriever": "probe,hybrid", "seeds": 1, "minutes": 0.005}
    with_dropout = common | {"retriever": "dsi(size=tiny,batch=15,dropout=0.1)", "steps": 6}
    commands = {
        "list": ["list"],
        **{name: ["run", *format_flags(settings[name]), f"--out={name}"] for name in settings},
        "comparison": ["compare", *format_flags(grid), "--out=comparison", "--tensorboard=events"],
        "uninterrupted": ["run", *format_flags(with_dropout), "--out=uninterrupted"],
        "interrupted": ["run", *format_flags(with_dropout), "--out=interrupted"],  # last, because it ends the job
    }
    process = run_torchrun(
        directory, sys.executable, Path(__file__).with_name("torchrun_worker.py"), json.dumps(commands)
    )
    return SimpleNamespace(directory=directory, settings=settings, commands=commands, process=process)


def read_report(job, name, rank):
    path = job.directory / f"{name}-{rank}.json"
    assert path.exists(), job.process.stderr
    return SimpleNamespace(**json.loads(path.read_text()))


def read_successful_reports(job, name):
    reports = [read_report(job, name, rank) for rank in (0, 1)]
    assert [report.exit_status for report in reports] == [0, 0], reports
    return reports


def load_embeddings(cache_directory):
    return {path.name: np.load(path) for path in Path(cache_directory, "embeddings").glob("*.npy")}


@pytest.mark.parametrize("name", RETRIEVERS)
def test_a_run_has_the_same_loss_and_ranks_every_query_once(job, name):
    reports = read_successful_reports(job, name)
    expected, actual = benchmarks.run(**job.settings[name]), Run(job.directory / name)
    assert [report.stdout.count("Saved in") for report in reports] == [1, 0]
    assert (expected.result["hardware"]["processes"], actual.result["hardware"]["processes"]) == (1, 2)
    expected_embeddings, actual_embeddings = load_embeddings("cache"), load_embeddings(job.directory / "cache")
    # The file names hash the texts, so the generated queries are equal. The job's cache also has other commands' files.
    assert set() < expected_embeddings.keys() <= actual_embeddings.keys()
    for file_name, vectors in expected_embeddings.items():
        np.testing.assert_allclose(actual_embeddings[file_name], vectors, atol=1e-5)
    assert actual.docids == expected.docids
    assert actual.result["training"]["loss"] == pytest.approx(expected.result["training"]["loss"], rel=1e-3)
    shards = [report.ranked_queries for report in reports]
    assert list(map(len, shards)) == [12, 12]
    assert Counter(shards[0] + shards[1]) == Counter(result.text for result in expected.answers)
    assert [result[:5] for result in actual.answers] == [result[:5] for result in expected.answers]


def test_an_hf_run_has_the_same_loss(job):
    read_successful_reports(job, "hf")
    expected, actual = benchmarks.run(**job.settings["hf"]), Run(job.directory / "hf")
    assert actual.result["training"]["loss"] == pytest.approx(expected.result["training"]["loss"], rel=1e-3)


def test_the_runs_of_a_comparison_with_a_time_limit_have_equal_steps(job):
    assert [report.stdout.count("Report:") for report in read_successful_reports(job, "comparison")] == [1, 0]
    runs = [Run(path.parent) for path in job.directory.glob("comparison/*/result.json")]
    assert len({run.result["training"]["steps"] for run in runs}) == 1
    assert all(run.history[-1].dev_recall is not None for run in runs)
    assert [len(list((job.directory / "events" / run.folder.name).iterdir())) for run in runs] == [1] * 4


def test_a_single_process_command_is_rejected(job):
    report = read_report(job, "list", rank=0)
    assert report.exit_status == 2
    assert "`list` is for one process" in report.stderr


def test_a_signal_to_one_process_saves_a_checkpoint_for_both(job):
    read_successful_reports(job, "uninterrupted")
    assert read_report(job, "interrupted", rank=1).exit_status == 128 + signal.SIGTERM
    assert job.process.returncode
    process = run_torchrun(job.directory, BIN_DIRECTORY / "bmi-bench", *job.commands["interrupted"])
    assert process.returncode == 0, process.stderr
    resumed = Run(job.directory / "interrupted")
    assert resumed.result["resumed_from_step"] == 3
    assert resumed.result["checksums"] == Run(job.directory / "uninterrupted").result["checksums"]
