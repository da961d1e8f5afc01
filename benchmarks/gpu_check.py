"""Checks everything on a real GPU, offline, in under eight minutes. Run: make gpu-check

Each step has its own time limit, and a failure does not stop the next. Logs go to build/gpu-check/.
"""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
LOGS = ROOT / "build" / "gpu-check"
BACKENDS = ("cupy", "numba-cuda")
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
BENCHMARKS = [
    "benchmarks/test_gpu.py",
    *(f"benchmarks/test_{name}.py::test_on_a_gpu" for name in ("embeddings", "autograd")),
]
LAUNCH = """
import sys, gpukde
value = gpukde.evaluate([0, 1], 0, 1, backend=sys.argv[1])
print(value)
assert abs(value - 0.320457) < 1e-6
"""


def step(name, seconds, command, backend=None):
    """Run one command, print the end of its log, and return whether it passed."""
    log, start = LOGS / f"{name.replace(' ', '-')}.log", time.monotonic()
    environment = {**os.environ, "GPUKDE_TEST_BACKENDS": backend or ""}
    with log.open("w") as file:
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            outcome = "failed" if child.wait(seconds - 4) else "passed"
        except subprocess.TimeoutExpired:
            # An interrupt lets pytest report what it has.
            outcome = "timed out"
            os.killpg(child.pid, signal.SIGINT)
            try:
                child.wait(4)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
    print(f"== {name}: {outcome} in {time.monotonic() - start:.0f} s\n{tail}\n", flush=True)
    return outcome == "passed"


def together(steps):
    with ThreadPoolExecutor(max(1, len(steps))) as pool:
        return dict(zip((name for name, *_ in steps), pool.map(lambda arguments: step(*arguments), steps), strict=True))


def main():
    # A background job ignores interrupts, and the steps would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    LOGS.mkdir(parents=True, exist_ok=True)
    outcomes = together([("versions", 25, [sys.executable, "-m", "gpukde", "info"])])
    outcomes |= together([(f"launch {name}", 40, [sys.executable, "-c", LAUNCH, name]) for name in BACKENDS])
    working = [name for name in BACKENDS if outcomes[f"launch {name}"]]

    # The other files need packages that have nothing to do with the GPU.
    files = [
        path
        for path in sorted(ROOT.glob("tests/test_*.py"))
        if re.search(r"\((.*, )?(backend|gpu)[,)]", path.read_text("utf-8"))
    ]
    # Those that hand over device arrays go first, in case time runs out.
    files.sort(key=lambda path: not re.search(r"\(gpu[,)]", path.read_text("utf-8")))
    command = [*PYTEST, "--continue-on-collection-errors", *files]
    # Most of their time goes on the host, in compiling and in the reference sums.
    if importlib.util.find_spec("xdist") and (workers := min(6, (os.cpu_count() or 1) * 3 // 8)) > 1:
        command += ["-n", str(workers)]
    steps = [(f"tests {name}", 220, [*command, "-k", name], name) for name in working]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    for tool in ("memcheck", "racecheck") if sanitizer else ():
        command = [sanitizer, f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", *PYTEST]
        steps += [(f"{tool} {name}", 220, [*command, "tests/test_every_kernel.py"], name) for name in working]
    outcomes |= together(steps)

    if working:
        results = LOGS / "benchmarks.json"
        results.unlink(missing_ok=True)
        outcomes |= together([("benchmarks", 175, [*PYTEST, *BENCHMARKS, f"--benchmark-json={results}"])])
        outcomes |= together([("report", 12, [sys.executable, "-m", "benchmarks.report", results])])
    for name, passed in outcomes.items():
        print(f"{'passed' if passed else 'FAILED'}  {name}")
    if not sanitizer:
        print("skipped  compute-sanitizer, which was not found")
    # One package is enough, so a back end that is not installed does not count against the run.
    return not working or not all(passed for name, passed in outcomes.items() if not name.startswith("launch"))


if __name__ == "__main__":
    sys.exit(main())
