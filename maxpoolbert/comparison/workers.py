"""Long-lived processes that each run one call at a time.

multiprocessing's pools import the user's script again in each worker, lose every call when one worker dies, and
cannot give a worker its own GPU before it imports torch.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, Protocol

from maxpoolbert.allocator import keep_freed_memory
from maxpoolbert.errors import UserError
from maxpoolbert.training.sharing import share_work_between_runs


class WorkerDied(UserError):
    pass


class Worker(Protocol):
    def call[A, R](self, function: Callable[[A], R], argument: A) -> R: ...

    def close(self) -> None:
        """Ends any call at once. Another thread may be waiting for it."""


class ThisProcess:
    def call[A, R](self, function: Callable[[A], R], argument: A) -> R:
        return function(argument)

    def close(self) -> None:
        pass


class Subprocess:
    """Starts with its first call, and again after it has died."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self._process: Any = None
        self._closed = False
        self._starting = threading.Lock()

    def call[A, R](self, function: Callable[[A], R], argument: A) -> R:
        process = self._running()
        try:
            # Twice, so that the thread that watches the pipe need not wait for the imports.
            pickle.dump(pickle.dumps((function, argument)), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            self._end(process)
            killed = os.name == "posix" and process.returncode == -signal.SIGKILL
            cause = "was killed, most likely for lack of memory" if killed else f"ended with {process.returncode}"
            raise WorkerDied(f"The worker {cause}. Try fewer --workers or a smaller batch.") from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        with self._starting:
            self._closed = True
            if self._process is not None:
                self._end(self._process)

    def _running(self) -> Any:
        with self._starting:
            if self._closed:
                raise WorkerDied("The comparison was stopped.")
            if self._process is None or self._process.poll() is not None:
                # A worker ends abruptly. multiprocessing then frees its semaphores, and need not say so.
                quiet = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"]))
                inherited = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": quiet}
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=inherited | self.environment,
                )
            return self._process

    @staticmethod
    def _end(process: Any) -> None:
        process.kill()
        process.wait()
        for pipe in (process.stdin, process.stdout):
            with suppress(OSError):
                pipe.close()


def local_workers(count: int | None, *, use_cpu: bool) -> list[Worker]:
    """By default one for each GPU, or else one."""
    import psutil
    import torch

    if count == 0:
        return [ThisProcess()]
    gpus = 0 if use_cpu else torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:gpus]
    count = count or gpus or 1
    cores = min(psutil.cpu_count(logical=False) or 1, os.process_cpu_count() or 1)
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // count)))} if count > 1 else {}
    devices = [{"CUDA_VISIBLE_DEVICES": name} for name in names] or [{}]
    return [Subprocess(threads | devices[index % len(devices)]) for index in range(count)]


def serve() -> None:
    """A worker's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and must not take this for a failure.
    keep_freed_memory()
    share_work_between_runs()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, calls), daemon=True).start()
    while True:
        try:
            function, argument = pickle.loads(calls.get())
            reply: tuple[Any, Exception | None] = (function(argument), None)
        except UserError as error:
            reply = (None, error)
        except Exception:  # A library's exception may not survive pickling.
            reply = (None, RuntimeError(traceback.format_exc()))
        pickle.dump(reply, replies)
        replies.flush()


def _listen(requests: BinaryIO, calls: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes when the parent ends, however it ends, and the worker goes with it."""
    try:
        while True:
            calls.put(pickle.load(requests))
    finally:
        os._exit(0)
