"""Writes a run's answers for its test rows: a table, or GLUE's archive."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maxpoolbert.data.submission import add_to_submission
from maxpoolbert.inference.checkpoint import CheckpointClassifier
from maxpoolbert.inference.classifier import Advance
from maxpoolbert.inference.prediction import predict_to_file
from maxpoolbert.tokens import TokenRow
from maxpoolbert.training.folder import PREDICTIONS_FILE
from maxpoolbert.training.plan import Plan, tokenize_split
from maxpoolbert.training.scoring import Scoring


class _RemembersScoredRows(CheckpointClassifier):
    """Labelled test rows have been through the model once, for their scores."""

    scored: dict[bytes, np.ndarray]

    def _run(self, rows: Sequence[TokenRow], advance: Advance) -> np.ndarray:
        keys = [row["input_ids"].tobytes() for row in rows]
        new = [row for row, key in zip(rows, keys, strict=True) if key not in self.scored]
        computed = iter(super()._run(new, advance) if new else ())
        advance(len(rows) - len(new))
        return np.stack([self.scored[key] if key in self.scored else next(computed) for key in keys])


def write_predictions(plan: Plan, scoring: Scoring) -> list[str]:
    """Returns the lines that say where they are."""
    task, options = plan.task, plan.request.options
    if not task.test:
        return []
    if task.glue_name:
        rows = {suffix: tokenize_split(plan.tokenizer, task, split, "test") for suffix, split in task.test.items()}
        answers = {suffix: scoring.run("predict", suffix, split, rows[suffix]) for suffix, split in task.test.items()}
        path = Path(options.submission_file or plan.folder.path / "glue_submission.zip")
        missing = add_to_submission(path, task.glue_name, answers)
        rest = f" (the server also wants {', '.join(missing)}: give those runs this --submission_file)"
        return [f"Submission: {path}{rest if missing else ''}"]
    path = plan.folder.path / PREDICTIONS_FILE
    model = _RemembersScoredRows.of(scoring.model, plan.tokenizer)
    model.scored = scoring.test_logits
    if options.max_predict_samples is None:
        text, pair, *_ = [*task.text_columns, None]
        predict_to_file(model, plan.tables["test"], path, text_column=text, text_pair_column=pair)
    else:
        predict_to_file(model, [texts if len(texts) > 1 else texts[0] for texts in task.test[""].texts], path)
    return [f"Predictions: {path}"]
