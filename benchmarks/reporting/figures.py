"""The report's figures, drawn with Matplotlib."""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from textwrap import fill
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from bmi_plugin.benchmarks.reporting.factors import build_labels
from bmi_plugin.benchmarks.reporting.frontier import (
    COST_NAMES,
    Recommendation,
    compute_frontier,
    describe_frontier,
    get_mean_cost,
)
from bmi_plugin.benchmarks.reporting.leaderboard import Leaderboard, System, costs
from bmi_plugin.benchmarks.reporting.notes import format_count
from bmi_plugin.benchmarks.reporting.statistics import LEVEL, Estimate, mean_with_interval
from bmi_plugin.benchmarks.reporting.styles import Style, make_styles
from bmi_plugin.benchmarks.reporting.tables import describe_intervals
from bmi_plugin.benchmarks.results.run import Run
from bmi_plugin.benchmarks.terminal import remove_control_characters

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a label is a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 9,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "bmi-bench",
    "pdf.fonttype": 42,
}
_LINE_STYLES = ["-", "--", ":", "-."]
_WIDTH, _HEIGHT, _PANELS_PER_ROW = 5.0, 3.2, 3
_MAX_ERROR_DEPTH = 8


class RenderedFigure(NamedTuple):
    svg: bytes
    pdf: bytes
    is_wide: bool
    title: str
    caption: str


class _Chart(NamedTuple):
    figure: Figure
    title: str
    sentences: list[str]
    """The caption. The sentence of an element that was not drawn is empty."""


def render_figures(leaderboard: Leaderboard, recommendation: Recommendation | None) -> dict[str, RenderedFigure]:
    """Return the rendered figures of `leaderboard` by name, omitting those without data."""
    artist, rendered_figures = _ChartBuilder(leaderboard), {}
    plot_functions: dict[str, Callable[[], _Chart | None]] = {
        "differences": artist.plot_differences,
        "recall": artist.plot_recall,
        "bottleneck": artist.plot_bottleneck,
        "excess": lambda: artist.plot_bottleneck(above_floor=True),
        "departures": artist.plot_error_depths,
        "size": artist.size,
        "frontier": lambda: artist.frontier(recommendation),
        "exposure": artist.plot_exposure,
        "loss": lambda: artist.plot_history("loss", "training loss"),
        "convergence": lambda: artist.plot_history("dev_recall", "dev Rec@1"),
    }
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the SVG holds text, which the viewer renders with its fonts
        for name, plot in plot_functions.items():
            if chart := plot():
                svg = _serialize_figure(chart.figure, "svg", "Date")
                pdf = _serialize_figure(chart.figure, "pdf", "CreationDate")
                caption = " ".join(filter(None, chart.sentences))
                rendered_figures[name] = RenderedFigure(svg, pdf, len(chart.figure.axes) > 1, chart.title, caption)
    return rendered_figures


