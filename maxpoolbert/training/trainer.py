"""Sets up transformers' Trainer for a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, ProgressCallback, Trainer, TrainingArguments

from maxpoolbert.data.task import Task
from maxpoolbert.errors import UserError, explained
from maxpoolbert.metrics import has_combined_score, metric_names, score
from maxpoolbert.problems import Problem, decide, probabilities
from maxpoolbert.tokens import TokenRow, pad
from maxpoolbert.training.callbacks import DIVERGED, LossInProgressBar, StopOnNan
from maxpoolbert.training.graphs import ReplayingTrainer, gains_from_graphs


@dataclass
class Collator:
    """A class, because worker processes cannot unpickle a closure. Trainer saves its tokenizer with checkpoints."""

    tokenizer: Any
    min_length: int = 0

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, torch.Tensor]:
        batch = pad(rows, self.tokenizer.pad_token_id or 0, min_length=self.min_length)
        batch["labels"] = np.stack([row["labels"] for row in rows])
        return {name: torch.from_numpy(values) for name, values in batch.items()}


def with_labels(rows: Sequence[TokenRow], labels: Any) -> list[TokenRow]:
    return [{**row, "labels": label} for row, label in zip(rows, labels, strict=True)]


def make_trainer(
    model: Any,
    args: TrainingArguments,
    task: Task,
    collator: Collator,
    train_rows: list[TokenRow],
    validation_rows: list[TokenRow] | None,
    *,
    cuda_graphs: bool = True,
) -> Trainer:
    best = (args.metric_for_best_model or "loss").removeprefix("eval_")
    known = ["loss", *metric_names(task), *(["combined_score"] if has_combined_score(task) else [])]
    if best not in known:
        raise UserError(f"Set --metric_for_best_model to one of: {', '.join(known)}.")
    if args.label_smoothing_factor and task.problem is Problem.REGRESSION:
        raise UserError("Label smoothing does not apply to regression. Leave out --label_smoothing_factor.")
    if args.activation_checkpointing and not model.backbone.supports_gradient_checkpointing:
        raise UserError("transformers has no activation checkpointing for this backbone. Leave out the flag.")
    kind = ReplayingTrainer if cuda_graphs and gains_from_graphs(model, args, train_rows) else Trainer
    with explained("Trainer cannot start with these flags"):
        trainer = kind(
            model=model,
            args=args,
            data_collator=collator,
            train_dataset=train_rows,
            # Scores do not depend on the order, and sorted batches need almost no padding.
            eval_dataset=validation_rows and sorted(validation_rows, key=lambda row: -len(row["input_ids"])),
            compute_metrics=partial(_compute_metrics, task),
            callbacks=[StopOnNan()],
        )
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(LossInProgressBar())
    return trainer


def _compute_metrics(task: Task, prediction: EvalPrediction) -> dict[str, float]:
    labels, logits = np.asarray(prediction.label_ids), np.asarray(prediction.predictions)
    if not np.isfinite(logits).all():
        raise UserError(DIVERGED)
    return score(task, labels, decide(probabilities(logits, task.problem), task.problem))
