"""One comparison, top to bottom: expand the grid, check it, train what is missing, report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxpoolbert.comparison.cell import Cell, rehearse
from maxpoolbert.comparison.cluster import cluster_workers
from maxpoolbert.comparison.folder import ComparisonFolder, Questions
from maxpoolbert.comparison.grid import Flags, choose_baseline, choose_seeds, expand, listed
from maxpoolbert.comparison.naming import variant_names
from maxpoolbert.comparison.records import Run, TaskRecord, Variant
from maxpoolbert.comparison.scheduling import Schedule
from maxpoolbert.comparison.summary import USUAL_BASELINE, Summary
from maxpoolbert.comparison.tasks import load_tasks
from maxpoolbert.comparison.variants import Variants, setting
from maxpoolbert.comparison.workers import Worker, local_workers
from maxpoolbert.comparison.writing import write_reports
from maxpoolbert.console import say
from maxpoolbert.errors import UserError
from maxpoolbert.tables import TableSource
from maxpoolbert.training.sources import describe


@dataclass
class ComparisonResult:
    output_dir: Path
    runs: list[Run]  # All that the folder holds.
    report: Summary
    trained: int  # The runs that this call found missing.
    failed: int  # Of those.
    summary: str


def compare(
    tasks: TableSource | Sequence[TableSource] | None = None,
    *,
    output_dir: str | os.PathLike[str],
    heads: str | Sequence[str] | None = None,
    seeds: int | Sequence[int | str] | None = None,
    backbones: Sequence[str | os.PathLike[str]] | None = None,
    recipes: Sequence[str] | None = None,
    train_sizes: Sequence[int | str] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    baseline: Mapping[str, Any] | Sequence[str] | None = None,
    metric: str | None = None,
    keep_models: bool = False,
    report_only: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    cluster_options: Mapping[str, Any] | Sequence[str] = (),
    **flags: Any,
) -> ComparisonResult:
    """Trains a grid and reports on it, as `maxpoolbert compare` does. `flags` are training flags for every run.

    A task is a GLUE name, a file, a `datasets.Dataset` or a data frame. `seeds` is a count, or a list of seeds.
    """
    folder, changes = ComparisonFolder(output_dir), choose_baseline(baseline)
    if report_only:
        if not folder.exists:
            raise UserError(f"{output_dir} holds no comparison. Check --output_dir, or leave out --report_only.")
        runs = folder.runs()
        with folder.changed_questions() as questions:
            _ask(questions, runs if baseline else [], changes, _metrics([run.task for run in runs], metric))
        return _report(folder, [])
    _check_workers(workers, cluster, cluster_options)
    chosen_seeds = choose_seeds(seeds, flags.pop("seed", None))
    axes = {"backbones": backbones, "recipes": recipes, "train_sizes": train_sizes, "heads": heads}
    variants, asked = _variants(expand(flags, [*axes.items(), *(vary or {}).items()]), changes)
    loaded = load_tasks(listed(tasks), flags)
    metrics = _metrics([task.record for task in loaded], metric)
    # A task's cells follow each other, so that its tokens are reused. Within a seed, pairs finish together.
    cells = [
        Cell(Run(task.record, variant, seed), variant_flags, task, folder, keep_models)
        for task in loaded
        for seed in chosen_seeds
        for variant, variant_flags in variants
    ]
    missing = [cell for cell in cells if not folder.has_finished(cell.run)]
    names = variant_names([variant for variant, _ in variants])
    for cell in {cell.run.task.digest: cell for cell in cells}.values():
        say(describe(cell.task.rows_for(cell.prepare()[0], None)))
    for cell in missing:
        cell.prepare()
    say(f"Variants: {'; '.join(names.values())}\nSeeds: {', '.join(map(str, chosen_seeds))}")
    say(f"Runs: {len(cells):,}, of which {len(cells) - len(missing):,} have finished and {len(missing):,} are to do.")
    if any(variant.settings.get("train_sampling_strategy") == "group_by_length" for variant, _ in variants):
        say("group_by_length shares dropout's random numbers, so a seed's heads differ in batch order.")
    if keep_models and len(missing) < len(cells):
        say("Finished runs are not trained again, so --keep_models applies to the others alone.")

    pool = _workers(folder, workers, cluster, cluster_options, use_cpu=bool(flags.get("use_cpu"))) if missing else []
    try:
        samples = {cell.run.series: cell for cell in reversed(missing)}
        seconds = dict(zip(samples, pool[0].call(rehearse, list(samples.values())), strict=True)) if missing else {}
        with folder.changed_questions() as questions:
            _ask(questions, [cell.run for cell in cells if cell.run.variant.key in asked], changes, metrics)
            _ask_for_mean(questions, [task.record.digest for task in loaded])
        if missing:
            Schedule(missing, seconds, lambda run: f"{run.task.name}, {names[run.variant.key]}, seed {run.seed}").run(
                pool
            )
    finally:
        for worker in pool:
            worker.close()
    return _report(folder, missing)


def _variants(grid: list[Flags], changes: Flags) -> tuple[list[tuple[Variant, Flags]], set[str]]:
    """The distinct variants with their flags, each after its baseline; and the keys of those that were asked for."""
    settle = Variants().settle
    distinct: dict[str, tuple[Variant, Flags]] = {}
    asked = set()
    for flags in grid:
        for variant, settled in (settle(flags | changes), settle(flags)):
            distinct.setdefault(variant.key, (variant, settled))
        asked.add(variant.key)
    return list(distinct.values()), asked


def _metrics(tasks: Sequence[TaskRecord], metric: str | None) -> dict[str, str]:
    """The chosen metric, for the tasks that have it."""
    if metric is None:
        return {}
    known = dict.fromkeys(name for task in tasks for name in task.metrics if name != "mse")  # Higher must be better.
    if metric.lower() not in known:
        raise UserError(f"Set --metric to one of: {', '.join(known)}.")
    return {task.digest: metric.lower() for task in tasks if metric.lower() in task.metrics}


def _ask(questions: Questions, runs: Sequence[Run], changes: Flags, metrics: Mapping[str, str]) -> None:
    stored = {name: setting(name, value) for name, value in changes.items()}
    baselines = questions.baselines | {run.series: stored for run in runs}
    questions.baselines = {series: baseline for series, baseline in baselines.items() if baseline != USUAL_BASELINE}
    questions.metrics |= metrics


def _ask_for_mean(questions: Questions, tasks: list[str]) -> None:
    if len(tasks) > 1 and not any(set(tasks) == set(group) for group in questions.means):
        questions.means.append(tasks)


def _check_workers(workers: int | None, cluster: str | None, cluster_options: Any) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("A comparison uses every GPU by itself. Start it without a launcher.")
    if workers is not None and workers < (1 if cluster else 0):
        raise UserError("--workers is the number of runs at a time. Set it to 1 or more.")
    if cluster_options and not cluster:
        raise UserError("--cluster_options needs --cluster slurm.")


def _workers(
    folder: ComparisonFolder, count: int | None, cluster: str | None, options: Any, *, use_cpu: bool
) -> list[Worker]:
    if cluster is None:
        return local_workers(count, use_cpu=use_cpu)
    return cluster_workers(cluster, count, options, folder.untracked(folder.work) / "jobs", use_cpu=use_cpu)


def _report(folder: ComparisonFolder, tried: Sequence[Cell]) -> ComparisonResult:
    with folder.lock("folder"):
        runs = folder.runs()
        report, text = write_reports(folder, runs)
    failed = sum(not folder.has_finished(cell.run) for cell in tried)
    return ComparisonResult(folder.path, runs, report, len(tried), failed, text)
