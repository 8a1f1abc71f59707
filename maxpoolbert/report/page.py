"""Gathers the figures of a report and writes its page."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape

from maxpoolbert.data.task import Task
from maxpoolbert.files import written_whole
from maxpoolbert.metrics import calibration_error, metric_names
from maxpoolbert.problems import Problem, confidence
from maxpoolbert.report import automation, plots
from maxpoolbert.report.classes import Outcomes
from maxpoolbert.report.evaluation import Evaluation
from maxpoolbert.report.scores import RESAMPLES, baseline_answer, estimate_scores
from maxpoolbert.report.suspects import find_suspects

_CONFUSIONS = 10
_SUSPECTS = 20
METRICS = {
    "accuracy": ("Accuracy", "The share of rows whose whole answer is right."),
    "f1": ("F1", "Precision and recall of the positive class in one number; 1 is perfect."),
    "macro_f1": ("Macro-F1", "The mean of the classes' F1: a rare class counts as much as a common one."),
    "micro_f1": ("Micro-F1", "F1 over all labels together: common ones count most."),
    "matthews_correlation": ("Matthews correlation", "Agreement with the labels: 0 is chance, 1 is perfect."),
    "pearson": ("Pearson correlation", "How closely answers follow the given values: 0 is chance, 1 is perfect."),
    "spearmanr": ("Spearman correlation", "The same, for the order of the rows alone."),
    "mse": ("Mean squared error", "Lower is better; 0 is perfect."),
}


def write_report(
    path: Path,
    task: Task,
    evaluations: Sequence[Evaluation],
    *,
    history: Sequence[Mapping[str, float]],
    settings: Mapping[str, object],
    thresholds: Sequence[float] | None = None,
) -> None:
    """Writes one HTML file. `history` is the Trainer's `state.log_history`. The page quotes rows of the data."""
    environment = templates("maxpoolbert.report")
    environment.filters |= {
        "number": _number,
        "thousands": "{:,}".format,
        "percent": "{:.1%}".format,
        "cutoff": f"{{:.{automation.DECIMALS}f}}".format,
        "label": partial(_label, task),
    }
    page = environment.get_template("report.html.jinja").render(
        task=task,
        regression=task.problem is Problem.REGRESSION,
        multi_label=task.problem is Problem.MULTI_LABEL,
        sections=[_section(task, evaluation) for evaluation in evaluations if len(evaluation.split)],
        curves=_curves(task, history),
        settings=settings,
        thresholds=thresholds,
        metrics=METRICS,
        resamples=RESAMPLES,
        max_points=plots.MAX_POINTS,
    )
    with written_whole(path) as target:
        target.write_text(page, encoding="utf-8", errors="replace")  # JSON and file names can hold lone surrogates.


def templates(package: str) -> Environment:
    """A package's templates, which may include this one's style."""
    return Environment(
        loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader("maxpoolbert.report", ".")]),
        autoescape=select_autoescape(disabled_extensions=("md.jinja", "tex.jinja"), default=True),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _section(task: Task, evaluation: Evaluation) -> dict[str, object]:
    labels, answers = evaluation.labels, evaluation.answers
    training_labels = task.train.labels if task.train else None
    baseline = baseline_answer(labels if training_labels is None else training_labels, task.problem)
    section = {
        "evaluation": evaluation,
        "baseline": baseline,
        "baseline_from_training": training_labels is not None,
        "scores": estimate_scores(task, labels, answers, baseline),
        "suspects": find_suspects(evaluation, task.problem, _SUSPECTS),
    }
    if task.problem is Problem.REGRESSION:
        return section | {"scatter": plots.predicted_against_true(labels, answers)}
    outcomes = Outcomes(labels, answers, len(task.label_names))
    stated = confidence(evaluation.probabilities, answers, task.problem)
    return section | {
        "classes": outcomes.class_scores(),
        "confusions": outcomes.confusions(_CONFUSIONS),
        "cutoffs": {target: automation.find_cutoff(stated, outcomes.correct, target) for target in automation.TARGETS},
        "reliability": plots.reliability(stated, outcomes.correct),
        "calibration_error": calibration_error(stated, outcomes.correct, bins=plots.BINS),
    }


def _curves(task: Task, history: Sequence[Mapping[str, float]]) -> dict[str, str]:
    main = metric_names(task)[0]
    curves = {
        "Loss": (plots.curve(history, "loss"), plots.curve(history, "eval_loss")),
        METRICS[main][0]: ({}, plots.curve(history, f"eval_{main}")),
    }
    return {title: plots.learning_curves(title, *lines) for title, lines in curves.items() if any(lines)}


def _number(value: float, *, any_scale: bool = False) -> str:
    """A score, or with `any_scale` a value in the user's own units."""
    if math.isnan(value):
        return "–"
    if any_scale:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"
    return f"{value:z.3f}"


def _label(task: Task, value: np.ndarray) -> list[str]:
    """One row's label or answer, as the names that it stands for."""
    match task.problem:
        case Problem.SINGLE_LABEL:
            return [task.label_names[int(value)]]
        case Problem.MULTI_LABEL:
            return [task.label_names[index] for index in np.flatnonzero(value)]
        case Problem.REGRESSION:
            return [_number(float(value), any_scale=True)]
