"""Builds the formatted report tables and the machine-readable records."""

from collections.abc import Collection, Iterator
from math import isfinite
from typing import Any, NamedTuple

from bmi_plugin.benchmarks.reporting.factors import find_varying_factors, get_factors
from bmi_plugin.benchmarks.reporting.frontier import COST_NAMES, compute_frontier, describe_frontier, get_mean_cost
from bmi_plugin.benchmarks.reporting.leaderboard import Leaderboard, System, costs, join_names
from bmi_plugin.benchmarks.reporting.notes import (
    describe_collapse,
    describe_collisions,
    describe_relevance,
    describe_training_data,
    format_count,
    format_query_count,
)
from bmi_plugin.benchmarks.reporting.statistics import LEVEL, Estimate
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.benchmarks.results.schema import LEAK_COUNT_KEY, TreeStatistics
from bmi_plugin.benchmarks.settings import SAMPLE_CAVEAT, SAMPLE_DATASET

Record = dict[str, Any]


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    """Whether each column is numeric."""

    @classmethod
    def from_rows(cls, caption: str, rows: list[dict[str, str]], text_columns: Collection[str]) -> "Table":
        header = list(rows[0])
        return cls(caption, header, [list(row.values()) for row in rows], [name not in text_columns for name in header])


def build_tables(leaderboard: Leaderboard, brief: bool = False) -> dict[str, Table | None]:
    """Return the tables of `leaderboard` by name, with None for an inapplicable table. `brief` is for terminals."""
    shows_frontier = not brief or leaderboard.split == "dev"
    return {
        "main": build_main_table(leaderboard, brief),
        "agreement": build_agreement_table(leaderboard),
        "frontier": build_frontier_table(leaderboard) if shows_frontier else None,
    }


def build_main_table(leaderboard: Leaderboard, brief: bool = False) -> Table:
    """Return one row per system of `leaderboard`. `brief` omits columns so that the table fits a terminal."""
    systems, by = leaderboard.systems, leaderboard.by
    all_factors = [system.factors for system in systems]
    visible_factors = {"retriever", *find_varying_factors(all_factors), *["docid"] * bool(leaderboard.generative)}
    factors = [name for name in all_factors[0] if name in visible_factors]
    measures = [name for name in leaderboard.measures if not brief or name == by]
    has_baselines = 0 < leaderboard.comparisons < len(systems) - 1
    seed_counts = {system: len(system.runs) for system in systems if system.runs[0].settings["seed"] is not None}
    rows = []
    for row_number, system in enumerate(systems, 1):
        row = {"#": str(row_number)} if has_baselines else {}
        row |= {name: system.factors[name] or "" for name in factors}
        if seed_counts and (not brief or len(set(seed_counts.values())) > 1):
            row["seeds"] = str(seed_counts.get(system, ""))
        row |= {name: _format_score(system, name) for name in measures}
        if has_baselines:
            row["vs #"] = str(systems.index(system.baseline) + 1) if system.baseline else ""
        if leaderboard.comparisons:
            row["difference"] = _format_difference(system.difference)
            if not brief:
                row["p"] = _format_p_value(system.difference)
            row["outcome"] = system.outcome
        if not brief:
            run_costs = [costs(run) for run in system.runs]
            row |= {name: f"{sum(values[name] for values in run_costs) / len(run_costs):,.1f}" for name in run_costs[0]}
        rows.append(row)
    return Table.from_rows(_build_caption(leaderboard, brief), rows, text_columns=[*factors, "outcome"])


def build_agreement_table(leaderboard: Leaderboard) -> Table | None:
    """Return the rank correlations between the decoders of `leaderboard`, or None if there are none."""
    rows = [
        {
            "decoder": agreement.first_decoder,
            "and": agreement.second_decoder,
            "settings": str(agreement.setting_count),
            "Spearman": f"{agreement.spearman:.2f}",
            "Kendall": f"{agreement.kendall:.2f}",
        }
        for agreement in leaderboard.agreements()
    ]
    caption = (
        f"Rank correlation of the docid settings' mean {leaderboard.by} between decoders, on {leaderboard.dataset}."
    )
    return Table.from_rows(caption, rows, text_columns=["decoder", "and"]) if rows else None


