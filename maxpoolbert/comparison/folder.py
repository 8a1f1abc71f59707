"""A comparison's folder. Each run has files of its own, so that calls and git branches add to it without conflict."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock

from maxpoolbert.comparison.records import Predictions, Run, TaskRecord, Variant
from maxpoolbert.errors import UserError, explained
from maxpoolbert.files import written_whole

FORMAT_VERSION = 1
RESULTS_FILE, MARKDOWN_FILE, PAGE_FILE, PLOTS_FOLDER = "results.csv", "report.md", "report.html", "plots"
_QUESTIONS_FILE = "comparison.json"
_DAMAGED = "Restore the file, or delete it to have it made again."


@dataclass
class Questions:
    """What the report is to answer."""

    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)  # By series, unless it is the `cls` head.
    metrics: dict[str, str] = field(default_factory=dict)  # By task, unless it is the main one.
    means: list[list[str]] = field(default_factory=list)  # The tasks that were asked for together.


class ComparisonFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.work = self.path / "work"  # Locks, logs and checkpoints, which are of no use on another machine.
        self.models = self.path / "models"
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{path} is a file. Set --output_dir to a folder.")
        if self.exists:
            self.questions()
        elif taken := [name for name in (RESULTS_FILE, MARKDOWN_FILE, PAGE_FILE) if (self.path / name).exists()]:
            raise UserError(f"{path} holds a {taken[0]} that is not a comparison's. Choose another --output_dir.")

    @property
    def exists(self) -> bool:
        return (self.path / _QUESTIONS_FILE).exists()

    def questions(self) -> Questions:
        with explained(f"Cannot read {self.path / _QUESTIONS_FILE}", "Restore it, or choose another --output_dir."):
            stored = json.loads((self.path / _QUESTIONS_FILE).read_bytes())
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format {version}; this code reads up to {FORMAT_VERSION}. Upgrade maxpoolbert."
                )
            return Questions(**stored)

    @contextmanager
    def changed_questions(self) -> Iterator[Questions]:
        with self.lock("folder"):
            questions = self.questions() if self.exists else Questions()
            yield questions
            _write_json(self.path / _QUESTIONS_FILE, {"format_version": FORMAT_VERSION} | asdict(questions))

    def lock(self, name: str) -> BaseFileLock:
        """The system frees it when its process ends, however that happens."""
        return FileLock(self.untracked(self.work) / "locks" / name)

    @staticmethod
    def untracked(folder: Path) -> Path:
        """Makes a folder that git ignores."""
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / ".gitignore").exists():
            (folder / ".gitignore").write_text("*\n")
        return folder

    def log(self, run: Run) -> Path:
        return self.work / f"{run.name}.log"

    def runs(self) -> list[Run]:
        """Without any whose predictions are missing, which the next call makes again."""
        runs = map(self._read, sorted(self.path.glob("runs/*.json")))
        return [run for run in runs if run.error is not None or self._file(run, ".npz").exists()]

    def stored(self, run: Run) -> Run | None:
        return self._read(self._file(run, ".json")) if self._file(run, ".json").exists() else None

    def has_finished(self, run: Run) -> bool:
        stored = self.stored(run)
        return stored is not None and stored.error is None and self._file(run, ".npz").exists()

    def predictions(self, run: Run) -> Predictions:
        path = self._file(run, ".npz")
        with explained(f"Cannot read {path}", _DAMAGED), np.load(path, allow_pickle=False) as arrays:
            return Predictions(**arrays)

    def save(self, run: Run, predictions: Predictions | None = None) -> None:
        """The record comes last, so a run that has one is whole."""
        if self.has_finished(run):
            return
        if predictions is not None:
            with written_whole(self._file(run, ".npz")) as staged:
                np.savez_compressed(staged, allow_pickle=False, **predictions._asdict())
        _write_json(self._file(run, ".json"), asdict(run))

    def _file(self, run: Run, suffix: str) -> Path:
        return self.path / "runs" / f"{run.name}{suffix}"

    @staticmethod
    def _read(path: Path) -> Run:
        with explained(f"Cannot read {path}", _DAMAGED):
            stored = json.loads(path.read_bytes())
            return Run(**stored | {"task": TaskRecord(**stored["task"]), "variant": Variant(**stored["variant"])})


def _write_json(path: Path, value: Any) -> None:
    with written_whole(path) as staged:
        staged.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")
