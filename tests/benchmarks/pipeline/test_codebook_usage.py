"""The usage statistics of codebooks, and the warning about their collapse."""

from dataclasses import replace

import pytest

from bmi_plugin import Document, benchmarks
from bmi_plugin.benchmarks.cli.output import print_index
from bmi_plugin.benchmarks.reporting.notes import describe_collapse
from bmi_plugin.benchmarks.results.schema import TreeStatistics
from support import build_docid_table


def compute_statistics(codes, codebook_sizes):
    return TreeStatistics.model_validate(replace(build_docid_table(codes), codebook_sizes=codebook_sizes).shape())


def test_usage_matches_a_worked_example_and_ignores_collision_numbers():
    tree = compute_statistics([(0, 5), (0, 5), (1, 5), (2, 5)], (4, 8))
    assert [(usage.size, usage.used) for usage in tree.codebooks] == [(4, 3), (8, 1)]
    assert [usage.perplexity for usage in tree.codebooks] == pytest.approx([2**1.5, 1])


@pytest.mark.parametrize(
    ("codes", "collapsed_digit"),
    [
        ([(row % 2, row // 2) for row in range(64)], 1),
        ([(row % 16, 0) for row in range(64)], 2),
        ([(row, 0) for row in range(32)], None),  # the first digit is sufficient
        ([(0, 0), (1, 1), (1, 1)], None),  # fewer documents than entries
    ],
)
def test_collapse_is_reported_only_if_it_affects_the_codes(codes, collapsed_digit):
    prefixes = [warning.partition(" has ")[0] for warning in describe_collapse(compute_statistics(codes, (32, 32)))]
    assert prefixes == ([f"Warning: codebook collapse: digit {collapsed_digit}"] if collapsed_digit else [])


def test_an_rqvae_index_reports_its_usage_and_can_be_updated(dataset, tiny_t5, capsys):
    run = benchmarks.index(dataset=dataset, index_encoder=tiny_t5, docid="rqvae(digits=2,bits=2,balanced=true)")
    used_counts = [len({codes[0][position] for codes in run.docids.codes}) for position in range(2)]
    assert [usage["used"] for usage in run.result["tree"]["codebooks"]] == used_counts
    print_index(run)
    assert f"Codebook entries used, by digit: {used_counts[0]} of 4 (perplexity" in capsys.readouterr().out
    updated = benchmarks.update(run.folder, add=[Document("new", "w190 w191")])
    assert updated.docids.doc_ids[-1] == "new"
    assert "codebooks" not in updated.result["tree"]
