"""The `gpukde` command."""

import argparse
import errno
import os
import platform
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata

import gpukde
from gpukde.backend import registry
from gpukde.backend.driver import capabilities
from gpukde.cli.parser import parse

_PACKAGES = ("numpy", "scipy", "numba", "llvmlite", "cupy-cuda12x", "cupy-cuda13x", "cupy", "numba-cuda")
# Whole phrases, so that names of files and columns in a message stay as they are.
_SPELLINGS = {
    " as bw when you evaluate.": " as --bw when you evaluate.",
    ". With normalize=False it": ". With --no-normalize it",
    ". Pass normalize=False to": ". Pass --no-normalize to",
    ". Use log=False.": ". Leave out --log.",
    ". Pass log=True, or use logpdf.": ". Pass --log.",
    ". Pass log=True.": ". Pass --log.",
    ". Pass size=.": ". Pass --grid.",
    " as tz_localize does in pandas,": " as in 2020-01-31T12:00Z,",
    " such as '3d' or np.timedelta64(3, 'D'),": " such as 3d or 12h,",
    ". Leave sphere out, or pass points.to_crs(4326).": ". Leave --sphere out.",
    " Pass points.to_crs(4326).": "",
    " To use further columns of a GeoDataFrame, name them: {'geometry': 50, 'time': '3d'}.": "",
    " or as a mapping such as {'income': 'log'}.": " as in --transform none,none,log.",
    "sample_size is for a selector": "--sample-size is for a selector",
}


def _info(arguments: argparse.Namespace) -> int:
    print(f"gpukde {gpukde.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    print(", ".join(f"{name} {found.version}" for name in _PACKAGES for found in metadata.distributions(name=name)))
    driver = registry.driver_version()
    print("NVIDIA driver:", "none" if driver is None else f"for CUDA {driver}")
    if driver is not None:
        print("Compute capability:", ", ".join(map(str, capabilities())) or "unknown")
        print(f"Extra for this machine: {registry.extra_of('cupy')} or {registry.extra_of('numba-cuda')}")
    for name, status in gpukde.backends().items():
        print(f"{name:<11} {'works' if status else 'no':<6} {status.detail}")
    return 0


def _demo(arguments: argparse.Namespace) -> int:
    from gpukde.cli.demo import demo

    return 0 if demo(arguments.points, arguments.backend, arguments.output) else 1


def _on_files(arguments: argparse.Namespace) -> int:
    from gpukde.cli import batch

    if arguments.files == ["-"] and sys.stdin.isatty():
        raise ValueError("name a file to read, or pipe one in. For examples, pass --help.")
    return batch.evaluate(arguments) if arguments.command == "evaluate" else batch.bandwidth(arguments)


_COMMANDS = {"info": _info, "demo": _demo, "evaluate": _on_files, "bandwidth": _on_files}


def _say(message: object) -> None:
    """One line on standard error, with the library's arguments spelled as options."""
    text = re.sub(
        r"\b(nan_policy|method|adaptive|kernel|bw|transform)='([\w-]+)'",
        lambda m: f"--{m[1].replace('_', '-')} {m[2]}",
        str(message),
    )
    for python, option in _SPELLINGS.items():
        text = text.replace(python, option)
    print(f"gpukde: {text}", file=sys.stderr)


@contextmanager
def _stoppable(received: list[int]) -> Iterator[None]:
    """Both signals unwind the command, so that it cleans up. They are noted, since libraries reword the exception."""

    def stop(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM) if main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def main(argv: Sequence[str] | None = None) -> int:
    arguments, received = parse(sys.argv[1:] if argv is None else argv), list[int]()
    try:
        with _stoppable(received), warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_: _say(f"warning: {message}")
            return _COMMANDS[arguments.command](arguments)
    except BaseException as error:
        if received or isinstance(error, KeyboardInterrupt):
            _say("stopped.")
            return 128 + (received[0] if received else signal.SIGINT)
        if not isinstance(error, ValueError | TypeError | OSError | MemoryError | ImportError | gpukde.BackendError):
            raise
        if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.ENOSPC) and sys.stdout is sys.__stdout__:
            # Else Python would fail again when it flushes on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            _say("the output was closed before its end.")
            return 141
        named = (
            isinstance(error, OSError) and error.strerror and f"{error.filename or 'cannot write'}: {error.strerror}."
        )
        _say(named or str(error) or "out of memory.")
        return 1
