"""What a GPU job costs the host, measured without a GPU. Run: python -m benchmarks.host_share [--points N] [WORD ...]

The emulator poses as an H100, and its own time is taken out. "host ms" is what is left, which no GPU would shorten.
The points start on the device. Jobs that are mostly pairs would take minutes, and are left out.
"""

import argparse
import sys
import time
import warnings
from typing import NamedTuple

from benchmarks import jobs
from gpukde.backend import registry
from tests.emulator import cupy
from tests.emulator.gpu import Gpu


class Counts(NamedTuple):
    """`calls` are those of the array namespace. Waits and transfers that hide in such a call are counted too."""

    seconds: float
    launches: int
    calls: int
    waits: int
    copies: int
    bytes_in: int
    bytes_out: int


def count(call):
    """The counts of one call, and its time outside the emulator."""
    before, start = Counts(*(getattr(Gpu, name) for name in Counts._fields)), time.perf_counter()
    call()
    elapsed = time.perf_counter() - start
    counts = Counts(*(getattr(Gpu, name) - value for name, value in before._asdict().items()))
    return counts._replace(seconds=elapsed - counts.seconds)


def warm_count(call, rounds):
    call()
    return min(count(call) for _ in range(rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose names hold one of these")
    parser.add_argument("--points", type=float, default=1e6, help="for the jobs whose names do not say")
    arguments = parser.parse_args()
    sys.modules["cupy"], Gpu.processors, Gpu.capacity = cupy, 132, 1 << 33
    registry._installed = lambda name: name == "cupy"
    warnings.simplefilter("ignore")
    print(f"{'':20}whole job on the CPU  host ms  share launches  calls  waits copies  MB in MB out")
    for name, (d, job) in jobs.FEATURES.items():
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        points, *rest = jobs.feature_arguments(10**6 if name.startswith("1e6") else int(arguments.points), d)
        registry.driver_version = lambda: None
        cpu = warm_count(lambda job=job, x=points, rest=rest: job(x, *rest), 5).seconds
        registry.driver_version, device = (lambda: 13), cupy.asarray(points)
        gpu = warm_count(lambda job=job, x=device, rest=rest: job(x, *rest), 2)
        counts = "".join(f"{number:7}" for number in gpu[1:5]) + "".join(f"{size / 1e6:7.2f}" for size in gpu[5:])
        print(f"{name:20}{1e3 * cpu:20.1f}{1e3 * gpu.seconds:9.1f}{gpu.seconds / cpu:7.2f}  {counts}", flush=True)


if __name__ == "__main__":
    main()
