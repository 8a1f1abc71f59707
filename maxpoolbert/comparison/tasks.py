"""Loads a comparison's tasks once, and cuts each run's rows from them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxpoolbert.comparison.records import TaskRecord
from maxpoolbert.data.glue import GLUE_TASKS, glue_name
from maxpoolbert.data.splitting import subsample
from maxpoolbert.data.task import Split, Task
from maxpoolbert.errors import UserError
from maxpoolbert.metrics import metric_names
from maxpoolbert.problems import Problem
from maxpoolbert.training.request import Request
from maxpoolbert.training.sources import cut_task, own_tables, read_task

_SOURCES = ("task_name", "train_file", "dataset_name")
# They say where the data is and how to read it. A run is known by the rows that result.
DATA_FLAGS = (
    *(*_SOURCES, "dataset_config_name", "data_dir", "validation_file", "test_file", "do_predict"),
    *("text_column", "text_pair_column", "label_column", "problem_type"),
)


@dataclass
class LoadedTask:
    whole: Task
    record: TaskRecord

    def rows_for(self, request: Request, size: int | str | None) -> Task:
        """The same rows for every variant of a seed, as `maxpoolbert train` cuts them, and then the subsample."""
        seed = request.seed if request.given.get("data_seed") is None else request.given["data_seed"]
        task = cut_task(self.whole, request.options, request.stages, seed=seed)
        if not task.validation and not task.test:
            raise UserError(f"{task.name} has too few rows to score on. Add rows, or give --validation_file.")
        if size is not None and task.train is not None:
            count, per_class = int(str(size).removesuffix("/class")), isinstance(size, str)
            if per_class and task.problem is Problem.REGRESSION:
                raise UserError(f"{task.name} is a regression and has no classes. Give --train_sizes as row counts.")
            least = len(task.label_names) if task.problem is Problem.SINGLE_LABEL else 2
            if not per_class and count < least:
                raise UserError(f"{task.name} needs at least {least} training rows. Raise --train_sizes.")
            task.train = subsample(task.train, task.problem, count, per_class=per_class, seed=seed)
            task.is_subsampled = True
        return task


def load_tasks(tasks: Sequence[Any], flags: Mapping[str, Any]) -> list[LoadedTask]:
    """`flags` may name further tasks, as they do for `maxpoolbert train`. Copies of one task count once."""
    sources = [*map(_source, tasks), *({name: flags[name]} for name in _SOURCES if flags.get(name) is not None)]
    shared = {name: flags[name] for name in (*DATA_FLAGS, "cache_dir", "token") if name in flags.keys() - _SOURCES}
    # A flag for one kind of task passes over the other kind, if there are both.
    has_glue, has_files = (any(name in source for source in sources) for name in ("task_name", "train_file"))
    loaded: dict[str, LoadedTask] = {}
    for source in sources or [{}]:
        unused = ["validation_file", "test_file"] if has_files and "train_file" not in source else []
        unused += ["data_dir"] if has_glue and "task_name" not in source else []
        task = _read({name: value for name, value in shared.items() if name not in unused} | source)
        record = TaskRecord(
            name=task.name,
            digest=_digest(task),
            problem=task.problem.value,
            classes=len(task.label_names),
            metrics=list(metric_names(task)),
            scored="test" if task.test else "validation",
        )
        loaded.setdefault(record.digest, LoadedTask(task, record))
    _tell_apart(list(loaded.values()))
    return list(loaded.values())


def _source(task: Any) -> dict[str, Any]:
    if not isinstance(task, str) or Path(task).expanduser().is_file():
        return {"train_file": Path(task).expanduser() if isinstance(task, str) else task}
    try:
        return {"task_name": glue_name(task)}
    except UserError:
        raise UserError(f"{task} is neither a file nor a GLUE task ({', '.join(GLUE_TASKS)}). Check --tasks.") from None


def _read(flags: dict[str, Any]) -> Task:
    tests = bool(flags.pop("do_predict", False)) or flags.get("test_file") is not None
    request = Request.from_flags(flags | {"do_train": True, "do_eval": True, "do_predict": tests})
    tables = own_tables(request.options, request.stages)
    if tables is None and tests:
        raise UserError("GLUE's test sets have no labels to compare by. Leave out --do_predict.")
    task = read_task(request.options, request.stages, tables)
    if any(split.labels is None for split in task.test.values()):
        task.test = {}
        task.notes.append("The test rows have no labels, so runs are compared on the validation rows.")
    for split in _splits(task).values():
        split.lines = list(range(len(split)))  # Unlike line numbers, positions do not depend on the file's format.
    return task


def _splits(task: Task) -> dict[str, Split]:
    stages = {"train": {"": task.train} if task.train else {}, "validation": task.validation, "test": task.test}
    return {stage + suffix: split for stage, splits in stages.items() for suffix, split in splits.items()}


def _digest(task: Task) -> str:
    digest = hashlib.sha256(json.dumps([task.glue_name, task.problem.value, len(task.label_names)]).encode())
    for name, split in _splits(task).items():
        assert split.labels is not None
        digest.update(json.dumps([name, split.texts]).encode())
        digest.update(split.labels.astype("<f4").tobytes())
    return digest.hexdigest()[:16]


def _tell_apart(tasks: list[LoadedTask]) -> None:
    """`a/train.csv` and `b/train.csv` take their folders' names."""
    names = [task.record.name for task in tasks]
    for task in tasks:
        if names.count(task.record.name) > 1 and task.whole.train:
            folder = Path(task.whole.train.source).parent.name
            task.record.name = task.whole.name = f"{folder}/{task.record.name}".lstrip("/")
