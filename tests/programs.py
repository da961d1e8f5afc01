"""Every CUDA file, in each shape that it is compiled in."""

import re

from gpukde.backend.constants import BY_SOURCE, BY_TARGET
from gpukde.backend.cuda.source import FOLDER, Program, bricks, in_precision, pair_loop, source, splines
from gpukde.backend.records import Term
from gpukde.model.kernels import KERNELS

PRECISIONS = ("float32", "float64")

# Between them, these take every branch of the pair loop.
DETAILED = [
    Term(2, "float32", KERNELS["biweight"]),
    Term(2, "float32", KERNELS["gaussian"], BY_SOURCE),
    Term(3, "float32", KERNELS["uniform"], BY_TARGET),
    Term(20, "float64", KERNELS["raised-cosine"], skips=True),
    Term(8, "float64", KERNELS["exponential"], BY_SOURCE, fallback=True),
]


def programs(dimensions=(2, 40)):
    for file in sorted(FOLDER.iterdir()):
        if file.name == "pairs.cu":
            yield from (pair_loop(Term(d, precision)) for d in dimensions for precision in PRECISIONS)
            yield from map(pair_loop, DETAILED)
        elif file.name == "bricks.cu":
            yield from map(bricks, (2, 3))
        elif file.name == "lattice.cu":
            yield from (splines(d, order) for d, order in ((1, 4), (2, 6), (2, 8), (3, 12)))
            yield splines(2, 4)._replace(macros=(*splines(2, 4).macros, ("TAP", "float")))
            yield splines(3, 8)._replace(macros=(*splines(3, 8).macros, ("PAGED", 1)))
        elif file.name.endswith(".cu") and "REAL" in file.read_text():
            yield from (in_precision(file.name, precision) for precision in PRECISIONS)
        elif file.name.endswith(".cu"):
            yield Program(file.name)


def kernels():
    for program in programs():
        for name in re.findall(r"^KERNEL (\w+)\(", source(program), re.MULTILINE):
            yield program, name
