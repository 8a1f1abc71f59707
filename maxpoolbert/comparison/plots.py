"""A comparison's plots, as SVG in the look of the training report."""

import textwrap
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from maxpoolbert.comparison.naming import variant_names
from maxpoolbert.comparison.summary import Table
from maxpoolbert.console import printable
from maxpoolbert.report.plots import draw_svg

_WIDTH = 6.4
_LABEL_CHARACTERS = 32


def plots_of(table: Table) -> dict[str, bytes]:
    """By caption."""
    drawn = [series for series in table.series if series.scores]
    lines = sum(max(2, _label(series.name).count("\n") + 1) for series in drawn)
    plots = (
        {"Each seed's score": draw_svg(lambda axes: _seeds(axes, table), (_WIDTH, 0.9 + 0.2 * lines))} if drawn else {}
    )
    if len({series.variant.settings.get("train_size") for series in drawn}) > 1:
        height = 3.4 + 0.2 * len(_curves(table))
        plots["Score by training size"] = draw_svg(lambda axes: _sizes(axes, table), (_WIDTH, height))
    return plots


def _seeds(axes: Axes, table: Table) -> None:
    """A row for each variant. Within a row a seed keeps its height, so that pairs can be told."""
    drawn = [series for series in table.series if series.scores]
    seeds = sorted({seed for series in drawn for seed in series.scores})
    offsets = dict(zip(seeds, np.linspace(-0.3, 0.3, len(seeds) + 2)[1:-1], strict=True))
    for row, series in enumerate(drawn):
        scores, colour = 100 * np.array([*series.measured.values()]), "#777777" if series.is_baseline else "C0"
        heights = [row + offsets[seed] for seed in series.measured]
        axes.plot(scores, heights, "o", color=colour, markersize=5, markeredgewidth=0, alpha=0.75)
        axes.vlines(scores.mean(), row - 0.35, row + 0.35, color="#1c2128")
    axes.set_yticks(range(len(drawn)), [_label(series.name) for series in drawn])
    axes.locator_params(axis="x", nbins=6)
    axes.set(xlabel=f"{table.metric} (dots: seeds; bar: mean)", ylim=(len(drawn) - 0.5, -0.5))


def _curves(table: Table) -> dict[str, list[tuple[float, list[float]]]]:
    """For each variant apart from its size: the training rows, and the seeds' scores."""
    names = variant_names([series.variant for series in table.series], leave_out="train_size")
    curves = defaultdict(list)
    for series in filter(lambda series: series.scores, table.series):
        rows = float(np.mean([run.scores["train_samples"] for run in series.finished]))
        curves[names[series.variant.key]].append((rows, [100 * score for score in series.measured.values()]))
    return curves


def _sizes(axes: Axes, table: Table) -> None:
    curves = _curves(table)
    for index, (name, points) in enumerate(curves.items()):
        rows, scores = zip(*sorted(points), strict=True)
        look, label = f"C{index % 10}-{'os^D'[index // 10 % 4]}", _label(name, 2 * _LABEL_CHARACTERS)
        axes.plot(rows, [*map(np.mean, scores)], look, markersize=4, label=label)
        axes.fill_between(rows, [*map(min, scores)], [*map(max, scores)], color=f"C{index}", alpha=0.15, linewidth=0)
    sizes = sorted({round(rows) for points in curves.values() for rows, _ in points})
    ticks = [size for size, smaller in zip(sizes, [0, *sizes], strict=False) if size > 1.25 * smaller]
    axes.set(xscale="log", xlabel="Training rows (line: mean; band: lowest to highest seed)", ylabel=table.metric)
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.figure.legend(loc="outside lower center")


def _label(name: str, width: int = _LABEL_CHARACTERS) -> str:
    return textwrap.fill(printable(name), width, max_lines=6)
