"""Files, many groups and Dask."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from scipy import stats

import gpukde
from benchmarks import jobs
from gpukde.cli import main as cli
from tests.reference import Reference

BLOCK = 10**7


def repeated(n):
    """The case of 1e7 points, which the host can check, with the bandwidth for `n`, and its grid as an option."""
    case = jobs.shaped(BLOCK, 2)
    spans = ",".join(f"{low}:{high}:1024" for low, high in case.box.T.tolist())
    return case._replace(bw=case.bw * (n / BLOCK) ** (-1 / 6)), jobs.grid_over(case, 1024), spans


@pytest.fixture
def written(tmp_path):
    """Writes a file of those points, repeated, and removes it afterwards."""

    def write(suffix, n):
        pa, points, path = pytest.importorskip("pyarrow"), jobs.shaped(BLOCK, 2).points, tmp_path / f"points.{suffix}"
        if suffix == "npy":
            np.lib.format.open_memmap(path, "w+", np.float64, (n, 2)).reshape(-1, BLOCK, 2)[:] = points
            return path
        table = pa.concat_tables([pa.table({"x": points[:, 0], "y": points[:, 1]})] * (n // BLOCK))
        module = pytest.importorskip(f"pyarrow.{suffix}")
        (module.write_table if suffix == "parquet" else module.write_csv)(table, path)
        return path

    yield write
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("suffix", "rows"), [("npy", "1e8"), ("npy", "2e8"), ("parquet", "2e8"), ("csv", "1e7"), ("parquet", "1e7")]
)
def test_memory_beyond_the_file_cache(measure, written, suffix, rows):
    (case, grid, spans), path = repeated(n := int(float(rows))), written(suffix, n)
    words = ["evaluate", path, "--bw", str(case.bw), "--grid", spans, "--backend", "cpu", "-o", path.with_name("o.npy")]

    def peak():
        most = 0
        with subprocess.Popen([sys.executable, "-m", "gpukde", *words]) as process:
            while process.poll() is None:
                with contextlib.suppress(OSError, IndexError):
                    most = max(
                        most, int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0])
                    )
                time.sleep(0.005)
        return most * 1024

    measure.notes["bytes"] = measure(f"file: {rows} → 1,024²", suffix, peak, warm=False)
    jobs.check(np.load(words[-1]), case.points, grid, case.bw)


@pytest.mark.parametrize("who", ["gpukde", "read, then evaluate"])
@pytest.mark.parametrize(("suffix", "power"), [("parquet", 8), ("parquet", 7), ("csv", 7)])
def test_files(measure, written, suffix, power, who):
    (case, grid, spans), path = repeated(10**power), written(suffix, 10**power)
    out, duckdb = path.with_name("o.npy"), pytest.importorskip("duckdb")

    def command():
        assert (
            cli.main(["evaluate", str(path), "--bw", str(case.bw), "--grid", spans, "--backend", "cpu", "-o", str(out)])
            == 0
        )
        return np.load(out)

    def in_memory():
        table = duckdb.connect().sql(f"SELECT x, y FROM '{path}'").fetchnumpy()
        return gpukde.evaluate(np.column_stack(list(table.values())), grid, case.bw, backend="cpu")

    values = measure(f"1e{power} rows of {suffix} → 1,024²", who, command if who == "gpukde" else in_memory, 0)
    jobs.check(values, case.points, grid, case.bw)


@pytest.mark.parametrize("who", ["gpukde", "SciPy"])
def test_groups(measure, who):
    rng, job = np.random.default_rng(0), "10,000 groups of 200 → 256"
    rows = rng.normal(rng.normal(size=(10_000, 1)), rng.uniform(0.5, 2, (10_000, 1)), (10_000, 200))
    labels, at = np.arange(10_000).repeat(200), np.linspace(-8, 8, 256)
    if who == "SciPy":
        values = measure(job, who, lambda: [stats.gaussian_kde(row)(at) for row in rows], warm=False)
    else:
        values = measure(job, who, lambda: gpukde.evaluate_groups(rows.ravel(), labels, at, backend="cpu").density)
    for k in range(0, 10_000, 999):
        Reference(rows[k], at, rows[k].std(ddof=1) * 200**-0.2).check(values[k], atol=1e-300)


@pytest.mark.parametrize("who", ["two workers", "two threads"])
def test_dask(measure, who):
    (case, grid, _), job = repeated(10**8), "Dask, 1e8 → 1,024²"
    if who == "two threads":
        points = np.tile(case.points, (10, 1))
        values = measure(job, who, lambda: gpukde.evaluate(points, grid, case.bw, backend="cpu", threads=2), 0)
    else:
        distributed, array = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
        settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        # A cluster leaves OMP_NUM_THREADS=1 behind, which would hold later benchmarks to one thread.
        with patch.dict(os.environ), distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster):
            # Each worker makes its own chunks, and holds them.
            points = array.empty((10**8, 2), chunks=(BLOCK, 2)).map_blocks(_block, meta=np.empty((0, 0))).persist()
            distributed.wait(points)
            values = measure(job, who, lambda: gpukde.evaluate(points, grid, case.bw, backend="cpu").compute(), 0)
    jobs.check(values, case.points, grid, case.bw)


def _block(_):
    return jobs.shaped(BLOCK, 2).points.copy()
