"""What a comparison's folder stores about a run. Stored folders depend on these fields and on `key`."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class TaskRecord:
    name: str  # For display alone.
    digest: str  # Of the texts and labels.
    problem: str
    classes: int
    metrics: list[str]  # The main one first.
    scored: str  # "validation" or "test"


@dataclass
class Variant:
    """All that decides a run's result, apart from its task and seed."""

    settings: dict[str, Any]  # Flags, as they are shown.
    versions: dict[str, str]  # What the settings that are only names stood for: a recipe's revision, a backbone's.

    @property
    def identity(self) -> dict[str, Any]:
        return self.settings | self.versions

    @property
    def key(self) -> str:
        return digest_of(self.identity)


@dataclass
class Run:
    task: TaskRecord
    variant: Variant
    seed: int
    error: str | None = None  # Why it failed.
    scores: dict[str, float] = field(default_factory=dict)  # As in `all_results.json`.
    collapsed: bool = False
    added_parameters: int | None = None
    seconds: float | None = None  # None if the run resumed, because only its last part was timed.
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def series(self) -> str:
        """Equal for runs that differ in their seed alone."""
        return f"{self.task.digest}-{self.variant.key}"

    @property
    def name(self) -> str:
        return f"{self.variant.settings['head']}-{digest_of(self.series)}-{self.seed}"

    def score(self, metric: str) -> float:
        return self.scores[f"{'predict' if self.task.scored == 'test' else 'eval'}_{metric}"]


class Predictions(NamedTuple):
    scored: np.ndarray  # For each row of the source up to the last scored one, whether it was scored.
    labels: np.ndarray  # Of the scored rows, in the source's order.
    answers: np.ndarray