class _ChartBuilder:
    """Builds the charts. A system has one color and marker in every figure, and a decoder has one line style."""

    def __init__(self, leaderboard: Leaderboard) -> None:
        self.leaderboard, self.systems, self.measure = leaderboard, leaderboard.systems, leaderboard.by
        line_styles = dict(zip(_deduplicate(system.decoder_label for system in self.systems), cycle(_LINE_STYLES)))
        self.style: dict[System, Style] = {
            system: style | {"linestyle": line_styles[system.decoder_label]}
            for system, style in zip(self.systems, make_styles(len(self.systems)), strict=True)
        }
        self.has_seeds = any(len(system.runs) > 1 for system in self.systems)
        self.per_query_label = self.measure + " per query" * leaderboard.is_summed

    def plot_differences(self) -> _Chart | None:
        if not (compared_systems := [system for system in self.systems if system.difference]):
            return None
        figure, axes = _create_row_axes(compared_systems)
        for row, system in enumerate(compared_systems):
            assert system.difference
            _plot_interval(axes, row, system.difference, **self.style[system])
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xlabel(
            remove_control_characters(f"difference in {self.per_query_label} from {self.leaderboard.baseline}")
        )
        sentences = [describe_intervals(self.leaderboard), "An interval that contains zero shows no clear difference."]
        return _Chart(figure, f"Difference in {self.measure} from the baseline", sentences)

    def plot_recall(self) -> _Chart:
        figure, (axes,) = _create_panels(1)
        for system in self.systems:
            depth = system.runs[0].metadata.settings.depth
            cutoffs = np.unique(np.geomspace(1, depth, 40).round())
            fractions = (system.ranks[..., None] <= cutoffs).mean(1)  # [seeds, cutoffs]
            axes.plot(
                cutoffs,
                fractions.mean(0),
                label=remove_control_characters(system.label),
                markevery=0.2,
                **self.style[system],
            )
            axes.fill_between(
                cutoffs, fractions.min(0), fractions.max(0), color=self.style[system]["color"], alpha=0.15, lw=0
            )
        axes.set(xlabel="k", ylabel="Rec@k")
        _set_log_x_scale(axes)
        sentences = [
            f"The fraction of {self.leaderboard.split} queries with a relevant document in the top k.",
            "A line is the mean over seeds, and its band is their range." * self.has_seeds,
        ]
        return _Chart(_add_legend(figure), "Recall against k", sentences)

    def plot_bottleneck(self, above_floor: bool = False) -> _Chart | None:
        systems = [system for system in self.systems if system.runs[0].metadata.bottleneck]
        if not (decoders := _deduplicate(system.decoder_label for system in systems)):
            return None
        figure, panels = _create_panels(len(decoders))
        # The panels share one legend, so a docid table has the style of its first system in all of them.
        codes_styles = {system.codes_label: self.style[system] for system in reversed(systems)}
        for axes, decoder in zip(panels, decoders, strict=True):
            decoder_systems = [system for system in systems if system.decoder_label == decoder]
            curves = [_compute_mean_curve(system) for system in decoder_systems]
            total_bits = curves[0][0, 1]  # at prefix length 0, the distortion is I(X;Q)
            for system, (rate, distortion) in zip(decoder_systems, map(np.transpose, curves), strict=True):
                y_values = distortion - (total_bits - rate) if above_floor else distortion
                style: Style = codes_styles[system.codes_label] | {"linestyle": "-", "linewidth": 1.1}
                axes.plot(rate, y_values, label=remove_control_characters(system.codes_label), **style)
            axes.plot(
                [0, total_bits], [0 if above_floor else total_bits, 0], color="black", linestyle=":", label="floor"
            )
            title_terms = [
                str(decoder_systems[0].factors["retriever"]),
                *decoder.split(", "),
                decoder_systems[0].start and f"{decoder_systems[0].start} start",
            ]
            title = remove_control_characters(f"Decoder: {', '.join(_deduplicate(filter(None, title_terms)))}")
            axes.set(title=fill(title, 32), xlabel="rate I(X;T), bits")
        for axes in panels[::_PANELS_PER_ROW]:
            axes.set_ylabel("bits above the floor" if above_floor else "upper bound on distortion I(X;Q|T), bits")
        if above_floor:
            title = "Distortion above the floor"
            caption = (
                "Each point is the distortion minus the floor: the bits that the decoder loses on each prefix, "
                "including any that ambiguous queries cost. Lower is better."
            )
        else:
            title = "The bottleneck curve"
            caption = (
                f"From left to right, prefixes have 0, 1, 2, … digits, on the {self.leaderboard.split} queries. "
                "The dotted floor, I(X;Q) − I(X;T), is what a perfect decoder would reach on unambiguous queries."  # noqa: RUF001
            )
        seed_sentence = "Points are means over seeds." * any(len(system.runs) > 1 for system in systems)
        return _Chart(_add_legend(figure), title, [caption, seed_sentence, self._describe_omitted_docids()])

    def plot_error_depths(self) -> _Chart | None:
        systems = [system for system in self.systems if all(run.metadata.error_depth_counts for run in system.runs)]
        runs = [run for system in systems for run in system.runs]
        depth_count = max((len(run.metadata.error_depth_counts) for run in runs), default=0)
        if depth_count < 2:
            return None
        figure, axes = _create_row_axes(systems)
        counts = np.zeros((len(systems), depth_count))
        for row, system in enumerate(systems):
            for run in system.runs:
                counts[row, : len(run.metadata.error_depth_counts)] += run.metadata.error_depth_counts
        fractions = counts / counts.sum(1, keepdims=True)
        max_depth = min(depth_count - 1, _MAX_ERROR_DEPTH)
        for depth, style in enumerate(make_styles(max_depth), 1):
            end = depth + 1 if depth < max_depth else depth_count
            label = f"at digit {depth}" + " or later" * (end > depth + 1)
            left, width = fractions[:, 1:depth].sum(1), fractions[:, depth:end].sum(1)
            axes.barh(range(len(systems)), width, 0.65, left, color=style["color"], label=label)
        axes.set_xlim(0, 1.05 * max(0.01, fractions[:, 1:].sum(1).max()))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("queries whose top hit is not relevant")
        caption = (
            "Colors show the first digit at which the top hit's code differs from that of every relevant document. "
            "A query with no hit counts at digit 1. The total bar length is 1 − Rec@1."  # noqa: RUF001
        )
        return _Chart(
            _add_legend(figure), "Depth of the first decoding error", [caption, self._describe_omitted_docids()]
        )

    def _describe_omitted_docids(self) -> str:
        trees = (system.runs[0].metadata.tree for system in self.systems)
        return "Text docids and term sets are omitted." * any(tree.kind != "digits" for tree in trees if tree)

    def size(self) -> _Chart:
        """Plot the measure against model size, with one line for the systems that differ only in size."""
        figure, (axes,) = _create_panels(1)
        factors = [system.factors for system in self.systems]
        series_labels = build_labels(factors, [name for name in factors[0] if name != "size"])
        sized_systems = [system for system in self.systems if system.factors["size"]]
        is_sweep = len({system.factors["size"] for system in sized_systems}) > 1 and all(
            map(_get_parameter_millions, sized_systems)
        )

        def get_model_size(system: System) -> float:
            return _get_parameter_millions(system) if is_sweep else system.mean(lambda run: costs(run)["model MB"])

        for series_label in _deduplicate(series_labels):
            line = sorted(
                (system for system, label in zip(self.systems, series_labels, strict=True) if label == series_label),
                key=get_model_size,
            )
            scores = [system.score(self.measure) for system in line]
            style = Style(self.style[line[0]], label=remove_control_characters(series_label))
            if is_sweep and line[0] not in sized_systems:
                axes.axhline(scores[0], **Style(style, marker=""))
                continue
            deviations = [system.spread(self.measure) or 0 for system in line]
            style |= {} if len(line) > 1 else {"linestyle": "none", "markersize": 6}
            axes.errorbar(list(map(get_model_size, line)), scores, deviations, capsize=2, **style)
        axes.set(xlabel="parameters, millions" if is_sweep else "model on disk, MB", ylabel=self.measure)
        if (sizes := list(map(get_model_size, sized_systems if is_sweep else self.systems))) and max(sizes) > 10 * min(
            sizes
        ) > 0:
            _set_log_x_scale(axes)
        sentences = [
            f"Each point is one system, on the {self.leaderboard.split} queries.",
            "Bars are one standard deviation over seeds." * self.has_seeds,
            "A line joins the sizes of one system." * (len(set(series_labels)) < len(series_labels)),
            "A horizontal line is a system without a size option."
            * (is_sweep and len(sized_systems) < len(self.systems)),
        ]
        return _Chart(_add_legend(figure), f"{self.measure} against model size", sentences)

    def frontier(self, recommendation: Recommendation | None) -> _Chart | None:
        if len(self.leaderboard.generative) < 2:
            return None
        figure, (axes,) = _create_panels(1)
        frontier_systems, cost = compute_frontier(self.leaderboard), self.leaderboard.cost

        def plot_systems(systems: Sequence[System], **style: Any) -> None:
            system_costs = [get_mean_cost(system, cost) for system in systems]
            axes.plot(system_costs, [system.score(self.measure) for system in systems], **style)

        plot_systems(frontier_systems, color="black", linewidth=0.8, drawstyle="steps-post")
        if dominated_systems := [system for system in self.leaderboard.generative if system not in frontier_systems]:
            plot_systems(dominated_systems, color="#aaaaaa", marker=".", linestyle="none", label="dominated")
        for system in self.systems:
            if system in frontier_systems or (not system.factors["docid"] and cost != "nodes"):
                plot_systems(
                    [system],
                    **Style(self.style[system], linestyle="none", label=remove_control_characters(system.label)),
                )
        if recommendation:
            plot_systems([recommendation.system], color="black", marker="o", markersize=12, fillstyle="none")
        axes.set(xlabel=COST_NAMES[cost], ylabel=self.measure)
        sentences = [
            describe_frontier(self.leaderboard),
            "The line joins the frontier." * (len(frontier_systems) > 1),
            "The ring marks the recommended system." * bool(recommendation),
        ]
        return _Chart(_add_legend(figure), f"{self.measure} against cost", sentences)

    def plot_exposure(self) -> _Chart:
        seen_doc_ids, query_results = self.leaderboard.first.seen_doc_ids, self.leaderboard.first.answers
        is_seen = np.array([not seen_doc_ids.isdisjoint(query_result.relevant) for query_result in query_results])
        figure, axes = _create_row_axes(self.systems)
        groups = ("seen", is_seen, -0.15), ("unseen", ~is_seen, 0.15)
        for (name, query_mask, row_offset), style in zip(groups, make_styles(2), strict=True):
            for row, system in enumerate(self.systems if query_mask.any() else []):
                values = system.values(self.measure)
                estimate = mean_with_interval(values[:, query_mask])
                estimate = estimate._replace(low=max(estimate.low, 0), high=min(estimate.high, max(1, values.max())))
                label = f"{name} ({format_count(int(query_mask.sum()), 'query', 'queries')})"
                _plot_interval(axes, row + row_offset, estimate, label=label, **style)
        axes.set_xlabel(self.per_query_label)
        caption = (
            "A query counts as seen if one of its relevant documents had a real training query. "
            f"Bars are uncorrected {LEVEL:.0%} intervals."
        )
        return _Chart(_add_legend(figure), f"{self.measure} on seen and unseen documents", [caption])

    def plot_history(self, field: str, label: str) -> _Chart | None:
        """Plot `field` of `HistoryPoint` against the step, with a panel for each stage and a line for each run."""
        curves: dict[str, dict[tuple[System, Run], list[tuple[int, float]]]] = {}
        for system in self.systems:
            for run in system.runs:
                for point in run.history:
                    if (value := getattr(point, field)) is not None:
                        curves.setdefault(point.stage, {}).setdefault((system, run), []).append((point.step, value))
        if not curves:
            return None
        figure, panels = _create_panels(len(curves), shares_x=False)
        for axes, (stage, stage_curves) in zip(panels, curves.items(), strict=True):
            for (system, _), curve in stage_curves.items():
                style = Style(self.style[system], linewidth=1.1, markevery=max(1, len(curve) // 10))
                axes.plot(*zip(*curve, strict=True), label=remove_control_characters(system.label), **style)
            axes.set(title=fill(remove_control_characters(stage), 32), xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for axes in panels[::_PANELS_PER_ROW]:
            axes.set_ylabel(label)
        caption = (
            "Each point is the mean loss since the previous point."
            if field == "loss"
            else "Each point is an estimate from a fixed sample of the dev queries, with a narrow beam."
        )
        sentences = [caption, "Each seed has its own line." * self.has_seeds]
        return _Chart(_add_legend(figure), f"{label[0].upper()}{label[1:]} by step", sentences)


def _deduplicate(labels: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(labels))


def _get_parameter_millions(system: System) -> float:
    return system.mean(lambda run: run.metadata.training.get("parameters", 0) / 1e6)


def _compute_mean_curve(system: System) -> np.ndarray:
    """Return the mean rate and distortion, [prefix lengths, 2]. A shorter curve is padded with its last point."""
    curves = [[(point.rate, point.distortion) for point in run.metadata.bottleneck] for run in system.runs]
    max_length = max(map(len, curves))
    return np.mean([curve + curve[-1:] * (max_length - len(curve)) for curve in curves], axis=0)


def _create_panels(panel_count: int, shares_x: bool = True) -> tuple[Figure, list[Axes]]:
    column_count = min(panel_count, _PANELS_PER_ROW)
    row_count = -(-panel_count // column_count)
    figure = Figure((_WIDTH * (1 if panel_count == 1 else 0.65 * column_count), _HEIGHT * row_count))
    panels = list(figure.subplots(row_count, column_count, sharex=shares_x, sharey=True, squeeze=False).flat)
    figure.subplots_adjust(wspace=0.08, hspace=0.35)
    for unused_axes in panels[panel_count:]:
        unused_axes.remove()
    return figure, panels[:panel_count]


def _create_row_axes(systems: Sequence[System]) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, 0.6 + 0.3 * len(systems)))
    axes = figure.subplots()
    axes.set_yticks(range(len(systems)), [remove_control_characters(system.label) for system in systems])
    axes.set_ylim(len(systems) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)
    return figure, axes


def _plot_interval(axes: Axes, row: float, estimate: Estimate, **style: Any) -> None:
    error_lengths = np.nan_to_num([[estimate.value - estimate.low], [estimate.high - estimate.value]], posinf=0).clip(0)
    axes.errorbar(estimate.value, row, xerr=error_lengths, capsize=2.5, **Style(style, linestyle="none"))


def _set_log_x_scale(axes: Axes) -> None:
    axes.set_xscale("log")
    # The default labels are TeX, which is disabled.
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _add_legend(figure: Figure) -> Figure:
    artists: list[Any] = [artist for axes in figure.axes for artist in (*axes.containers, *axes.lines)]
    handles = {
        label: artist
        for artist in artists
        if not (label := str(artist.get_label())).startswith(("_child", "_nolegend"))
    }
    if handles:
        legend_options: Style = {
            "loc": "upper left",
            "bbox_to_anchor": (1.02, 1),
            "borderaxespad": 0,
            "handlelength": 2.6,
        }
        figure.axes[:_PANELS_PER_ROW][-1].legend(list(handles.values()), list(handles), **legend_options)
    return figure


def _serialize_figure(figure: Figure, file_format: str, date_field: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, bbox_inches="tight", metadata={date_field: None})
    return buffer.getvalue()
