"""A progress bar that appears once a job has run for a while."""

import sys
import time
from typing import Any

from gpukde.backend.records import Report

DELAY = 2.0


def silent(done: float) -> None:
    """A report that nobody hears."""


def stretch(report: Report, start: float, stop: float) -> Report:
    """Report a step that spans `start` to `stop` of the whole."""
    return lambda done: report(start + done * (stop - start))


class Progress:
    """Shows nothing if not `enabled`, or if standard error is neither a terminal nor a notebook."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._start = enabled, time.monotonic()
        self._bar: Any = None

    def __call__(self, done: float) -> None:
        if self._bar is not None:
            self._bar.update(max(0, done - self._bar.n))
        elif self._enabled and time.monotonic() - self._start > DELAY:
            self._enabled = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            if self._enabled:
                from tqdm.auto import tqdm

                layout = "gpukde {percentage:3.0f}%|{bar}| {remaining} left"
                self._bar = tqdm(total=1.0, initial=done, bar_format=layout, leave=False)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