def build_frontier_table(leaderboard: Leaderboard) -> Table | None:
    """Return the Pareto frontier of `leaderboard`, or None for fewer than two generative systems."""
    if len(leaderboard.generative) < 2:
        return None
    by, cost = leaderboard.by, COST_NAMES[leaderboard.cost]
    rows = []
    for system in compute_frontier(leaderboard):
        metrics = _compute_code_statistics(system)
        row = {
            "system": system.label,
            by: _format_score(system, by),
            cost: f"{get_mean_cost(system, leaderboard.cost):,.2f}",
        }
        rows.append(row | {name: "" if value is None else f"{value:.2f}" for name, value in metrics.items()})
    sentences = [
        describe_frontier(leaderboard),
        *describe_timing(leaderboard) * (leaderboard.cost in ("search", "train")),
    ]
    unit = (
        "digits"
        if all(_get_tree(system.runs[0]).kind == "digits" for system in leaderboard.generative)
        else "digits or words"
    )
    sentences.append(f"Length is the mean number of {unit} per code. Codes is the mean number of codes per document.")
    if any(row["rate"] for row in rows):
        sentences.append("Rate and distortion are those of complete codes, in bits.")
    return Table.from_rows(" ".join(sentences), rows, text_columns=["system"])


def describe_timing(leaderboard: Leaderboard) -> list[str]:
    """Return a one-sentence warning if the runs of `leaderboard` differ in hardware, or else an empty list."""
    hardware = leaderboard.first.metadata.hardware
    names = ("name", "device", "precision", "threads", "processes")
    if all(
        getattr(run.metadata.hardware, name) == getattr(hardware, name) for run in leaderboard.runs for name in names
    ):
        return []
    return ["The runs differ in hardware, precision or threads, so their times are not comparable."]


def describe_intervals(leaderboard: Leaderboard) -> str:
    """Return the caption that defines the paired differences and confidence intervals of `leaderboard`."""
    count = leaderboard.comparisons
    subject = f"Paired difference in {leaderboard.by}{' per query' * leaderboard.is_summed} from {leaderboard.baseline}"
    if len(leaderboard.first.answers) < 2:
        return f"{subject}. One query gives no interval."
    correction = f", Bonferroni-corrected for {count:,} comparisons" * (count > 1)
    seed_counts = [len(system.runs) for system in leaderboard.systems if system.runs[0].settings["seed"] is not None]
    if max(seed_counts, default=1) == 1:
        coverage = "queries" + ", but not of the seed" * bool(seed_counts)
    else:
        coverage = "queries, and of seeds" + " where a system has several" * (1 in seed_counts)
    return f"{subject}, with its {LEVEL:.0%} interval{correction}. An interval covers the choice of {coverage}."


def _get_tree(run: Run) -> TreeStatistics:
    assert run.metadata.tree is not None  # RunResult validates this for a run with docids.
    return run.metadata.tree


def _compute_code_statistics(system: System) -> dict[str, float | None]:
    has_curve = all(run.metadata.bottleneck for run in system.runs)

    def get_full_length_mean(name: str) -> float | None:
        return system.mean(lambda run: getattr(run.metadata.bottleneck[-1], name)) if has_curve else None

    return {
        "length": system.mean(lambda run: _get_tree(run).mean_depth),
        "codes": system.mean(lambda run: _get_tree(run).codes / _get_tree(run).documents),
        "rate": get_full_length_mean("rate"),
        "distortion": get_full_length_mean("distortion"),
    }


def generate_frontier_records(leaderboard: Leaderboard) -> Iterator[Record]:
    """Yield the score, costs and frontier membership of each generative system of `leaderboard`."""
    pareto_systems = compute_frontier(leaderboard)
    for system in leaderboard.generative:
        mean_costs = {name: get_mean_cost(system, cost) for cost, name in COST_NAMES.items()}
        metrics = {leaderboard.by: system.score(leaderboard.by), **_compute_code_statistics(system), **mean_costs}
        yield _get_identity(leaderboard, system) | metrics | {"on frontier": system in pareto_systems}


def generate_run_records(leaderboard: Leaderboard) -> Iterator[Record]:
    """Yield the measures and costs of each run of `leaderboard`."""
    for system in leaderboard.systems:
        for run in system.runs:
            metrics = {name: run.measures[name] for name in leaderboard.measures}
            run_identity = {"seed": run.metadata.settings.seed, "folder": run.folder.name}
            yield _get_identity(leaderboard, system) | run_identity | metrics | costs(run) | _get_rules(run)


def generate_system_records(leaderboard: Leaderboard) -> Iterator[Record]:
    """Yield the mean measures and the baseline comparison of each system of `leaderboard`."""
    for system in leaderboard.systems:
        record = _get_identity(leaderboard, system) | {"seeds": len(system.runs)}
        for name in leaderboard.measures:
            record |= {name: system.score(name), f"{name} sd": system.spread(name)}
        record |= {"compared on": leaderboard.by, "baseline": system.baseline and system.baseline.label}
        record |= dict(zip(("difference", "low", "high", "p"), system.difference or [None] * 4, strict=True))
        record |= {"outcome": system.outcome, "seeds at chance": system.chance_run_count}
        yield record | _get_rules(system.runs[0])


