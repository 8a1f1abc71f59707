"""The folder that `export` writes, and how it runs: with onnxruntime and tokenizers, and without torch."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from maxpoolbert.errors import UserError, explained
from maxpoolbert.inference.classifier import Advance, Classifier
from maxpoolbert.problems import Problem
from maxpoolbert.tokens import NO_LENGTH_LIMIT, TokenRow, batches_by_length, pad

FORMAT_VERSION = 1
MODEL_FILE, TOKENIZER_FILE, SETTINGS_FILE = "model.onnx", "tokenizer.json", "maxpoolbert.json"
FILES = {MODEL_FILE, f"{MODEL_FILE}.data", TOKENIZER_FILE, SETTINGS_FILE}  # Weights over 2 GB go in the data file.
BATCH_TOKENS = 1024  # Small enough for a batch's activations to stay in a CPU's cache.


def is_export(folder: Path) -> bool:
    return (folder / SETTINGS_FILE).is_file()


def require_packages(*names: str) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise UserError(
            f'Exports need {" and ".join(missing)}. Run pip install ".[export]" in the maxpoolbert checkout, '
            "on Python 3.14: onnxruntime has no build for 3.15."
        )
    # onnxruntime's builds report to Microsoft by default. It reads this when it is first imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def write_settings(classifier: Classifier, folder: Path) -> None:
    settings = {
        "format_version": FORMAT_VERSION,
        "labels": classifier.labels,
        "problem_type": classifier.problem,
        "label_thresholds": classifier.thresholds,
        "text_columns": classifier.text_columns,
    }
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


class _Tokenizer:
    """A tokenizer.json, with the part of a transformers tokenizer's interface that `tokens.tokenize` uses."""

    def __init__(self, path: Path) -> None:
        from tokenizers import Tokenizer

        self.backend = Tokenizer.from_file(os.fspath(path))
        self.truncation, self.pad_id = self.backend.truncation or {}, (self.backend.padding or {}).get("pad_id", 0)
        self.model_max_length = self.truncation.get("max_length", NO_LENGTH_LIMIT)
        self.backend.no_padding()

    def __call__(self, *columns: list[str], truncation: bool, **_: Any) -> dict[str, list[list[int]]]:
        if truncation:
            self.backend.enable_truncation(**self.truncation)
        else:
            self.backend.no_truncation()
        rows = self.backend.encode_batch_fast(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))
        return {"input_ids": [row.ids for row in rows], "token_type_ids": [row.type_ids for row in rows]}


@dataclass(kw_only=True)
class ExportedClassifier(Classifier):
    session: Any

    @classmethod
    def load(cls, folder: Path) -> Self:
        require_packages("onnxruntime")
        with explained(f"Cannot load the export {folder}", "Export the model again."):
            settings = json.loads((folder / SETTINGS_FILE).read_text(encoding="utf-8"))
            if settings["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has export format {settings['format_version']}, and this code reads up to "
                    f"{FORMAT_VERSION}. Upgrade maxpoolbert."
                )
            return cls(
                labels=settings["labels"],
                problem=Problem(settings["problem_type"]),
                thresholds=settings["label_thresholds"],
                text_columns=settings["text_columns"],
                tokenizer=_Tokenizer(folder / TOKENIZER_FILE),
                session=_open_session(folder / MODEL_FILE),
            )

    def _run(self, rows: Sequence[TokenRow], advance: Advance) -> np.ndarray:
        names = [item.name for item in self.session.get_inputs()]
        logits = np.empty((len(rows), len(self.labels)), np.float32)
        for batch in batches_by_length(rows, max_tokens=BATCH_TOKENS):
            inputs = pad([rows[index] for index in batch], self.tokenizer.pad_id)
            with explained("onnxruntime cannot run the export", "Export the model again."):
                [logits[batch]] = self.session.run(None, {name: inputs[name] for name in names})
            advance(len(batch))
        return logits


def _open_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised as well as logged.
    options.enable_mem_pattern = False  # It would keep a plan for every shape of batch.
    # By default onnxruntime takes every core of the machine, even those that this process may not use.
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        options.intra_op_num_threads = int(threads)
    elif os.process_cpu_count() != os.cpu_count():
        options.intra_op_num_threads = os.process_cpu_count()
    return onnxruntime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
