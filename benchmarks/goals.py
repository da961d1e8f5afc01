"""What each job should reach."""

from typing import NamedTuple

from benchmarks.jobs import FEATURES


class Goal(NamedTuple):
    """`who` is `ratio` times as fast as the fastest of `rivals`, or without rivals takes at most `seconds`."""

    job: str
    who: str = "gpukde"
    rivals: tuple[str, ...] = ()
    ratio: float = 0
    seconds: float = 0


# The contender whose `atol` is the worst error of the faster rival.
EQUAL_ERROR = "at equal error"
# The most time that awkward data may take beside clusters, and "auto" beside the best forced method.
CLIFF, PLANNER = 4, 1.5
MOST_BYTES, MOST_FILE_BYTES = 1e9, 6e8
SELECTORS = {
    1: ("scott", "nrd0", "sj", "isj", "plugin", "cv-ml", "cv-ls"),
    2: ("scott", "isj", "plugin", "cv-ml", "cv-ls"),
}
# For each width of unit vectors, the goal beside JAX.
EMBEDDING_DIMENSIONS, EMBEDDING_GOALS = (64, 384, 768), {0.04: 2, 0.15: 1, 0.5: 0.8}
EMBEDDING_MEMORY = "25,000 768-D points at 1e5 locations"


def _member_job(n, d, kernel="gaussian", adaptive=None):
    """Above 1-D, only the Gaussian has a `cdf`."""
    name = ", ".join(filter(None, [kernel, adaptive, f"{n:,} {d}-D points"]))
    members = ("gradient", "leave_one_out", "cdf")[: 3 if d == 1 or kernel == "gaussian" else 2]
    return name, (n, d, kernel, adaptive, members)


# The last two stay quadratic, in their density too. So does the gradient of `triangular`.
MEMBER_JOBS = dict(
    [
        _member_job(200_000, 1, "epanechnikov"),
        _member_job(200_000, 1, "exponential"),
        _member_job(200_000, 2, "epanechnikov"),
        *(_member_job(200_000, 2, kernel) for kernel in ("cosine", "tricube", "triangular")),
        _member_job(100_000, 1, adaptive="abramson"),
        _member_job(100_000, 2, adaptive="abramson"),
        _member_job(200_000, 2, "exponential"),
        _member_job(10_000, 1, "biweight", "abramson"),
        _member_job(10_000, 2, "biweight", "abramson"),
    ]
)


def embedding_job(d, bw, gpu=False):
    return f"{'GPU 1e5 x 1e5' if gpu else '10,000 x 10,000'} unit vectors, d = {d}, bw = {bw}"


def embedding_rivals(bw):
    return ("FlashSinkhorn",) if bw < 0.1 else ("PyKeOps", "PyTorch")


def cpu_goals(avx512):
    """Where a rival does a share of the locations, the ratio is that share of the goal for the whole job."""

    def pairs(d, rival, wide, narrow, who="gpukde"):
        return Goal(f"30,000 x 30,000, d = {d}", who, (rival,), wide if avx512 else narrow)

    binned = "KDEpy", "KDExpress"
    return [
        pairs(2, "JAX", 3, 2.5),
        pairs(2, "SciPy", 100, 60),
        pairs(2, "SciPy", 30, 20, "rtol=1e-12"),
        pairs(8, "JAX", 2, 2),
        pairs(8, "SciPy", 50, 50),
        pairs(32, "SciPy", 50, 30),
        pairs(32, "JAX", 2, 1.5, "rtol=1e-04"),
        *(
            Goal(embedding_job(d, bw), "gpukde", ("JAX",), ratio)
            for d in EMBEDDING_DIMENSIONS
            for bw, ratio in EMBEDDING_GOALS.items()
        ),
        Goal("200 points at 100 locations", "gpukde", ("SciPy",), 2),
        Goal("200 points at 100 locations", 'bw="scott"', ("SciPy",), 2),
        Goal("a new process and one small call", "gpukde", ("SciPy",), 1),
        Goal("a new process and one small call", "first ever", seconds=10),
        *(
            Goal("a new process and 1e6 → 512²", f"first ever, {data}", seconds=2.5)
            for data in ("clusters", "one blob")
        ),
        Goal("Ctrl-C", seconds=1),
        Goal("1e7 → 4,096", "gpukde", binned, 2),
        Goal("1e7 → 1,024²", "gpukde", binned, 2.5),
        Goal("1e7 → 1,024²", EQUAL_ERROR, binned, 4),
        Goal("1e6 → 512²", "gpukde", ("KDEpy",), 8),
        Goal("1e6 → 512²", EQUAL_ERROR, binned, 2),
        Goal("1e6 → 128³", "gpukde", ("KDEpy",), 8),
        Goal("1e6 → 128³", EQUAL_ERROR, binned, 2),
        Goal("biweight, 1e6 → 512²", "gpukde", ("KDEpy",), 2),
        Goal("1e6 at themselves, d = 2", "gpukde", ("KDEpy",), 5),
        Goal("gaussian_kde, 1e5 at themselves", "gpukde", ("SciPy",), 1000),
        Goal("1e5 at themselves, d = 4", "gpukde", ("JAX",), 5),
        Goal("1e5 at themselves, d = 8", "gpukde", ("JAX",), 5),
        Goal("KernelDensity, 1e5 at themselves", "gpukde", ("scikit-learn at 1 location in 10",), 100),
        Goal("cv-ml, 2,000 2-D points", "gpukde", ("statsmodels",), 50),
        Goal("conditional cv-ml, 1,000 rows", "gpukde", ("statsmodels",), 100),
        Goal("conditional cv-ml, 1,000 rows", "gpukde at 20,000 rows", ("statsmodels",), 1),
        Goal("a contour picture of 20,000 points", "gpukde", ("seaborn",), 30),
        Goal("a corner plot of 1e6 8-D samples, saved", "gpukde", ("GetDist",), 2),
        Goal("50 violins of 1e6 points", "gpukde", ("seaborn",), 20),
        Goal("50 violins of 1e6 points, saved", "gpukde", ("seaborn",), 20),
        Goal("KDEClassifier, 1e5 rows, d = 4", "gpukde", ("scikit-learn at 1 location in 10",), 10),
        Goal("10,000 groups of 200 → 256", "gpukde", ("SciPy",), 50),
        Goal("a band from 1,000 resamples of 1e5 points", "gpukde", ("a loop over KDEpy",), 5),
        Goal("1e6 on the sphere → 0.25°", "gpukde", ("scikit-learn at 1 node in 10,000",), 0.01),
        Goal("gradients, 1e5 x 1e5, d = 2", "points and grid", ("JAX at 1 location in 10",), 10),
        *(Goal(f"gradients, 10,000 x 10,000, d = {d}", "points and grid", ("JAX",), 1) for d in (16, 128)),
        Goal("modes of 1e4 2-D points", "gpukde", ("scikit-learn",), 100),
        Goal("500 columns at 1e5 points", "gpukde", ("a loop",), 5),
        Goal("500 columns → 512²", EQUAL_ERROR, ("binning",), 2),
    ]


