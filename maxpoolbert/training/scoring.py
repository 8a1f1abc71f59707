"""Scores the finished model, in float32 and on one process: exactly what a user who loads it will get."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from maxpoolbert.data.task import Split, Task
from maxpoolbert.forward import run_model
from maxpoolbert.metrics import calibration_error, score
from maxpoolbert.problems import Problem, confidence, decide, probabilities
from maxpoolbert.report import Evaluation
from maxpoolbert.tokens import TokenRow
from maxpoolbert.training.calibration import calibrate

_TITLES = {"eval": "Validation", "predict": "Test"}


@dataclass
class Scoring:
    task: Task
    model: Any
    max_rows: int | None
    show_progress: bool
    scores: dict[str, float] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    test_logits: dict[bytes, np.ndarray] = field(default_factory=dict)  # By the labelled test rows' token ids.

    def run(
        self, prefix: str, suffix: str, split: Split, rows: list[TokenRow], *, calibrates: bool = False
    ) -> np.ndarray:
        """Returns the model's answers. If the split has labels, records scores such as `eval_accuracy_mm`."""
        start, problem, caveat = time.monotonic(), self.task.problem, ""
        title = _TITLES[prefix] + (", mismatched" if suffix == "_mm" else "")
        logits = run_model(self.model, rows, max_rows=self.max_rows, progress=title if self.show_progress else None)
        if calibrates:
            assert self.task.train and self.task.train.labels is not None and split.labels is not None
            logits, caveat = calibrate(self.model.config, logits, split.labels, self.task.train.labels)
        estimates = probabilities(logits, problem)
        answers = decide(estimates, problem, self.model.config.label_thresholds)
        if split.labels is None:
            return answers

        if prefix == "predict":
            self.test_logits.update(zip((row["input_ids"].tobytes() for row in rows), logits, strict=True))
        scores = score(self.task, split.labels, answers)
        scores["loss"] = self.model.compute_loss(torch.from_numpy(logits), torch.from_numpy(split.labels)).item()
        if problem is Problem.SINGLE_LABEL:
            certainty = confidence(estimates, answers, problem)
            scores["calibration_error"] = calibration_error(certainty, answers == split.labels)
        scores |= {"samples": len(split), "runtime": round(time.monotonic() - start, 3)}
        self.scores |= {f"{prefix}_{name}{suffix}": value for name, value in scores.items()}
        self.evaluations.append(Evaluation(title, split, estimates, answers, caveat))
        if has_collapsed(split.labels, answers):
            self.warnings.append(
                f"The model collapsed: it gives every {title.lower()} row the same answer. "
                "Try another --seed, a lower --learning_rate or more steps."
            )
        return answers


def has_collapsed(labels: np.ndarray, answers: np.ndarray) -> bool:
    return _spread(answers) <= 1e-3 * _spread(labels) > 0


def _spread(values: np.ndarray) -> float:
    return float(np.ptp(values, axis=0).max())
