"""Workers that send each call out as a job, through submitit."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from maxpoolbert.allocator import keep_freed_memory
from maxpoolbert.comparison.workers import Worker, WorkerDied
from maxpoolbert.errors import UserError, explained

_JOBS_AT_A_TIME = 16
_USUAL = {"name": "maxpoolbert", "timeout_min": 720}
_USUAL_ON_SLURM = {"gpus_per_node": 1, "cpus_per_task": 4, "mem_gb": 32}
_SUBMITTING = threading.Lock()


class ClusterWorker:
    def __init__(self, executor: Any) -> None:
        self.executor = executor
        self._job: Any = None
        self._closed = threading.Event()

    def call[A, R](self, function: Callable[[A], R], argument: A) -> R:
        with _SUBMITTING, explained("Cannot submit a job", "Check --cluster_options."):
            if self._closed.is_set():
                raise WorkerDied("The comparison was stopped.")
            job = self._job = self.executor.submit(_in_job, function, argument)
        try:
            while not job.done() and not self._closed.wait(1):
                pass
            if self._closed.is_set() or job.exception() is not None:
                raise WorkerDied(f"Job {job.job_id} ended without a result. Its log is in the folder's work/jobs.")
            result = job.result()
        finally:
            self._job = None
            job.paths.submitted_pickle.unlink(missing_ok=True)  # It holds the user's texts.
        if isinstance(result, UserError):
            raise result
        return result

    def close(self) -> None:
        with _SUBMITTING:
            job = self._job
            self._closed.set()
        if job is not None:
            job.cancel(check=False)


def cluster_workers(
    cluster: str, count: int | None, options: Mapping[str, Any] | Sequence[str], folder: Path, *, use_cpu: bool
) -> list[Worker]:
    try:
        import submitit
    except ImportError:
        raise UserError(
            '--cluster needs submitit. Run `pip install ".[cluster]"` in the maxpoolbert checkout.'
        ) from None
    is_slurm = cluster == "slurm"
    usual = _USUAL | (_USUAL_ON_SLURM if is_slurm else {}) | ({"gpus_per_node": 0} if use_cpu else {})
    with explained(
        f"Cannot use --cluster {cluster}", "Check --cluster_options, and that this machine can submit jobs."
    ):
        executor = submitit.AutoExecutor(folder, cluster=cluster)
        executor.update_parameters(**usual | dict(options if isinstance(options, Mapping) else map(_option, options)))
    return [ClusterWorker(executor) for _ in range(count or (_JOBS_AT_A_TIME if is_slurm else 1))]


def _option(word: str) -> tuple[str, Any]:
    name, _, value = word.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _in_job(function: Callable[[Any], Any], argument: Any) -> Any:
    keep_freed_memory()
    try:
        return function(argument)
    except UserError as error:  # submitit would turn it into a traceback.
        return error
