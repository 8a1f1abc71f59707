"""What a run learns from, whatever its source."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from maxpoolbert.problems import Problem
from maxpoolbert.tokens import Texts


@dataclass
class Split:
    texts: list[Texts]
    # Class indices [rows], zeros and ones [rows, labels], or values [rows]. None for an unlabelled test set.
    labels: np.ndarray | None
    lines: list[int]  # Where each row is in its source.
    source: str

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: Sequence[int]) -> Self:
        labels = None if self.labels is None else self.labels[list(indices)]
        return type(self)([self.texts[i] for i in indices], labels, [self.lines[i] for i in indices], self.source)

    def head(self, count: int | None) -> Self:
        return self if count is None else self.take(range(min(count, len(self))))


@dataclass
class Task:
    name: str
    problem: Problem
    label_names: list[str]  # For regression, the one name of the value.
    text_columns: list[str]
    train: Split | None = None
    # Keyed by the suffix of their scores' names: "" for the main set, "_mm" for MNLI's mismatched one.
    validation: dict[str, Split] = field(default_factory=dict)
    test: dict[str, Split] = field(default_factory=dict)
    validation_is_ours: bool = False  # Cut from the training rows, so a run may choose by it.
    is_subsampled: bool = False  # The user limited the training rows, so no other rows may be learned from.
    label_column: str = "label"
    glue_name: str | None = None
    hub_dataset: str | None = None
    notes: list[str] = field(default_factory=list)  # What the user should know about the data, a sentence each.
