"""The metrics of `maxpoolbert.metrics`, for many weightings of the rows at once.

Weights are [resamples, rows]: how often each row was drawn. scikit-learn would take a call for each resample.
"""

import numpy as np

from maxpoolbert.report.classes import Outcomes, indicators, ratio


def classification_scores(outcomes: Outcomes, weights: np.ndarray) -> dict[str, np.ndarray]:
    hits, given, answered = weights @ outcomes.hits, weights @ outcomes.given, weights @ outcomes.answered
    rows, occurrences = weights.sum(1), given + answered
    f1 = ratio(2 * hits, occurrences)
    covariance = hits.sum(1) * rows - np.vecdot(given, answered)
    # In this form a side with one class has exactly no variance, whatever rounding does to the weights' sum.
    variances = np.prod([side.sum(1) ** 2 - np.vecdot(side, side) for side in (given, answered)], axis=0)
    return {
        "accuracy": (weights * outcomes.correct).sum(1) / rows,
        "f1": f1[:, -1],  # Of the positive class of two.
        "macro_f1": ratio(f1.sum(1), np.count_nonzero(occurrences, axis=1)),
        "micro_f1": ratio(2 * hits.sum(1), occurrences.sum(1)),
        "matthews_correlation": ratio(covariance, np.sqrt(variances.clip(0))),  # For single-label rows only.
    }


def regression_scores(labels: np.ndarray, answers: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    labels, answers = labels.astype(np.float64), answers.astype(np.float64)
    return {
        "pearson": _correlation(labels, answers, weights),
        "spearmanr": _correlation(_ranks(labels, weights), _ranks(answers, weights), weights),
        "mse": np.vecdot(weights, (labels - answers) ** 2) / weights.sum(1),
    }


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's rank within each resample. Ties share their mean rank."""
    distinct, groups = np.unique(values, return_inverse=True)
    counts = weights @ indicators(groups, len(distinct))
    return (counts.cumsum(1) - counts / 2)[:, groups]


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Measured from a drawn row, a constant resample is exactly zero, not rounding error that correlates.
    values = values - np.take_along_axis(np.atleast_2d(values), weights.argmax(1, keepdims=True), axis=1)
    return values - (np.vecdot(weights, values) / weights.sum(1))[:, None]


def _correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    first, second = _centred(first, weights), _centred(second, weights)
    variances = np.vecdot(weights, first**2) * np.vecdot(weights, second**2)
    return ratio(np.vecdot(weights, first * second), np.sqrt(variances))
