"""One cell of the grid, as a worker sees it: the code of `maxpoolbert train`, without the model's files."""

import gc
import io
import platform
import re
import shutil
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch

from maxpoolbert import __version__
from maxpoolbert.comparison.estimate import estimate_seconds
from maxpoolbert.comparison.folder import ComparisonFolder
from maxpoolbert.comparison.records import Predictions, Run
from maxpoolbert.comparison.tasks import LoadedTask
from maxpoolbert.console import quiet_libraries
from maxpoolbert.data.task import Task
from maxpoolbert.errors import UserError
from maxpoolbert.problems import Problem
from maxpoolbert.report import Evaluation
from maxpoolbert.training.fitting import prepare_trainer
from maxpoolbert.training.plan import Plan, make_plan
from maxpoolbert.training.request import Request
from maxpoolbert.training.run import fit_and_score
from maxpoolbert.training.scoring import has_collapsed


@dataclass
class Cell:
    run: Run
    flags: dict[str, Any]
    task: LoadedTask
    folder: ComparisonFolder
    keeps_model: bool

    @property
    def output_dir(self) -> Path:
        return (self.folder.models if self.keeps_model else self.folder.work) / self.run.name

    def prepare(self) -> tuple[Request, Task]:
        # The folder is this run's alone, so what a killed attempt left there may be resumed or replaced.
        own = {"seed": self.run.seed, "output_dir": self.output_dir, "overwrite_output_dir": True}
        request = Request.from_flags(self.flags | own)
        return request, self.task.rows_for(request, self.run.variant.settings.get("train_size"))


def rehearse(cells: list[Cell]) -> list[float]:
    """Sets each cell up on the hardware that will train it, so that mistakes show first. Returns likely seconds."""
    paces: dict[str, float] = {}
    seconds = []
    for cell in cells:
        with _apart(io.StringIO()):
            plan = make_plan(*cell.prepare())
            seconds.append(estimate_seconds(plan, prepare_trainer(plan), paces))
            del plan
    return seconds


def train_cell(cell: Cell) -> None:
    """Stores the run, finished or failed."""
    folder, log = cell.folder, cell.folder.log(cell.run)
    with log.open("w", encoding="utf-8", errors="replace", buffering=1) as stream, _apart(stream):
        try:
            folder.save(*_train(cell))
        except Exception as error:
            traceback.print_exc()
            folder.save(replace(cell.run, error=_reason(error)))
            return
    log.unlink(missing_ok=True)
    shutil.rmtree(folder.work / cell.run.name, ignore_errors=True)


def _train(cell: Cell) -> tuple[Run, Predictions]:
    if cell.keeps_model:
        cell.folder.untracked(cell.folder.models)
    plan = make_plan(*cell.prepare())
    started = time.monotonic()  # After tokenising, which only a worker's first cell pays for.
    with plan.folder.locked():
        scoring, scores, _ = fit_and_score(plan, prepare_trainer(plan), saves=cell.keeps_model)
    scored = [*plan.task.test.values(), *plan.task.validation.values()][0]
    evaluation = next(evaluation for evaluation in scoring.evaluations if evaluation.split is scored)
    run = replace(
        cell.run,
        scores={name: value for name, value in scores.items() if not re.search("runtime|per_second|flos", name)},
        collapsed=has_collapsed(evaluation.labels, evaluation.answers),
        added_parameters=_added_parameters(plan.model),
        seconds=None if plan.resume_from else round(time.monotonic() - started, 1),
        environment=_environment(plan),
    )
    return run, _predictions(plan.task, evaluation)


@contextmanager
def _apart(log: TextIO) -> Iterator[None]:
    """Keeps a cell's messages off the terminal, and its memory from the next cell."""
    try:
        with redirect_stdout(log), redirect_stderr(log), quiet_libraries():
            yield
    finally:
        gc.collect()  # Trainer and its model refer to each other.


def _reason(error: Exception) -> str:
    """For a folder that may be published: no paths, and no library's message, which could quote a row."""
    return re.sub(r"\S*[/\\]", "", str(error)) if isinstance(error, UserError) else f"{type(error).__name__}."


def _added_parameters(model: Any) -> int:
    """The head and any adapters. peft keeps a spare copy of the head, which does not count."""
    added = re.compile(r"classifier\.(?!original_module)|lora_")
    return sum(tensor.numel() for name, tensor in model.named_parameters() if added.search(name))


def _predictions(task: Task, evaluation: Evaluation) -> Predictions:
    kind = np.float32 if task.problem is Problem.REGRESSION else np.min_scalar_type(len(task.label_names))
    scored = np.bincount(evaluation.split.lines) > 0
    return Predictions(scored, evaluation.labels.astype(kind), evaluation.answers.astype(kind))


def _environment(plan: Plan) -> dict[str, Any]:
    device = plan.args.device
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    hardware = cpu if device.type == "cpu" else device.type
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
        "precision": {"no": "float32"}.get(plan.args.mixed_precision, plan.args.mixed_precision),
        "threads": torch.get_num_threads(),
        "maxpoolbert": __version__,
        **{library: version(library) for library in ("torch", "transformers")},
    }
