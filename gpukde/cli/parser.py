"""The command line's grammar and help."""

import argparse
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import gpukde
from gpukde.backend import registry
from gpukde.engine.request import METHODS
from gpukde.interop.dates import parse_span
from gpukde.model.kernels import KERNELS
from gpukde.selectors import SELECTORS

_EVALUATE = """examples:
  gpukde evaluate data.csv --columns age --bw sj --plot age.png -o age.csv
  gpukde evaluate trips/ --columns x,y --bw 50 --grid 1024 -o map.npz
  gpukde evaluate data.csv --columns price --by city --bounds 0: --grid 0:500:101
  gpukde evaluate data.parquet --columns a,b,c --leave-one-out --log -o scored.parquet
  gpukde evaluate quakes.csv --columns lon,lat --sphere earth --bw 100 --grid 720,360 -o quakes.tif
  gpukde evaluate quakes.csv --columns lon,lat,time --sphere earth --bw 50,3d --grid 90,45,30 -o quakes.nc
  cat data.txt | gpukde evaluate - --at places.csv

Without -o, the result goes to standard output as CSV, with the density last."""
_BANDWIDTH = """examples:
  gpukde bandwidth data.csv --columns age --selector sj
  gpukde bandwidth table.csv --columns age --weights count --sample-size 5000

It prints each column's width as CSV, and the covariance if the kernel is tilted."""
# Colons stand within times, and between the two ends of a range.
_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?(?:Z|[-+]\d\d(?::?\d\d)?)?"
_ENDS = f"({_DATE}|[^:]*):({_DATE}|[^:]*)"


