"""The commands that work on files: `evaluate` and `bandwidth`."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

import gpukde
from gpukde.api.fitting import Shape, check_shape, read_rows
from gpukde.backend import registry
from gpukde.interop.containers import Array
from gpukde.interop.extras import needs
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import Options, check_options

with needs("cli", "reading files"):
    import pyarrow as pa

    from gpukde.cli.job import Job, for_each_axis
    from gpukde.cli.loading import Chosen, choose, load, matching
    from gpukde.cli.opening import files_of, open_source
    from gpukde.cli.outcomes import Outcome, unused_name
    from gpukde.cli.sources import PARQUET, Dialect, Source
    from gpukde.cli.writing import GEOJSON, GEOTIFF, NETCDF, output_format, refuse_to_replace, whole_file, write_table

_LEVELS = 0.5, 0.95


def _open(names: list[str], arguments: Namespace, scratch: Path) -> list[Source]:
    dialect = Dialect(*(getattr(arguments, name) for name in Dialect._fields))
    threads = max(arguments.threads or registry.default_threads(), 1)
    return [open_source(name, dialect, threads, scratch) for name in names]


def _scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpukde-")))


def _maps(feature: str) -> Any:
    with needs("geo", feature):
        from gpukde.cli import maps
    return maps


def _per_axis(arguments: Namespace, d: int) -> dict[str, Any]:
    return {name: for_each_axis(getattr(arguments, name), d, f"--{name}") for name in ("bounds", "period", "transform")}


def _crs(arguments: Namespace, d: int) -> Any:
    if arguments.crs is not None and d < 2:
        raise ValueError("--crs needs x and y, or longitude and latitude, as the first two --columns.")
    return None if arguments.crs is None else _maps("--crs").read_crs(arguments.crs)


def _describe(arguments: Namespace, d: int, crs: Any) -> tuple[Shape, Options]:
    """The estimate and its options, checked before any file is read through."""
    options = check_options(Options(*(getattr(arguments, name) for name in Options._fields)))
    shape = Shape(*(getattr(arguments, name) for name in Shape._fields))._replace(**_per_axis(arguments, d))
    if shape.radius is not None and len(shape.radius) == 1:
        shape = shape._replace(radius=shape.radius[0])
    shape.refuse_idle_sample_size()
    # Whether dates and time spans suit their columns is not known until those are read.
    with suppress(TypeError):
        check_shape(shape, read_rows(Array(np.broadcast_to(1.0, (d, d)), NUMPY, crs=crs), None, shape)[0], options)
    return shape, options


def _check_map(arguments: Namespace, suffix: str, d: int) -> None:
    """Refuse the flags that a format for a GIS cannot follow."""
    if arguments.levels and suffix != GEOJSON:
        raise ValueError("--levels picks the regions of a .geojson file. Pass -o with such a name, or leave it out.")
    if suffix not in (*GEOTIFF, NETCDF, GEOJSON):
        return
    _maps(f"writing {suffix}")
    for flag in ("at", "at_points", "leave_one_out", *(("grid", "log") if suffix == GEOJSON else ())):
        if getattr(arguments, flag):
            held = "regions, which are traced on a mesh of their own" if suffix == GEOJSON else "a grid"
            raise ValueError(f"--{flag.replace('_', '-')} does not go with {suffix}, which holds {held}. Leave it out.")
    if (suffix in GEOTIFF and d < 2) or (suffix == GEOJSON and d != 2):
        raise ValueError(f"{suffix} needs the two columns of a map, not {d}. Pick them with --columns.")
    if suffix in GEOTIFF and arguments.crs is not None:
        _maps(suffix).check_geotiff_crs(arguments.crs)


def _refuse_several_weights(chosen: Chosen, what: str) -> None:
    if len(chosen.weights) > 1:
        raise ValueError(f"{what} needs one weight for each row, and --weights names {len(chosen.weights)} columns.")


def _check_whole_rows(sources: list[Source]) -> None:
    for source in sources[1:]:
        if sorted(source.names) != sorted(sources[0].names):
            raise ValueError(
                f"{source.title} has other columns than {sources[0].title}, so their rows cannot be kept in one table."
            )


def _coordinates(asked: list[Source], first: Source, columns: Sequence[int]) -> Chosen:
    """The columns of the locations' file: by name, unless one side has none and the two are not laid out alike."""
    (source,), names = asked, {first.names[k] for k in columns}
    alike = names <= set(source.names) and (source.is_named or source.names == first.names)
    positional = not (source.is_named and first.is_named) and not alike and len(source.names) == len(columns)
    return choose(asked, None) if positional else Chosen(matching(first, columns, source))


