"""One thread pool for the process.

Numba's own `parallel=True` aborts under concurrent callers or after `fork`, so kernels release the GIL
and run on ordinary threads.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Task = TypeVar("Task")


def _reset() -> None:
    global _pool
    # Threads start on demand, so the limit costs nothing.
    _pool = ThreadPoolExecutor(1024, thread_name_prefix="gpukde")


_pool: ThreadPoolExecutor
_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def run(
    work: Callable[[Task], Any],
    tasks: Sequence[Task],
    threads: int,
    report: Callable[[float], None] | None = None,
) -> list[Any]:
    """Return `work(task)` for each task, and `report` the share that is done as they finish.

    The calling thread works too, so Ctrl-C is seen after one task.
    """
    if len(tasks) == 1:
        return [work(tasks[0])]
    results: list[Any] = [None] * len(tasks)
    queue = list(range(len(tasks)))[::-1]

    def drain(report: Callable[[float], None] | None = None) -> None:
        while True:
            try:
                index = queue.pop()
            except IndexError:
                return
            results[index] = work(tasks[index])
            if report:
                report(1 - len(queue) / len(tasks))

    helpers = [_pool.submit(drain) for _ in range(min(threads, len(tasks)) - 1)]
    try:
        drain(report)
    finally:
        queue.clear()
        # A helper that has not woken yet has nothing left to do.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
    return results
