"""Writes what people read in a comparison's folder. All of it is made anew from the stored runs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxpoolbert.comparison import presenting
from maxpoolbert.comparison.folder import MARKDOWN_FILE, PAGE_FILE, PLOTS_FOLDER, RESULTS_FILE, ComparisonFolder
from maxpoolbert.comparison.naming import task_names
from maxpoolbert.comparison.plots import plots_of
from maxpoolbert.comparison.records import Run, digest_of
from maxpoolbert.comparison.summary import Summary, Table, summarise
from maxpoolbert.files import written_whole
from maxpoolbert.report.page import templates
from maxpoolbert.report.plots import data_uri
from maxpoolbert.tables import write_table

_TEXT_COLUMNS = ("Variant", "Against", "Verdict")
_PLOT_FILE = re.compile(r"[a-z0-9-]+-[0-9a-f]{6}-(seeds|sizes)\.svg")


def write_reports(folder: ComparisonFolder, runs: Sequence[Run]) -> tuple[Summary, str]:
    """Returns the figures, and their text for a terminal."""
    summary = summarise(folder, runs)
    _write_results(folder.path / RESULTS_FILE, runs)
    sections = [_section(table) for table in summary.tables]
    images = {plot["file"]: plot["svg"] for section in sections for plot in section["plots"]}
    for stale in folder.path.glob(f"{PLOTS_FOLDER}/*.svg"):
        if _PLOT_FILE.fullmatch(stale.name) and f"{PLOTS_FOLDER}/{stale.name}" not in images:
            stale.unlink()

    environment = templates("maxpoolbert.comparison")
    environment.filters |= {"markdown": presenting.markdown, "latex": presenting.latex, "data_uri": data_uri}
    environment.globals |= {"text_columns": _TEXT_COLUMNS}
    values = {
        "sections": sections,
        "headline": presenting.headline(summary),
        "comparisons": summary.comparisons,
        "environments": presenting.environments(runs),
    }
    values["latex_table"] = environment.get_template("table.tex.jinja").render(values)
    pages = {MARKDOWN_FILE: "comparison.md.jinja", PAGE_FILE: "comparison.html.jinja"}
    texts = {name: environment.get_template(template).render(values) + "\n" for name, template in pages.items()}
    for name, content in (images | {name: text.encode(errors="replace") for name, text in texts.items()}).items():
        with written_whole(folder.path / name) as staged:
            staged.write_bytes(content)
    ending = f"{values['headline']}\nReport: {folder.path / PAGE_FILE}"
    return summary, "\n\n".join([*map(_for_terminal, sections), ending])


def _section(table: Table) -> dict[str, Any]:
    words = "-".join(re.findall("[a-z0-9]+", table.title.lower()))[:40] or "task"
    stem = f"{PLOTS_FOLDER}/{words}-{digest_of([table.title, table.is_mean and table.scored_on])[:6]}"
    plots = [
        {"caption": caption, "svg": svg, "file": f"{stem}-{kind}.svg"}
        for kind, (caption, svg) in zip(("seeds", "sizes"), plots_of(table).items(), strict=False)
    ]
    return {"table": table, "rows": presenting.rows_of(table), "notes": presenting.notes_of(table), "plots": plots}


def _for_terminal(section: dict[str, Any]) -> str:
    table, rows = section["table"], section["rows"]
    columns = [name for name in rows[0] if name not in ("Added parameters", "Time a run")]
    cells = [columns, *([presenting.one_line(row[name]) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in cells]
    text = "\n".join([f"{table.title}: {table.metric} on {table.scored_on}", *lines, *section["notes"]])
    return text.replace("−", "-").replace("–", "-")  # Not every console's encoding has them.


def _write_results(path: Path, runs: Sequence[Run]) -> None:
    names = task_names(run.task for run in runs)
    groups = [
        [
            {"task": names[run.task.digest], "head": run.variant.settings["head"], "seed": run.seed},
            {name: str(value) for name, value in run.variant.settings.items() if name != "head"},
            {"status": "finished" if run.error is None else "failed"},
            run.scores,
            {"collapsed": str(run.collapsed), "added_parameters": run.added_parameters, "seconds": run.seconds},
            run.environment,
            {f"{name}_version": version for name, version in run.variant.versions.items()},
            {"data": run.task.digest, "run": run.name, "error": run.error},
        ]
        for run in sorted(runs, key=lambda run: (names[run.task.digest], run.variant.key, run.seed))
    ]
    columns = [name for parts in zip(*groups, strict=True) for name in dict.fromkeys(n for part in parts for n in part)]
    rows = [{name: value for part in parts for name, value in part.items() if value is not None} for parts in groups]
    write_table(path, columns or ["task", "head", "seed"], ([row.get(name, "") for name in columns] for row in rows))
