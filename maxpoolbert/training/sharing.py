"""Lets the runs of one process share work that has the same result in each."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

_results: defaultdict[str, dict[Hashable, Any]] | None = None


def share_work_between_runs() -> None:
    """For a process that does nothing but train: results then stay in memory after their run."""
    global _results
    _results = _results or defaultdict(dict)


def shared[Result](kind: str, key: Callable[[], Hashable], work: Callable[[], Result]) -> Result:
    """`work()`, or the last result of this kind if it had the same key."""
    if _results is None:
        return work()
    last, name = _results[kind], key()
    if name not in last:
        last.clear()
        last[name] = work()
    return last[name]