def cost_goals():
    """For these, `who` takes at most `ratio` times as long as its rival."""
    members = "walls", "period", "gradient", "log gradient", "leave_one_out", "levels"
    return [
        *(Goal("kernels, 1e6 2-D at themselves", who, ("gaussian",), 10) for who in ("epanechnikov", "quartic")),
        *(
            Goal(f"16 generated shapes, 1e6 {at}", "the slowest", ("clusters",), 4)
            for at in ("→ 512²", "at themselves")
        ),
        *(
            Goal(f"6 generated shapes, 1e6 {at}", "the slowest", ("clusters",), 4)
            for at in ("→ 128³", "3-D at themselves")
        ),
        *(Goal("1e6 2-D points", who, ("pdf",), 4) for who in members),
        *(Goal(f'transform="log", 1e6 {d}-D points', "gpukde", ("logs first",), 1.3) for d in (1, 2)),
        Goal("1e6 on the sphere → 0.25°", "gpukde", ("the flat job",), 4),
        Goal("1e6 events over the globe → 256² x 100 days", "gpukde", ("the flat job",), 3),
        Goal("1e6 events in one region → 256² x 100 days", "gpukde", ("the flat job",), 3),
        *(Goal("gradients, 1e5 x 1e5, d = 2", who, ("forward",), 4) for who in ("points", "grid", "points and grid")),
        *(Goal(f"gradients, 10,000 x 10,000, d = {d}", "points and grid", ("forward",), 4) for d in (16, 128)),
        Goal("gradients, 256 x 256, d = 2", "points and grid", ("PyTorch",), 2),
        Goal("modes of 1e6 2-D points", "gpukde", ("pdf",), 50),
        Goal("1e5 2-D points", "abramson", ("pruned",), 3),
        Goal("1e8 rows of parquet → 1,024²", "gpukde", ("read, then evaluate",), 1.3),
        Goal("1e7 rows of parquet → 1,024²", "gpukde", ("read, then evaluate",), 1.3),
        Goal("1e7 rows of csv → 1,024²", "gpukde", ("read, then evaluate",), 1.3),
        Goal("Dask, 1e8 → 1,024²", "two workers", ("two threads",), 1.3),
        *(Goal(job, who, ("pdf",), 10) for job, (*_, members) in MEMBER_JOBS.items() for who in members),
        *(Goal(f"selectors, 1e6 {d}-D points", who, ("pdf",), 100) for d, names in SELECTORS.items() for who in names),
    ]


GPU_BINNED = Goal("GPU 1e8 distinct points → 2,048²", EQUAL_ERROR, ("KDExpress",), 2)


def feature_job(name):
    return f"GPU 1e7 points, {name.removeprefix('1e6 ')}"


def gpu_goals(who):
    """For an H100."""
    keops = "PyKeOps GPU_1D", "PyKeOps GPU_2D"
    return [
        *(Goal(f"GPU 1e6 x 1e6, d = {d}", who, seconds=1e12 / 3.3e12) for d in (2, 3)),
        *(Goal(f"GPU 1e6 x 1e6, d = {d}", who, keops, 1.2) for d in (2, 3)),
        *(Goal(f"GPU 3e5 x 3e5, d = {d}, rtol=1e-4", who, keops, 2) for d in (16, 64)),
        *(
            Goal(embedding_job(d, bw, gpu=True), who, embedding_rivals(bw), 2)
            for d in EMBEDDING_DIMENSIONS
            for bw in EMBEDDING_GOALS
        ),
        Goal("GPU 1e7 x 1,000, d = 2", who, seconds=1e10 / 2.5e12),
        Goal("GPU 5e5 x 5e5, d = 2, rtol=1e-12", who, seconds=2.5e11 / 6e11),
        Goal("GPU 1e6 at themselves", who, keops, 50),
        Goal("GPU gradients, 1e5 x 1e5, d = 2", "gpukde", ("PyKeOps",), 20),
        Goal("GPU 1e8 → 2,048²", who, seconds=0.1),
        Goal("GPU 1e9 → 2,048²", who, seconds=1),
        Goal("GPU 1e4 → 128²", who, seconds=1e-3),
        Goal("GPU conditional cv-ml, 200,000 rows", who, seconds=60),
        *(Goal(feature_job(name), who, ("cpu",), 10) for name in FEATURES),
    ]
