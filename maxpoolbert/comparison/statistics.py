"""An interval for a difference between paired runs, which counts chance in both the seeds and the scored rows.

The seeds' spread covers all that changes from seed to seed. What it misses is the luck of the rows that the seeds
share, and that is the covariance between seeds when the rows are resampled (Obuchowski and Rockette's model).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from maxpoolbert.comparison.records import Predictions
from maxpoolbert.problems import Problem
from maxpoolbert.report.scores import RESAMPLES, scorer

ERROR_RATE = 0.05
_WEIGHTS_IN_MEMORY = 1_000_000


@dataclass
class Difference:
    mean: float
    interval: tuple[float, float] | None  # One seed shows no spread, so it gives none.
    seeds: int

    @classmethod
    def estimate(cls, differences: np.ndarray, *, rows: int, comparisons: int) -> Self:
        """`differences` is [seeds, 1 + resamples]. The interval has a Bonferroni correction."""
        seeds, measured = len(differences), differences[:, 0]
        mean = float(measured.mean())
        if seeds < 2:
            return cls(mean, None, seeds)
        covariance = np.cov(differences[:, 1:])
        shared = max(covariance[np.triu_indices(seeds, 1)].mean(), 0)
        unshared = covariance.diagonal().mean() - shared
        # Scores move a row at a time, so a few seeds often tie. A tie shows only that they are within half a row.
        between_seeds = measured.var(ddof=1) + (0.5 / rows) ** 2
        tail = ERROR_RATE / comparisons / 2
        t, z = stats.t.isf(tail, seeds - 1), stats.norm.isf(tail)
        # Each part keeps its own quantile. Pooled degrees of freedom would trust a few seeds that agree by chance.
        margin = float(np.sqrt(max(t**2 * between_seeds, z**2 * unshared) / seeds + z**2 * shared))
        return cls(mean, (mean - margin, mean + margin), seeds)

    @property
    def verdict(self) -> str:
        low, high = self.interval or (0, 0)
        return "better" if low > 0 else "worse" if high < 0 else "cannot tell"


def resampled_scores(runs: Sequence[Predictions], problem: Problem, classes: int, metric: str) -> np.ndarray:
    """[runs, 1 + resamples]: each run's score, then its scores under the same random weights for each source row.

    Runs whose splits overlap in part share those rows' weights, and so that much of their luck.
    """
    rows = [np.flatnonzero(run.scored) for run in runs]
    pool = np.unique(np.concatenate(rows))
    places = [np.searchsorted(pool, own) for own in rows]
    scorers = [scorer(problem, classes, run.labels, run.answers) for run in runs]
    batches = [
        [score(weights[:, own])[metric] for score, own in zip(scorers, places, strict=True)]
        for weights in _weights(len(pool))
    ]
    return np.concatenate(batches, axis=1)


def _weights(rows: int) -> Iterator[np.ndarray]:
    """A Bayesian bootstrap: unlike counts of draws, its weights never leave a small split or a rare class empty."""
    yield np.ones((1, rows))
    generator, batch = np.random.default_rng(0), max(1, _WEIGHTS_IN_MEMORY // rows)
    for start in range(0, RESAMPLES, batch):
        yield generator.standard_exponential((min(batch, RESAMPLES - start), rows))
