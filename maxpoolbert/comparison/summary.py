"""Sorts a folder's runs into tables, and compares each variant with its baseline."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from configuration_maxpoolbert import HEADS
from maxpoolbert.comparison.folder import ComparisonFolder
from maxpoolbert.comparison.naming import CONDITIONAL, shared_settings, task_names, variant_names, varying
from maxpoolbert.comparison.records import Run, Variant
from maxpoolbert.comparison.statistics import Difference, resampled_scores
from maxpoolbert.problems import Problem
from maxpoolbert.report.page import METRICS

USUAL_BASELINE = {"head": "cls"}


@dataclass
class Series:
    """A variant's runs on one task, or their mean over several."""

    variant: Variant
    runs: list[Run]
    scores: dict[int, np.ndarray]  # By finished seed: the score, then its resamples.
    baseline: dict[str, Any]  # The settings that turn this variant into its baseline.
    name: str = ""
    differences: dict[str, Difference] = field(default_factory=dict)  # By the baseline's name.
    is_baseline: bool = False

    @property
    def measured(self) -> dict[int, float]:
        return {seed: float(scores[0]) for seed, scores in sorted(self.scores.items())}

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.error is None]


@dataclass
class Table:
    title: str
    metric: str
    scored_on: str
    series: list[Series]
    rows: int = 0  # The fewest that a run was scored on.
    is_mean: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def settings(self) -> list[str]:
        return shared_settings([series.variant for series in self.series])


@dataclass
class Summary:
    tables: list[Table]
    comparisons: int  # That the intervals are corrected for.


def summarise(folder: ComparisonFolder, runs: Sequence[Run]) -> Summary:
    questions, names = folder.questions(), task_names(run.task for run in runs)
    by_task = {}
    for digest in sorted(names, key=lambda digest: names[digest].casefold()):
        own = [run for run in runs if run.task.digest == digest]
        metric = questions.metrics.get(digest, own[0].task.metrics[0])
        by_task[digest] = _task_table(folder, names[digest], own, metric, questions.baselines)
    tables = [*by_task.values(), *_mean_tables(by_task, questions.means)]
    pairs = [(table, *pair) for table in tables for pair in _pairs(table)]
    comparisons = sum(len(differences) > 1 for *_, differences in pairs)
    for table, series, baseline, differences in pairs:
        series.differences[baseline.name] = Difference.estimate(differences, rows=table.rows, comparisons=comparisons)
    return Summary(tables, comparisons)


def _task_table(
    folder: ComparisonFolder, title: str, runs: list[Run], metric: str, baselines: Mapping[str, dict[str, Any]]
) -> Table:
    task, finished = runs[0].task, [run for run in runs if run.error is None]
    predictions = [folder.predictions(run) for run in finished]
    series = {run.series: Series(run.variant, [], {}, baselines.get(run.series, USUAL_BASELINE)) for run in runs}
    for run in sorted(runs, key=lambda run: run.seed):
        series[run.series].runs.append(run)
    if not finished:
        return Table(title, METRICS[metric][0], f"the {task.scored} rows", list(series.values()))
    resampled = resampled_scores(predictions, Problem(task.problem), task.classes, metric)
    for run, scores in zip(finished, resampled, strict=True):
        series[run.series].scores[run.seed] = scores
    fewest, most = (pick(len(each.labels) for each in predictions) for pick in (min, max))
    rows = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    varies = len({each.scored.tobytes() for each in predictions}) > 1
    scored_on = f"{rows} {task.scored} rows" + ", which differ from run to run" * varies
    return Table(title, METRICS[metric][0], scored_on, list(series.values()), fewest)


def _mean_tables(by_task: Mapping[str, Table], groups: Sequence[Sequence[str]]) -> list[Table]:
    """For tasks that were asked for together: the variants and seeds that have finished on all of them."""
    found: list[tuple[set[str], dict[str, set[int]]]] = []
    tables = []
    for group in sorted(groups, key=len, reverse=True):
        parts = [table for digest, table in by_task.items() if digest in group]
        by_variant = defaultdict(list)
        for series in (series for table in parts for series in table.series):
            by_variant[series.variant.key].append(series)
        means = [_mean(series) for series in by_variant.values() if len(series) == len(group)]
        means = [mean for mean in means if mean.scores]
        seeds = {mean.variant.key: set(mean.scores) for mean in means}
        # A grid that has gained a task gets one mean, once the new task has caught up.
        if means and not any(set(group) < tasks and seeds == theirs for tasks, theirs in found):
            found.append((set(group), seeds))
            scored_on, rows = ", ".join(table.title for table in parts), sum(table.rows for table in parts)
            tables.append(Table(f"Mean of {len(parts)} tasks", "Mean score", scored_on, means, rows, is_mean=True))
    return tables


def _mean(parts: Sequence[Series]) -> Series:
    seeds = set.intersection(*(set(part.scores) for part in parts))
    scores = {seed: np.mean([part.scores[seed] for part in parts], axis=0) for seed in seeds}
    runs = [run for part in parts for run in part.runs if run.seed in seeds]
    return Series(parts[0].variant, runs, scores, parts[0].baseline)


def _pairs(table: Table) -> list[tuple[Series, Series, np.ndarray]]:
    """Names and orders the table's series. Returns each with its baseline, and their differences seed by seed."""
    variants = [series.variant for series in table.series]
    names, axes = variant_names(variants), varying(variants)
    table.series.sort(key=lambda series: _order(series.variant, axes))
    pairs = []
    for series in table.series:
        series.name = names[series.variant.key]
        series.is_baseline = _is_baseline(series.variant, series)
        for other in [] if series.is_baseline else table.series:
            seeds = sorted(series.scores.keys() & other.scores.keys())
            if seeds and _is_baseline(other.variant, series):
                pairs.append((series, other, np.array([series.scores[seed] - other.scores[seed] for seed in seeds])))
                if not table.is_mean and _mixes_hardware(series, other):
                    table.warnings.append(f"{series.name} and its baseline ran on different hardware or precision.")
    return pairs


def _is_baseline(candidate: Variant, series: Series) -> bool:
    ours, theirs, changes = series.variant.identity, candidate.identity, series.baseline
    for name in ours.keys() | theirs.keys() | changes.keys():
        if name in CONDITIONAL and not (name in theirs and (name in ours or name in changes)):
            continue
        if name in changes and series.variant.settings.get(name) != changes[name]:
            if candidate.settings.get(name) != changes[name]:
                return False
        elif ours.get(name) != theirs.get(name):
            return False
    return True


def _mixes_hardware(*pair: Series) -> bool:
    used = defaultdict(set)
    for run in (run for series in pair for run in series.finished):
        chosen = {"bf16", "fp16"} & {name for series in pair for name in series.variant.settings}
        used[run.seed].add((run.environment["hardware"], None if chosen else run.environment["precision"]))
    return any(len(kinds) > 1 for kinds in used.values())


def _order(variant: Variant, axes: Sequence[str]) -> list[Any]:
    """Variants that share a baseline lie together, and `cls` comes first."""

    def rank(name: str) -> tuple[int, float, str]:
        value = variant.identity.get(name)
        if name == "train_size" and not isinstance(value, int):
            return (3, 0, "") if value is None else (0, int(value.removesuffix("/class")), "")
        return (0, 0, "") if value is None else (1, value, "") if isinstance(value, int | float) else (2, 0, str(value))

    heads = ["cls", *HEADS, variant.settings["head"]]
    outer, inner = ([rank(name) for name in axes if (name in CONDITIONAL) == late] for late in (False, True))
    return [*outer, heads.index(variant.settings["head"]), *inner]
