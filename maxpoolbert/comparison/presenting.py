"""A summary's figures as rows of plain text, and that text made safe for Markdown and LaTeX."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from maxpoolbert.comparison.records import Run
from maxpoolbert.comparison.statistics import Difference
from maxpoolbert.comparison.summary import Series, Summary, Table
from maxpoolbert.console import printable

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "`": r"\textasciigrave{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "−": "$-$", "–": "--"}


def rows_of(table: Table) -> list[dict[str, str]]:
    """A row for each comparison, or for a variant without one. Columns that would say nothing are left out."""
    rows = [
        {
            "Variant": series.name,
            "Seeds": str(len(series.scores)),
            "Score": _score(series),
            "Against": baseline,
            **_difference(series, series.differences.get(baseline)),
            **_costs(series),
        }
        for series in table.series
        for baseline in [*series.differences] or [""]
    ]
    idle = {name for name in ("Collapsed", "Failed") if all(row[name] == "0" for row in rows)}
    if len({row["Against"] for row in rows} - {""}) < 2 and sum(series.is_baseline for series in table.series) < 2:
        idle.add("Against")
    if table.is_mean:
        idle |= {"Added parameters", "Time a run"}
    return [{name: text for name, text in row.items() if name not in idle} for row in rows]


def _score(series: Series) -> str:
    scores = 100 * np.array([*series.measured.values()])
    if len(scores) < 2:
        return _number(scores[0]) if len(scores) else "–"
    return f"{_number(scores.mean())} ± {scores.std(ddof=1):.2f}"


def _difference(series: Series, difference: Difference | None) -> dict[str, str]:
    if difference is None:
        verdict = "baseline" if series.is_baseline else "no pair yet"
        return {"Difference": "", "Interval": "", "Verdict": verdict}
    ends = [_number(100 * end, "+") for end in difference.interval or ()]
    says_nothing = difference.interval is None or difference.interval[1] - difference.mean >= 1
    paired = f" ({difference.seeds} paired)" if difference.seeds < len(series.scores) else ""
    return {
        "Difference": _number(100 * difference.mean, "+") + paired,
        "Interval": "too few seeds" if says_nothing else " to ".join(ends),
        "Verdict": difference.verdict,
    }


def _costs(series: Series) -> dict[str, str]:
    seconds = [run.seconds for run in series.finished if run.seconds is not None]
    return {
        "Added parameters": f"{series.finished[0].added_parameters:,}" if series.finished else "–",
        "Time a run": duration(float(np.median(seconds))) if seconds else "–",
        "Collapsed": str(sum(run.collapsed for run in series.runs)),
        "Failed": str(len(series.runs) - len(series.finished)),
    }


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}z.2f}".replace("-", "−")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def headline(summary: Summary) -> str:
    verdicts = Counter(
        difference.verdict
        for table in summary.tables
        for series in table.series
        for difference in series.differences.values()
    )
    if not verdicts:
        return "No variant has finished a seed together with its baseline, so there is nothing to compare."
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("better", "worse", "cannot tell"))
    advice = " More seeds, more scored rows or fewer comparisons narrow an interval." * bool(verdicts["cannot tell"])
    return f"Against the baseline: {counts}.{advice}"


def notes_of(table: Table) -> list[str]:
    failed = [(series, run) for series in table.series for run in series.runs if run.error is not None]
    return [*(f"{series.name}, seed {run.seed} failed: {run.error}" for series, run in failed), *table.warnings]


def environments(runs: Sequence[Run]) -> list[str]:
    form = "{hardware}, {precision}; maxpoolbert {maxpoolbert}, torch {torch}, transformers {transformers}"
    counts = Counter(form.format_map(run.environment) for run in runs if run.error is None)
    return [f"{count:,} run{'s' * (count > 1)} on {environment}" for environment, count in counts.most_common()]


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def markdown(text: str) -> str:
    """An underscore inside a word is already plain. A word joiner keeps GitHub from making links."""
    escaped = re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return re.sub(r"(?i)(:(?=//)|www(?=\.)|@)", "\\1&#8288;", escaped)


def latex(text: str) -> str:
    return one_line(text).translate(str.maketrans(_LATEX))
