"""One thread pool for the process.

Numba's own `parallel=True` aborts under concurrent callers or after `fork`, and `concurrent.futures` refuses work
once the main script has ended. So kernels release the GIL and run on daemon threads.
"""

import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

Task = TypeVar("Task")


class _Pool:
    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._size = 0

    def _serve(self) -> None:
        while True:
            self._calls.get()()

    def submit(self, call: Callable[[], None], times: int) -> None:
        while self._size < times:
            try:
                threading.Thread(target=self._serve, name="gpukde", daemon=True).start()
            except RuntimeError:
                # The process has no threads to spare, or is ending. The caller does the work.
                break
            self._size += 1
        for _ in range(min(times, self._size)):
            self._calls.put(call)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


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
    # A held lock for each helper that has woken. One that wakes late finds nothing to do, and is not waited for.
    helping: list[threading.Lock] = []
    errors: list[BaseException] = []

    def drain(report: Callable[[float], None] | None = None) -> None:
        while True:
            try:
                index = queue.pop()
            except IndexError:
                return
            results[index] = work(tasks[index])
            if report:
                report(1 - len(queue) / len(tasks))

    def assist() -> None:
        with (busy := threading.Lock()):
            helping.append(busy)
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    try:
        _pool.submit(assist, min(threads, len(tasks)) - 1)
        drain(report)
    finally:
        queue.clear()
        for busy in helping:
            with busy:
                pass
    if errors:
        raise errors[0]
    return results