def _write(stream: IO[bytes], name: str | None, suffix: str, outcome: Outcome) -> None:
    if suffix == ".npy":
        # Given the file itself, NumPy would not say why a write failed.
        np.save(SimpleNamespace(write=stream.write), outcome.values)
    elif suffix == ".npz":
        np.savez(stream, **outcome.arrays())
    elif suffix in GEOTIFF:
        _maps(suffix).write_geotiff(stream, outcome)
    elif suffix == NETCDF:
        _maps(suffix).write_netcdf(stream, outcome)
    elif suffix != GEOJSON:
        write_table(stream, name, outcome.batches(typed=suffix in PARQUET))


def evaluate(arguments: Namespace) -> int:
    suffix, names = output_format(arguments.output), [*arguments.files, *filter(None, [arguments.at])]
    if names.count("-") > 1:
        raise ValueError("standard input can be read only once.")
    outputs = [name for name in (arguments.output, arguments.plot) if name not in (None, "-")]
    with ExitStack() as stack:
        refuse_to_replace(
            outputs, (file for name in names for file in ([sys.stdin.fileno()] if name == "-" else files_of(name)))
        )
        for name in names:
            if suffix in PARQUET and Path(name).resolve() in Path(arguments.output).resolve().parents:
                raise ValueError(f"{arguments.output} would become a part of the input {name}. Write it elsewhere.")
        scratch = _scratch(stack)
        sources, asked = (
            _open(arguments.files, arguments, scratch),
            _open(names[len(arguments.files) :], arguments, scratch),
        )
        chosen = choose(sources, arguments.columns, arguments.weights, arguments.bw_factors, arguments.by)
        columns = chosen.points
        for flag in ("by", "leave_one_out", "plot"):
            if getattr(arguments, flag):
                _refuse_several_weights(chosen, f"--{flag.replace('_', '-')}")
        if suffix == GEOJSON:
            _refuse_several_weights(chosen, GEOJSON)
        _check_map(arguments, suffix, len(columns))
        shape, options = _describe(arguments, len(columns), crs := _crs(arguments, len(columns)))
        kept = sources if arguments.at_points or arguments.leave_one_out else asked
        _check_whole_rows(kept)
        if arguments.plot:
            with needs("plot", "--plot"):
                from gpukde.cli import picture
            picture.check_picture(kind := Path(arguments.plot).suffix.lower()[1:], len(columns), 1)
        stream = stack.enter_context(whole_file(arguments.output))
        drawing = stack.enter_context(whole_file(arguments.plot)) if arguments.plot else None

        data, at = load(sources, chosen, options.nan_policy == "omit", options.progress, scratch), None
        if asked:
            places = _coordinates(asked, sources[0], columns)
            at = load(asked, places, True, options.progress, scratch, data.points.clocks).points
        if drawing and data.groups is not None and kept is not sources:
            picture.check_picture(kind, len(columns), len(data.groups.labels))
        job = Job(data._replace(points=data.points._replace(crs=crs)), shape, options)
        if suffix == GEOJSON:
            _maps(suffix).write_geojson(stream, job.polygons(arguments.levels or _LEVELS), data.keys)
        if drawing or suffix != GEOJSON:
            outcome = job.outcome(at, arguments, suffix in (*GEOTIFF, NETCDF), scratch)._replace(sources=kept)
            if drawing:
                picture.draw(outcome, drawing, kind)
            _write(stream, arguments.output, suffix, outcome)
    return 0


def bandwidth(arguments: Namespace) -> int:
    with ExitStack() as stack:
        sources = _open(arguments.files, arguments, scratch := _scratch(stack))
        chosen = choose(sources, arguments.columns, arguments.weights)
        _refuse_several_weights(chosen, "gpukde bandwidth")
        crs, names = _crs(arguments, len(chosen.points)), [sources[0].names[k] for k in chosen.points]
        flags = "sphere", "sample_size", "nan_policy", "backend", "threads", "progress"
        options = {name: getattr(arguments, name) for name in flags} | _per_axis(arguments, len(names))
        data = load(sources, chosen, arguments.nan_policy == "omit", arguments.progress, scratch)
        points = data.points._replace(crs=crs)
        found = gpukde.select_bandwidth(points, arguments.selector, weights=data.weights, **options)
    if len(found.std) < len(names):
        # A sphere has one length.
        names[:2] = [" and ".join(names[:2])]
    table = {"column": names, "bw": found.std}
    if found.tilt is not None:
        for name, row in zip(names, found.covariance, strict=True):
            table[unused_name(f"covariance_{name}", list(table))] = row
    with whole_file(None) as stream:
        write_table(stream, None, iter([pa.record_batch(table)]))
    return 0
