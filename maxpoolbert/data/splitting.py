"""Cuts a validation split or a smaller training set, and finds texts that repeat."""

from collections import defaultdict

import numpy as np

from maxpoolbert.data.task import Split
from maxpoolbert.problems import Problem
from maxpoolbert.tokens import Texts

_DEFAULT_SHARE = 0.1
# Below the first, a score is too noisy to read. Above the second, more rows only take time.
_WANTED_ROWS, _MOST_ROWS = 200, 5_000


def text_key(texts: Texts) -> tuple[str, ...]:
    """Equal for copies of one text, whatever their case and spacing, and for a pair in either order."""
    return tuple(sorted(" ".join(text.casefold().split()) for text in texts))


def copies(split: Split) -> list[list[int]]:
    """Row indices, grouped by text."""
    groups = defaultdict(list)
    for index, texts in enumerate(split.texts):
        groups[text_key(texts)].append(index)
    return list(groups.values())


def cut_validation(split: Split, problem: Problem, *, share: float | None, seed: int) -> tuple[Split, Split]:
    """A stratified split with all copies of a text on one side. Every label keeps a training row."""
    assert split.labels is not None
    if share is None:
        share = min(max(_DEFAULT_SHARE, _WANTED_ROWS / len(split)), 2 * _DEFAULT_SHARE, _MOST_ROWS / len(split))
    strata = _strata(split.labels, problem)
    groups = copies(split)
    np.random.default_rng(seed).shuffle(groups)
    groups.sort(key=lambda group: strata[group[0]])

    left = np.bincount(strata) if problem is not Problem.MULTI_LABEL else split.labels.sum(0)
    held: list[int] = []
    seen = 0
    # Walking through the strata in turn carries each one's rounding over to the next.
    for group in groups:
        seen += len(group)
        if len(held) + len(group) / 2 > share * seen:
            continue
        multi = problem is Problem.MULTI_LABEL
        taken = split.labels[group].sum(0) if multi else np.bincount(strata[group], minlength=len(left))
        if (left > taken)[taken > 0].all() and len(held) + len(group) < len(split):
            left = left - taken
            held += group
    return split.take(sorted(set(range(len(split))) - set(held))), split.take(sorted(held))


def subsample(split: Split, problem: Problem, count: int, *, per_class: bool, seed: int) -> Split:
    """`count` stratified rows, or as many of each class. For a seed, larger samples hold smaller ones."""
    assert split.labels is not None
    shuffled = np.random.default_rng([seed, 1]).permutation(len(split))  # Not the validation split's stream.
    strata = _strata(split.labels, problem)[shuffled]
    sizes, ranks = np.bincount(strata), np.empty(len(split))
    ranks[np.argsort(strata, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])
    # One row of each stratum comes first, and then all of them advance in proportion.
    progress = np.where(ranks == 0, 0, (ranks + 0.5) / sizes[strata])
    chosen = ranks < count if per_class else np.argsort(progress, kind="stable")[:count]
    return split.take(sorted(shuffled[chosen].tolist()))


def _strata(labels: np.ndarray, problem: Problem) -> np.ndarray:
    match problem:
        case Problem.SINGLE_LABEL:
            return labels
        case Problem.MULTI_LABEL:  # Each row's rarest label.
            return np.where(labels > 0, labels.sum(0), np.inf).argmin(1)
        case Problem.REGRESSION:
            return np.digitize(labels, np.quantile(labels, [0.2, 0.4, 0.6, 0.8]))
