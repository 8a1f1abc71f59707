"""Verdicts on simulated runs, whose true difference is known."""

import numpy as np
import pytest
from scipy.stats import norm

from maxpoolbert.comparison.records import Predictions
from maxpoolbert.comparison.statistics import Difference, resampled_scores
from maxpoolbert.metrics import METRICS
from maxpoolbert.problems import Problem

PROBLEMS = {
    "accuracy": Problem.SINGLE_LABEL,
    "f1": Problem.SINGLE_LABEL,
    "macro_f1": Problem.SINGLE_LABEL,
    "matthews_correlation": Problem.SINGLE_LABEL,
    "micro_f1": Problem.MULTI_LABEL,
    "pearson": Problem.REGRESSION,
    "spearmanr": Problem.REGRESSION,
}


def simulate(generator, metric, *, rows, seeds, heads=2, gain=0.0, share=1.0, liking=0.15, luck=0.02):
    """Runs that are right 80% of the time, by head and then seed. Every head after the first has `gain` on top.

    Rows differ in difficulty, each head has a `liking` for some, and each run has its own `luck`. A seed scores a
    `share` of the rows.
    """
    problem = PROBLEMS[metric]
    shape = (rows, 3) if problem is Problem.MULTI_LABEL else (rows,)
    labels = generator.normal(size=shape) if problem is Problem.REGRESSION else (generator.random(shape) < 0.6) * 1
    difficulty = np.sqrt(0.9 - liking**2) * generator.normal(size=shape)
    splits = [generator.permutation(rows) < share * rows for _ in range(seeds)]
    runs = []
    for head in range(heads):
        own = difficulty + liking * generator.normal(size=shape)
        for scored in splits:
            error = own + np.sqrt(0.1) * generator.normal(size=shape)
            margin = norm.ppf(0.8 + gain * (head > 0)) + luck * generator.normal()
            answers = labels + error / margin / 2 if problem is Problem.REGRESSION else labels ^ (error > margin)
            runs.append(Predictions(scored, labels[scored], answers[scored]))
    return runs


def share_with_a_verdict(reports, metric, *, heads=2, **design):
    generator, found = np.random.default_rng(0), 0
    for _ in range(reports):
        runs = simulate(generator, metric, heads=heads, **design)
        classes = 3 if PROBLEMS[metric] is Problem.MULTI_LABEL else 2
        baseline, *others = np.split(resampled_scores(runs, PROBLEMS[metric], classes, metric), heads)
        estimates = [
            Difference.estimate(other - baseline, rows=len(runs[0].labels), comparisons=heads - 1) for other in others
        ]
        wanted = {"better"} if design.get("gain") else {"better", "worse"}
        found += any(estimate.verdict in wanted for estimate in estimates)
    return found / reports


@pytest.mark.parametrize(
    ("metric", "design"),
    [
        ("accuracy", {"rows": 100, "seeds": 5, "liking": 0.7}),  # Counting seeds alone fails here,
        ("matthews_correlation", {"rows": 100, "seeds": 2, "heads": 3, "luck": 0.5}),  # and rows alone here.
        ("pearson", {"rows": 100, "seeds": 3, "share": 0.5, "liking": 0.7}),
    ],
)
def test_equal_heads_seldom_get_a_verdict(metric, design):
    assert share_with_a_verdict(80, metric, **design) <= 0.075


def test_three_points_on_a_thousand_rows_are_usually_found():
    assert share_with_a_verdict(20, "accuracy", rows=1000, seeds=5, gain=0.03) >= 0.7


@pytest.mark.parametrize("metric", PROBLEMS)
def test_the_measured_score_is_the_metric(metric):
    runs = simulate(np.random.default_rng(0), metric, rows=60, seeds=2, heads=1, share=0.5)
    scores = resampled_scores(runs, PROBLEMS[metric], 3 if metric == "micro_f1" else 2, metric)
    assert scores[:, 0] == pytest.approx([METRICS[metric](run.labels, run.answers) for run in runs])


def test_a_collapsed_run_has_no_correlation_in_any_resample():
    run = Predictions(np.ones(50, bool), np.arange(50) % 2, np.ones(50, int))
    for metric in ("matthews_correlation", "pearson"):
        assert not resampled_scores([run], PROBLEMS[metric], 2, metric).any()


def test_one_seed_or_a_tie_between_two_settles_nothing():
    assert Difference.estimate(np.full((1, 9), 0.3), rows=1000, comparisons=1).verdict == "cannot tell"
    assert Difference.estimate(np.full((2, 9), 0.08), rows=25, comparisons=1).verdict == "cannot tell"
    assert Difference.estimate(np.full((5, 9), -0.08), rows=1000, comparisons=1).verdict == "worse"
