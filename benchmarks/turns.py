"""Lets contenders take turns, so that a machine whose speed drifts treats them alike."""

import multiprocessing
import random
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from kernels_maxpoolbert import linear
from maxpoolbert.forward import best_device

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Turn:
    """A contender's side of the exchange: it works only between `begin` and `end`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.is_ready = False

    def begin(self) -> None:
        if not self.is_ready:
            self.connection.send("ready")
            self.is_ready = True
        self.connection.recv()
        self.started = time.perf_counter()

    def end(self) -> None:
        if best_device().type != "cpu":
            torch.accelerator.synchronize()
        self.connection.send(time.perf_counter() - self.started)


def _serve(contender: Callable[[Turn], Any], connection: Connection) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    connection.send(contender(Turn(connection)))


def take_turns(
    contenders: Mapping[str, Callable[[Turn], Any]], turns: int
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Each contender's seconds for each turn, and what it returned."""
    context = multiprocessing.get_context("forkserver")
    pipes, processes = {}, []
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(contender, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    generator = random.Random(0)
    for _ in range(turns):
        # A fixed order would let one contender always start on rested cores.
        for name, pipe in generator.sample([*pipes.items()], len(pipes)):
            time.sleep(0.03)  # The last contender's threads spin for a moment before they sleep.
            pipe.send("go")
            seconds[name].append(pipe.recv())
    results = {name: pipe.recv() for name, pipe in pipes.items()}
    for process in processes:
        process.join()
    return seconds, results


def matrix_limit(width: int, dtype: torch.dtype, turns: int, turn: Turn) -> float:
    """A contender that does nothing but an encoder's largest matrix product. Returns its operations a turn."""
    rows, weight = (torch.randn(count, width, dtype=dtype, device=best_device()) for count in (1024, 4 * width))
    repeats = 10 if rows.is_cpu else 1000
    linear(rows, weight)
    for _ in range(turns):
        turn.begin()
        for _ in range(repeats):
            linear(rows, weight)
        turn.end()
    return 2 * repeats * rows.numel() * len(weight)


def peak_memory() -> int:
    if best_device().type != "cpu":
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def time_command(arguments: Sequence[Any]) -> tuple[float, int]:
    """The wall time and peak resident bytes of a Python process."""
    # A child's peak starts from its parent's size, so a small process stands between this one and the command.
    relay = "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)\n"
    relay += "_, status, usage = os.wait4(child.pid, 0); print(usage.ru_maxrss); sys.exit(status != 0)"
    start = time.perf_counter()
    finished = subprocess.run([sys.executable, "-c", relay, sys.executable, *map(str, arguments)], capture_output=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr.decode()[-2000:])
    return time.perf_counter() - start, int(finished.stdout) * _RSS_UNIT


def print_table(title: str, rounds: Mapping[str, Sequence[float]], extras: Mapping[str, Mapping[str, str]]) -> None:
    """`rounds` holds each contender's seconds a round. `extras` are more columns, by heading and then by contender."""
    rivals = [name for name in ("stock", "tuned stock") if name in rounds]
    headings = ["", "seconds", *(f"speed over {rival}" for rival in rivals), *extras]
    print(f"\n### {title}\n\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, seconds in rounds.items():
        cells = [name, f"{statistics.mean(seconds):.4g}"]
        for rival in rivals:
            ratios = [theirs / ours for theirs, ours in zip(rounds[rival], seconds, strict=True)]
            spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 and name != rival else ""
            cells.append(f"{sum(rounds[rival]) / sum(seconds):.2f}{spread}")
        print(f"| {' | '.join([*cells, *(column.get(name, '') for column in extras.values())])} |", flush=True)
