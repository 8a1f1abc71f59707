"""Plots, as SVG whose text stays text."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

BINS = 15
MAX_POINTS = 2000
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # The same run gives the same file.
    "text.parse_math": False,  # Names may hold dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
}
_DIAGONAL: dict[str, Any] = {"color": "#777777", "linestyle": "--", "linewidth": 1}


def draw_svg(draw: Callable[[Axes], None], size: tuple[float, float] | None = None) -> bytes:
    """With a `size` in inches, the margins fit the labels."""
    # The reset is because a user's matplotlibrc could ask for LaTeX.
    with style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # Browsers have it.
        figure = Figure(figsize=size or (4.8, 3.4), layout="constrained" if size else None)
        # Fixed margins where they do: a layout engine draws everything twice.
        draw(figure.add_subplot() if size else figure.add_axes((0.17, 0.15, 0.79, 0.76)))
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def data_uri(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _plot[**P](draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        return data_uri(draw_svg(lambda axes: draw(axes, *args, **kwargs)))

    return render


def curve(history: Sequence[Mapping[str, float]], key: str) -> dict[float, float]:
    """Step -> value. The first entry of a step counts: a later one scores the restored best checkpoint."""
    return dict(sorted({entry["step"]: entry[key] for entry in reversed(history) if key in entry}.items()))


@_plot
def learning_curves(axes: Axes, title: str, training: dict[float, float], validation: dict[float, float]) -> None:
    for label, points, colour in (("Training", training, "C0"), ("Validation", validation, "C1")):
        if points:
            marker = "o" if len(points) <= 30 else ""
            axes.plot(list(points), list(points.values()), label=label, color=colour, marker=marker, markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set(xlabel="Training step", ylabel=title)
    axes.legend()


@_plot
def reliability(axes: Axes, confidence: np.ndarray, correct: np.ndarray) -> None:
    rows, stated, right = (
        np.histogram(confidence, BINS, (0, 1), weights=weights)[0] for weights in (None, confidence, correct * 1.0)
    )
    filled = rows > 0
    axes.bar((np.arange(BINS) + 0.5) / BINS, rows / rows.sum(), 0.9 / BINS, color="#c9d3dd", label="Share of rows")
    axes.plot([0, 1], [0, 1], label="Ideal", **_DIAGONAL)
    axes.plot(stated[filled] / rows[filled], right[filled] / rows[filled], "o-", markersize=4, label="Model")
    axes.set(xlabel="Confidence", ylabel="Answers that are right", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=3, columnspacing=1)


@_plot
def predicted_against_true(axes: Axes, labels: np.ndarray, answers: np.ndarray) -> None:
    shown = np.random.default_rng(0).permutation(len(labels))[:MAX_POINTS]
    ends = [min(labels.min(), answers.min()), max(labels.max(), answers.max())]
    axes.plot(labels[shown], answers[shown], "o", markersize=3, markeredgewidth=0, alpha=0.4)
    axes.plot(ends, ends, **_DIAGONAL)
    axes.locator_params(nbins=6)
    axes.set(xlabel="Given value", ylabel="Model's value")
