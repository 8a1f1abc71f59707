"""A split's scores, with their intervals and the score of always giving one answer."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from maxpoolbert.data.task import Task
from maxpoolbert.metrics import metric_names
from maxpoolbert.problems import Problem
from maxpoolbert.report.classes import Outcomes
from maxpoolbert.report.weighted import classification_scores, regression_scores

RESAMPLES = 500
_BATCH = 10  # Resamples in memory at once.
_RANGES = {"mse": (0, np.inf), "pearson": (-1, 1), "spearmanr": (-1, 1), "matthews_correlation": (-1, 1)}


@dataclass
class Score:
    name: str
    value: float
    interval: tuple[float, float] | None  # None where the resamples agree, which shows too few rows or errors.
    baseline: float

    @property
    def beats_baseline(self) -> bool:
        low, high = self.interval or (self.value, self.value)
        return high < self.baseline if self.name == "mse" else low > self.baseline


def baseline_answer(labels: np.ndarray, problem: Problem) -> np.ndarray:
    """The commonest class, the commonest set of labels, or the mean value."""
    match problem:
        case Problem.SINGLE_LABEL:
            return np.asarray(np.bincount(labels).argmax())
        case Problem.MULTI_LABEL:
            [(commonest, _)] = Counter(row.tobytes() for row in labels > 0).most_common(1)
            return np.frombuffer(commonest, dtype=bool)
        case Problem.REGRESSION:
            return np.asarray(labels.mean())


def estimate_scores(task: Task, labels: np.ndarray, answers: np.ndarray, baseline: np.ndarray) -> list[Score]:
    """The task's metrics, the main one first, with seeded 95% bootstrap intervals."""
    names = metric_names(task)
    if task.problem is not Problem.REGRESSION and "macro_f1" not in names:
        names += ("macro_f1",)
    scorer_of = partial(scorer, task.problem, len(task.label_names), labels)
    score, every_row = scorer_of(answers), np.ones((1, len(labels)))
    values = score(every_row)
    baselines = scorer_of(np.broadcast_to(baseline, labels.shape))(every_row)
    batches = [score(weights) for weights in _resamples(len(labels))]
    scores = []
    for name in names:
        value = values[name].item()
        interval = _interval(name, value, np.concatenate([batch[name] for batch in batches]))
        scores.append(Score(name, value, interval, baselines[name].item()))
    return scores


def is_clearly_better(task: Task, labels: np.ndarray, answers: np.ndarray, others: np.ndarray) -> bool:
    """Whether the 95% interval of the main metric's lead over `others` lies above zero."""
    main = metric_names(task)[0]
    ours, theirs = (scorer(task.problem, len(task.label_names), labels, side) for side in (answers, others))
    leads = [ours(weights)[main] - theirs(weights)[main] for weights in _resamples(len(labels))]
    return bool(np.quantile(leads, 0.025) > 0)


def scorer(
    problem: Problem, classes: int, labels: np.ndarray, answers: np.ndarray
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """A function from [resamples, rows] weights to every metric's values."""
    if problem is Problem.REGRESSION:
        return partial(regression_scores, labels, answers)
    return partial(classification_scores, Outcomes(labels, answers, classes))


def _resamples(rows: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    for _ in range(RESAMPLES // _BATCH):
        draws = generator.integers(rows, size=(_BATCH, rows))
        yield np.array([np.bincount(drawn, minlength=rows) for drawn in draws], dtype=np.float64)


def _interval(name: str, value: float, resampled: np.ndarray) -> tuple[float, float] | None:
    # Resamples lose rare classes, which biases macro-F1. Centring on the measured value takes the bias out.
    spread = np.quantile(resampled, [0.025, 0.975]) - np.median(resampled)
    low, high = np.clip(value + spread, *_RANGES.get(name, (0, 1))).tolist()
    return None if np.isclose(low, high, rtol=1e-9, atol=0) else (low, high)