def _get_rules(run: Run) -> Record:
    metadata, split = run.metadata, run.metadata.settings.split
    return {
        "relevance threshold": metadata.relevance[split].threshold,
        "self-matches excluded": len(metadata.relevance[split].self_matches),
        "leaked queries": metadata.counts.get(LEAK_COUNT_KEY.format(split)) if run.settings["queries"] else 0,
        "distinct vectors": metadata.tree.distinct_vectors if metadata.tree else None,
        "collisions": metadata.tree.collisions if metadata.tree else None,
    }


def generate_curve_records(leaderboard: Leaderboard) -> Iterator[Record]:
    """Yield each information bottleneck point of each run of `leaderboard`."""
    for system in leaderboard.systems:
        for run in system.runs:
            for point in run.metadata.bottleneck:
                yield _get_identity(leaderboard, system) | {"seed": run.metadata.settings.seed} | point.to_dict()


def _get_identity(leaderboard: Leaderboard, system: System) -> Record:
    run = system.runs[0]
    # Unlike the factor, this retriever label includes the size option, as `run` accepts it.
    labels = {"retriever": run.settings["retriever"], "start": system.start}
    labels |= {name: system.factors[name] for name in system.factors.keys() & {"variant"}}
    return {"dataset": leaderboard.dataset, "split": leaderboard.split, **get_factors(run.settings), **labels}


def _build_caption(leaderboard: Leaderboard, brief: bool) -> str:
    first, systems = leaderboard.first, leaderboard.systems
    sentences = [
        f"{leaderboard.dataset}: {format_count(first.metadata.counts['documents'], 'document')}, "
        f"{format_query_count(len(first.answers), leaderboard.split)}.",
        *describe_relevance(first.metadata),
        *collect_run_notes(leaderboard),
        *dict.fromkeys(_describe_decoders(leaderboard)),
    ]
    if any(len(system.runs) > 1 for system in systems):
        sentences.append("Mean ± standard deviation over seeds.")
    if leaderboard.comparisons:
        sentences.append(describe_intervals(leaderboard))
    if not brief:
        sentences += describe_timing(leaderboard)
    if leaderboard.failure_count:
        sentences.append(f"Excluded from all tables: {format_count(leaderboard.failure_count, 'failed run')}.")
    return " ".join(sentences + [SAMPLE_CAVEAT] * (first.settings["dataset"] == SAMPLE_DATASET))


def collect_run_notes(leaderboard: Leaderboard) -> Iterator[str]:
    """Yield the distinct notes of the runs of `leaderboard`. A note that applies to only some systems names them."""
    labels_by_note: dict[str, dict[str, None]] = {}
    for system in leaderboard.systems:
        for run in system.runs:
            # The collision count depends on the seed, and runs.csv has those of the other seeds.
            collision_notes = describe_collisions(run.metadata.tree) * (run is system.runs[0])
            for note in (
                *describe_training_data(run.metadata),
                *collision_notes,
                *describe_collapse(run.metadata.tree),
            ):
                labels_by_note.setdefault(note, {})[system.label] = None
    for note, labels in labels_by_note.items():
        applies_to_all = len(labels) == len(leaderboard.systems)
        yield note if applies_to_all else f"{note.removesuffix('.')} ({join_names(list(labels))})."
    yield from _describe_convergence(leaderboard)


def _describe_convergence(leaderboard: Leaderboard) -> Iterator[str]:
    labels = [
        system.label + f" ({count} of {len(system.runs)} seeds)" * (count < len(system.runs))
        for system in leaderboard.systems
        if (count := sum(run.metadata.training.get("converged") is False for run in system.runs))
    ]
    if labels:
        yield (
            f"Warning: these runs had not converged, so a larger budget may change the ranking: {'; '.join(labels)}."
        )


def _describe_decoders(leaderboard: Leaderboard) -> Iterator[str]:
    """Yield the decoder details that the shortened columns omit."""
    has_size_column = "size" in find_varying_factors([system.factors for system in leaderboard.systems])
    for system in leaderboard.systems:
        if system.start:
            full_factors = get_factors(system.runs[0].settings)
            details = [
                None if has_size_column else full_factors["size"],
                f"{system.start} start",
                full_factors["budget"],
            ]
            yield f"{full_factors['retriever']}: {', '.join(filter(None, details))}."


def _format_score(system: System, measure: str) -> str:
    spread = system.spread(measure)
    return f"{system.score(measure):.3f}" + ("" if spread is None else f" ± {spread:.3f}")


def _format_difference(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    interval = f" [{estimate.low:+.3f}, {estimate.high:+.3f}]" if isfinite(estimate.low) else ""
    return f"{estimate.value:+z.3f}{interval}"


def _format_p_value(estimate: Estimate | None) -> str:
    return "" if estimate is None else "<0.001" if estimate.p_value < 0.001 else f"{estimate.p_value:.3f}"
