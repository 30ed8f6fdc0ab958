"""Runs several `bmi-bench` commands in one torchrun job, because starting the processes takes most of the time.

The argument is a JSON object that maps a name to a command's arguments. For each command, every process writes
a report to NAME-RANK.json. During the command named "interrupted", rank 1 receives SIGTERM in its third training step.
"""

import io
import json
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path
from unittest.mock import patch

from bmi_plugin.adapters.decoding.ranker import TrieModel
from bmi_plugin.benchmarks.cli.app import console_script
from bmi_plugin.training.loop import TrainingLoop

RANK = int(os.environ["RANK"])


def run_command(name, arguments):
    rank_queries, run_step = TrieModel.rank, TrainingLoop._run_step
    ranked_queries, step_numbers = [], count(1)

    def record_and_rank(model, queries, beam, depth, *arguments):
        if depth > 1:  # excludes the dev evaluations during training
            ranked_queries.extend(queries)
        return rank_queries(model, queries, beam, depth, *arguments)

    def signal_and_step(loop, *arguments):
        if (name, RANK, loop.title) == ("interrupted", 1, "Training") and next(step_numbers) == 3:
            signal.raise_signal(signal.SIGTERM)
        return run_step(loop, *arguments)

    with (
        patch.object(TrieModel, "rank", record_and_rank),
        patch.object(TrainingLoop, "_run_step", signal_and_step),
        patch.object(sys, "argv", ["bmi-bench", *arguments]),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        exit_status = console_script()
    report = {"stdout": stdout.getvalue(), "stderr": stderr.getvalue(), "ranked_queries": ranked_queries}
    Path(f"{name}-{RANK}.json").write_text(json.dumps(report | {"exit_status": exit_status}))
    return exit_status


sys.exit([run_command(name, arguments) for name, arguments in json.loads(sys.argv[1]).items()][-1])
