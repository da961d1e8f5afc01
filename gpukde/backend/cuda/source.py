"""Assembles the CUDA C++ of one file in kernels_cuda/, with its constants and headers."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpukde.backend import constants, products
from gpukde.backend.records import Term

# The sources are inside the package when it is installed, and beside it in a checkout.
FOLDER = next(filter(Path.is_dir, (folder / "kernels_cuda" for folder in Path(__file__).parents[2:4])))
# Threads in a warp and in a block, columns of a lattice that a warp blurs, and rows that a warp puts in order.
WARP, BLOCK, COLUMNS, RUN = 32, 128, 8, 1024
# The sources that one block of a matrix product goes through.
STRIP = 1024
# A block of a sweep has 2^FAN_BITS parts. The cosine's series ends before SWEEP_POWERS at any tolerance.
FAN_BITS, SWEEP_POWERS = 3, 40
# Up to so many dimensions, the pair loop holds its targets in registers.
_HELD_AXES = 16


class Program(NamedTuple):
    """A file, and the macros that it is compiled with."""

    file: str
    macros: tuple[tuple[str, object], ...] = ()


PRODUCTS = Program("products.cu")


def in_precision(file: str, precision: str) -> Program:
    return Program(file, (("REAL", "float" if precision == "float32" else "double"),))


def targets_per_thread(term: Term) -> int:
    """As many as fit the registers: each shares the cost of loading a source."""
    if term.fallback:
        return 1
    return (4 if term.d <= _HELD_AXES else 2) // (1 if term.precision == "float32" else 2)


@functools.cache
def pair_loop(term: Term) -> Program:
    shape = (
        ("D", term.d),
        ("UNIT", term.unit),
        ("TARGETS", targets_per_thread(term)),
        ("HELD_AXES", _HELD_AXES),
        ("PROFILE", ", ".join(map(str, term.profile))),
        ("SCALING", term.scaling),
        ("FOLDED", int(term.folded)),
        ("SKIPS", int(term.skips)),
        ("FALLBACK", int(term.fallback)),
    )
    return Program("pairs.cu", in_precision("pairs.cu", term.precision).macros + shape)


def bricks(d: int) -> Program:
    return Program("bricks.cu", (("D", d),))


def splines(d: int, order: int) -> Program:
    return Program("lattice.cu", (("D", d), ("ORDER", order)))


def _with_headers(file: str, seen: set[str]) -> str:
    if file in seen:
        return ""
    seen.add(file)
    text = (FOLDER / file).read_text("utf-8").replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda match: _with_headers(match[1], seen), text)


def _horner(coefficients: Iterable[float], kind: str) -> str:
    return functools.reduce(lambda inner, last: f"fma({inner}, x, {last})", (f"({kind}){c!r}" for c in coefficients))


@functools.cache
def source(program: Program) -> str:
    """One self-contained text, so that a compiler's cache notices any change."""
    cosine, cosine_slope = constants.cosine_polynomials()
    macros = [
        *((name, value) for name, value in vars(constants).items() if name.isupper()),
        *{"BLOCK": BLOCK, "COLUMNS": COLUMNS, "RUN": RUN, "STRIP": STRIP}.items(),
        *{"FAN_BITS": FAN_BITS, "SWEEP_POWERS": SWEEP_POWERS}.items(),
        *((name, getattr(products, name)) for name in ("WILD", "HOME", "REMAINDER", "STATE_ROWS")),
        ("EXP2_POLYNOMIAL(x)", _horner(constants.exp2_polynomial(10, -0.5), "double")),
        ("COSINE_POLYNOMIAL(T, x)", _horner(cosine, "T")),
        ("COSINE_SLOPE_POLYNOMIAL(T, x)", _horner(cosine_slope, "T")),
        *program.macros,
    ]
    return "".join(f"#define {name} {value}\n" for name, value in macros) + _with_headers(program.file, set())