class _Once(argparse.Action):
    """Refuses a second, different value, where argparse would drop the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        given = vars(namespace).setdefault("given", {})
        if self.dest in given and given[self.dest] != values:
            raise argparse.ArgumentError(self, "takes one value, and was given twice")
        given[self.dest] = values
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Once)


def _reader(what: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return read(text)
        except (ValueError, LookupError):
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}") from None

    return checked


def _each(what: str, read: Callable[[str], Any], item: str = "column") -> dict[str, Any]:
    """The settings of a flag that takes a value for each column, with commas between or by being repeated."""
    what += f", or one such for each {item} with commas between"
    return {"action": "extend", "type": _reader(what, lambda text: [read(word.strip()) for word in text.split(",")])}


def _length(text: str) -> float | str:
    """A time span stays text."""
    return float(text) if parse_span(text) is None else text.strip()


def _optional(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() in ("", "none") else read(text)


def _place(text: str) -> float | datetime:
    if not re.fullmatch(_DATE, text):
        return float(text)
    return datetime.fromisoformat(re.sub(r"^(.{10})(?=[Z+-])", r"\1T00:00", text))


def _fields(text: str, pattern: str) -> tuple[str, ...]:
    if (found := re.fullmatch(pattern, text)) is None:
        raise ValueError
    return found.groups()


def _walls(text: str) -> tuple:
    return tuple(map(_optional(_place), _fields(":" if text.lower() in ("", "none") else text, _ENDS)))


def _span(text: str) -> tuple:
    *ends, size = _fields(text, rf"{_ENDS}:([^:]*)" if ":" in text else "(.*)")
    if not (1 if ends else 2) <= int(size) <= 1 << 28:
        raise ValueError
    return *map(_place, ends), int(size)


def _bw(text: str) -> Any:
    if text.lower() in SELECTORS:
        return text.lower()
    rows = [list(map(_length, row.split(","))) for row in text.split(";")]
    return rows if len(rows) > 1 else rows[0] if len(rows[0]) > 1 else rows[0][0]


def _transform(text: str) -> str:
    return _fields(text.lower(), "(log)")[0]


def _sphere(text: str) -> float | str:
    return "earth" if text.lower() == "earth" else float(text)


def _share(text: str) -> float:
    if not 0 < (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) < 1:
        raise ValueError
    return share


def _separator(text: str) -> str:
    if not text:
        raise ValueError
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)


def _encoding(text: str) -> str:
    "a".encode(text)
    return text


def _count(text: str) -> int:
    if int(text) < 0:
        raise ValueError
    return int(text)


def _add_input(parser: argparse.ArgumentParser) -> None:
    files = (
        "text (also .gz, .bz2 or .zst), .xlsx, Parquet or .npy files, folders of Parquet files, or - for standard input"
    )
    parser.add_argument("files", nargs="*", default=["-"], metavar="FILE", help=files)
    group = parser.add_argument_group("reading")
    columns = "the points' columns, by name or by number from 1 (default: all others)"
    group.add_argument("-c", "--columns", action="append", metavar="X,Y", help=columns)
    weights = "a weight for each row; several columns give a density for each"
    group.add_argument("--weights", action="append", metavar="A[,B]", help=weights)
    group.add_argument("--nan-policy", choices=("raise", "omit"), default="raise", help="for rows with missing values")
    group.add_argument(
        "--sep",
        type=_reader("a separator", _separator),
        help="the separator: a character, tab, or space for any white space",
    )
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help=". or , (default: as the numbers show)")
    group.add_argument("--date-order", choices=("dmy", "mdy"), help="for dates such as 01/02/2020")
    group.add_argument(
        "--skip", type=_reader("a number of lines", _count), metavar="LINES", help="lines above the header"
    )
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first line names the columns"
    )
    codecs = "an encoding of text that Python knows, such as cp1252"
    group.add_argument(
        "--encoding", type=_reader(codecs, _encoding), default="utf-8", help=f"{codecs} (default: utf-8)"
    )
    group.add_argument("--sheet", metavar="NAME", help="of a workbook (default: the first)")


def _add_running(parser: argparse.ArgumentParser, exact: bool) -> None:
    group = parser.add_argument_group("running")
    if exact:
        group.add_argument("--rtol", type=float, default=1e-5, help="the relative error allowed (default: 1e-5)")
        group.add_argument("--atol", type=float, default=0.0, help="the absolute error allowed (default: 0)")
        group.add_argument("--method", choices=METHODS, default="auto")
    group.add_argument("--backend", choices=("auto", *registry.NAMES))
    group.add_argument("--threads", type=int, help="default: every core")
    group.add_argument("--progress", action=argparse.BooleanOptionalAction, default=True, help="show it on a terminal")


def _add_shape(group: Any) -> None:
    group.add_argument(
        "--sphere",
        nargs="?",
        const="earth",
        type=_reader("earth or a radius", _sphere),
        metavar="earth|RADIUS",
        help="the first two columns are longitude and latitude in degrees; on the earth, lengths are in km",
    )
    group.add_argument("--crs", help="the coordinate system of the first two columns, such as EPSG:32633")
    group.add_argument(
        "--transform", **_each("log or none", _optional(_transform)), metavar="log|none[,...]", help="smooth the logs"
    )
    sizes = "how many observations the rows stand for, when a selector chooses the width"
    group.add_argument("--sample-size", type=float, metavar="N", help=sizes)
    group.add_argument(
        "--bounds", **_each("LOW:HIGH", _walls), metavar="LOW:HIGH[,...]", help="walls; leave an open end empty"
    )
    group.add_argument(
        "--period",
        **_each("a number, a time span or none", _optional(_length)),
        metavar="P[,...]",
        help="none for a column that does not wrap",
    )


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    group = parser.add_argument_group("the estimate")
    widths = "a standard deviation or a time span such as 3d, one for each column, a covariance as A,B;C,D, or one of "
    widths += ", ".join(SELECTORS)
    group.add_argument("--bw", type=_reader(widths, _bw), help=f"{widths} (default: scott)")
    group.add_argument("--adjust", type=float, default=1.0, help="multiplies the width")
    group.add_argument("--kernel", choices=KERNELS, default="gaussian", metavar="NAME", help=", ".join(KERNELS))
    group.add_argument(
        "--radius", **_each("a number or a time span", _length), help="a compact kernel's reach, in place of --bw"
    )
    _add_shape(group)
    group.add_argument("--adaptive", choices=("abramson", "balloon"))
    group.add_argument("--neighbors", type=float, help="for a balloon (default: the root of the number of rows)")
    group.add_argument("--bw-factors", metavar="COLUMN", help="a factor on the width for each row")
    group.add_argument(
        "--normalize", action=argparse.BooleanOptionalAction, default=True, help="without, give weight per unit volume"
    )
    group.add_argument(
        "--by", action="append", metavar="A[,B]", help="one estimate for each group of rows that agree in these"
    )
    where = parser.add_argument_group("where (default: a grid that covers the estimate)").add_mutually_exclusive_group()
    where.add_argument("--grid", **_each("SIZE or LOW:HIGH:SIZE", _span), metavar="SIZE|LOW:HIGH:SIZE[,...]")
    where.add_argument("--at", metavar="FILE", help="at the rows of this file, whose other columns are kept")
    where.add_argument("--at-points", action="store_true", help="at each row, whose other columns are kept")
    where.add_argument("--leave-one-out", action="store_true", help="the same, from all the other rows")
    group = parser.add_argument_group("writing")
    group.add_argument("--log", action="store_true", help="give the log density")
    formats = ".csv, .tsv (also .gz), .parquet, .npy or .npz; for a GIS, .tif, .nc or .geojson"
    group.add_argument("-o", "--output", metavar="OUT", help=formats)
    shares = "the shares of the mass in the regions of a .geojson file (default: 0.5,0.95)"
    group.add_argument(
        "--levels", **_each("a share such as 0.95 or 95%", _share, "region"), metavar="P[,...]", help=shares
    )
    group.add_argument("--plot", metavar="PICTURE", help="also draw one or two columns, as .png, .pdf or .svg")
    _add_running(parser, exact=True)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gpukde",
        description=gpukde.__doc__,
        epilog="example: gpukde evaluate data.csv --columns x,y --plot map.png -o map.csv",
    )
    parser.add_argument("--version", action="version", version=f"gpukde {gpukde.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    layout = argparse.RawDescriptionHelpFormatter
    _add_evaluate(
        commands.add_parser(
            "evaluate", help="the density of columns in files", epilog=_EVALUATE, formatter_class=layout
        )
    )
    choosing = commands.add_parser(
        "bandwidth", help="choose a bandwidth for them", epilog=_BANDWIDTH, formatter_class=layout
    )
    _add_input(choosing)
    choosing.add_argument("--selector", choices=SELECTORS, default="scott")
    _add_shape(choosing)
    _add_running(choosing, exact=False)
    demo = commands.add_parser("demo", help="a million points on the best back end, checked, timed and drawn")
    demo.add_argument("-n", "--points", type=int, default=1_000_000, help="how many points (default: a million)")
    demo.add_argument("--backend", choices=("auto", *registry.NAMES), help="default: a GPU if one works")
    demo.add_argument("-o", "--output", default="gpukde-demo.png", help="the picture (default: gpukde-demo.png)")
    commands.add_parser("info", help="versions, devices and back ends")
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    joined: list[str] = []
    for word in words:
        # argparse would take -5:5:100 for an option.
        if joined and joined[-1] in ("--grid", "--bounds") and re.match(r"-[\d.i]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return _parser().parse_args(joined)
