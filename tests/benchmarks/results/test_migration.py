import json

import pytest

from bmi_plugin.benchmarks import Run, run
from bmi_plugin.option_syntax import format_call, parse_call

PROBE_OPTIONS = "resample=false,tune_lexical=false"
NCI_OPTIONS = (
    f"{PROBE_OPTIONS},ranking=false,synthetic_share=0,init=random,digit_rate=none,embedding_rate=none,decay=1,"
    "keep_best=false"
)


@pytest.mark.parametrize(("name", "options"), [("probe", PROBE_OPTIONS), ("nci", NCI_OPTIONS)])
def test_a_run_without_the_newer_options_gets_the_earlier_behavior(quick_settings, name, options):
    retriever = f"{name}({options})"
    current = run(**quick_settings | {"retriever": retriever, "docid": "bmi-kl(k=3,neighbors=0)", "steps": 0})
    expected_hits, path = current.search("w1 w2"), current.folder / "result.json"
    result, removed_options = json.loads(path.read_text()), {"neighbors", "query_share", *parse_call(retriever)[1]}
    for labels in (result["settings"], result["settings"]["in_full"]):
        for setting in ("docid", "retriever"):
            component, values = parse_call(labels[setting])
            labels[setting] = format_call(component, {key: values[key] for key in values if key not in removed_options})
    path.write_text(json.dumps(result))
    assert "neighbors" not in path.read_text()
    migrated = Run(current.folder)
    assert migrated.settings == current.settings
    assert migrated.search("w1 w2") == expected_hits
