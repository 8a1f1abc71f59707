"""Hands cells to workers in order, and shows progress."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

from filelock import Timeout

from maxpoolbert.comparison.cell import Cell, train_cell
from maxpoolbert.comparison.presenting import duration
from maxpoolbert.comparison.records import Run
from maxpoolbert.comparison.workers import Worker, WorkerDied
from maxpoolbert.console import say


class Schedule:
    """`seconds` has an estimate for each series. `describe` names a run for the user."""

    def __init__(self, cells: Sequence[Cell], seconds: Mapping[str, float], describe: Callable[[Run], str]) -> None:
        self.waiting, self.seconds, self.describe = deque(cells), seconds, describe
        self.left = {cell.run.name: cell.run for cell in cells}
        self.total = len(cells)
        self.estimated = self.spent = 0.0  # Over the runs that have finished, to correct the estimates by.
        self.lock, self.stopped = threading.Lock(), threading.Event()

    def run(self, workers: Sequence[Worker]) -> None:
        self.workers = min(len(workers), self.total)
        say(f"Estimated time: about {self._time_left()}, with {self.workers} at a time.")
        if len(workers) == 1:
            self._work(workers[0])
            return
        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                for future in as_completed([threads.submit(self._work, worker) for worker in workers]):
                    future.result()
            finally:
                self.stopped.set()
                for worker in workers:
                    worker.close()

    def _work(self, worker: Worker) -> None:
        while cell := self._next():
            try:
                with cell.folder.lock(cell.run.name).acquire(blocking=False):
                    self._train(worker, cell)
            except Timeout:  # Another call on this folder has the cell. Its result will be there later.
                self.waiting.append(cell)
                self.stopped.wait(0.2)

    def _next(self) -> Cell | None:
        with self.lock:
            return self.waiting.popleft() if self.waiting and not self.stopped.is_set() else None

    def _train(self, worker: Worker, cell: Cell) -> None:
        folder, started = cell.folder, time.monotonic()
        is_ours = not folder.has_finished(cell.run)
        try:
            if is_ours:
                worker.call(train_cell, cell)
        except WorkerDied as error:
            if self.stopped.is_set():
                return
            folder.save(replace(cell.run, error=str(error)))
        run = folder.stored(cell.run)
        with self.lock:
            del self.left[cell.run.name]
            if run is None:  # A shared disk can lag behind the job that wrote to it.
                outcome = "done"
            elif run.error is not None:
                outcome = f"FAILED. {run.error} Log: {folder.log(run)}"
            else:
                metric = run.task.metrics[0]
                outcome = f"{metric} {100 * run.score(metric):.2f}" + ", collapsed" * run.collapsed
                if is_ours:
                    self.estimated += self.seconds[run.series]
                    self.spent += time.monotonic() - started
            rest = f" ({self._time_left()} left)" if self.left else ""
            say(f"[{self.total - len(self.left)}/{self.total}] {self.describe(cell.run)}: {outcome}{rest}")

    def _time_left(self) -> str:
        pace = self.spent / self.estimated if self.estimated else 1
        seconds = pace * sum(self.seconds[run.series] for run in self.left.values()) / min(self.workers, len(self.left))
        return duration(seconds)
