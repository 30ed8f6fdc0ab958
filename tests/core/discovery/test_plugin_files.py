"""Plugins from a file and from a notebook, tested through complete commands."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

from bmi_plugin import BmiError, register
from bmi_plugin.benchmarks import Run, compare, index
from bmi_plugin.benchmarks.cli.app import main
from bmi_plugin.discovery.registry import get_registry
from support import format_flags, write_files

pytestmark = pytest.mark.usefixtures("isolated_registry")
PLUGIN_SOURCE = """from bmi_plugin import Strategy, hookimpl

class Rows(Strategy):
    name = "rows"
    uses_embeddings = False
    def assign(self, corpus, seed):
        return [divmod(row, 5) for row in range(len(corpus.documents))]
"""


@pytest.mark.full
def test_a_plugin_file_is_available_in_every_command(quick_settings, capsys):
    write_files(Path(), {"json.py": PLUGIN_SOURCE})  # the name of a module that is loaded already
    arguments = ["--plugin", "json.py", *format_flags(quick_settings)]
    assert main(["list", "--plugin", "json.py"]) == 0
    assert "rows" in capsys.readouterr().out
    assert main(["run", "--docid", "rows", *arguments, "--out", "one"]) == 0
    assert Run("one").docids.codes[7] == ((1, 2),)
    assert main(["compare", "--docid", "rows,random", "--seeds", "1", *arguments, "--out", "both"]) == 0
    assert "rows" in Path("both/results.csv").read_text()
    assert not Path("__pycache__").exists()


def test_plugin_files_lists_each_loaded_file_once():
    write_files(Path(), {"b.py": PLUGIN_SOURCE, "a.py": PLUGIN_SOURCE.replace("rows", "other"), "broken.py": "1 / 0"})
    registry = get_registry()
    assert registry.plugin_files == []
    for name in ("b.py", "broken.py", "a.py", Path("b.py").resolve()):
        registry.add_file(Path(name))
    assert registry.plugin_files == [Path("b.py").resolve(), Path("a.py").resolve()]


def test_a_run_is_searched_and_exported_without_its_plugin(quick_settings, capsys):
    write_files(Path(), {"mine.py": PLUGIN_SOURCE})
    assert main(["run", "--docid", "rows", "--plugin", "mine.py", *format_flags(quick_settings), "--out", "one"]) == 0
    get_registry.cache_clear()
    assert [main(command.split()) for command in ("search one w1", "evaluate one", "export one")] == [0, 0, 0]
    assert main(["update", "one", "--remove", "d0"]) == 2
    assert "--plugin FILE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("import not_there", "ModuleNotFoundError: No module named 'not_there' (bad.py, line 1)"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("x = 1", "it defines no Strategy"),
        (PLUGIN_SOURCE.replace('"rows"', '"BMI"'), "the docid strategy name 'BMI' is already used"),
        (PLUGIN_SOURCE.replace('name = "rows"', ""), "Rows needs a name"),
        (PLUGIN_SOURCE.replace("assign", "asign"), "Rows does not define assign"),
        (f"{PLUGIN_SOURCE}@hookimpl\ndef bmi_strategies():\n    return 1 / 0", "ZeroDivisionError"),
        (f"{PLUGIN_SOURCE}@hookimpl\ndef bmi_strategies():\n    return [len]", "is not a subclass of Strategy"),
        (f"{PLUGIN_SOURCE}@hookimpl\ndef bmi_strategys():\n    return [Rows]", "unknown hook 'bmi_strategys'"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_others_load(code, expected_message, capsys):
    write_files(Path(), {"bad.py": code, "good.py": PLUGIN_SOURCE.replace("rows", "good")})
    assert main(["index", "--docid", "good", "--plugin", "bad.py", "--plugin", "good.py"]) == 0
    first_line = capsys.readouterr().err.splitlines()[0]
    assert "the plugin bad.py" in first_line
    assert expected_message in first_line
    with pytest.raises(BmiError, match=r"the plugin bad\.py"):
        register("bad.py")


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("(0,) * (row + 1)", "rows: 'd0''s code 0 is a prefix of"),
        ("[][row]", "rows failed: IndexError: list index out of range (bad.py, line 7)"),
    ],
)
def test_invalid_codes_fail_only_the_runs_of_their_strategy(body, expected_message, quick_settings):
    register(write_files(Path(), {"bad.py": PLUGIN_SOURCE.replace("divmod(row, 5)", body)}) / "bad.py")
    comparison = compare(**quick_settings, docid=["rows", "random"], seeds=1)
    assert [run.settings["docid"] for run in comparison.runs] == ["random"]
    assert comparison.failures[0].cause.startswith(expected_message)


@pytest.mark.full
def test_a_redefined_notebook_class_invalidates_previous_runs(quick_settings, monkeypatch):
    notebook = ModuleType("notebook")  # as in Jupyter, it has no file
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    for size in (5, 3):
        exec(PLUGIN_SOURCE.replace("5", str(size)), vars(notebook))
        assert register(notebook.Rows) is notebook.Rows
        (grid_run,) = compare(**quick_settings, docid="rows", seeds=1, out="out").runs
        assert grid_run.docids.codes[7] == (divmod(7, size),)
    assert index(docid=notebook.Rows()).docids.codes[7] == ((2, 1),)
