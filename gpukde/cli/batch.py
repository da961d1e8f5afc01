"""The commands that work on files: `evaluate` and `bandwidth`."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpukde
from gpukde.api.by_group import Grouping
from gpukde.api.fitting import Shape, check_shape, fit
from gpukde.api.group_grids import range_size, shared_grid
from gpukde.api.groups import estimate_groups
from gpukde.api.kde import estimator_of
from gpukde.backend import registry
from gpukde.interop.arguments import read_data
from gpukde.interop.extras import needs
from gpukde.interop.options import Options, check_options
from gpukde.queries.density import warn_if_transposed

with needs("cli", "reading files"):
    import pyarrow as pa

    from gpukde.cli.loading import Chosen, Loaded, choose, load, matching, result_array
    from gpukde.cli.opening import files_of, open_source
    from gpukde.cli.outcomes import Outcome, unused_name
    from gpukde.cli.sources import PARQUET, Dialect, Source
    from gpukde.cli.writing import output_format, refuse_to_replace, whole_file, write_table


def _open(names: list[str], arguments: Namespace, scratch: Path) -> list[Source]:
    dialect = Dialect(*(getattr(arguments, name) for name in Dialect._fields))
    threads = max(arguments.threads or registry.default_threads(), 1)
    return [open_source(name, dialect, threads, scratch) for name in names]


def _scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpukde-")))


def _for_each_axis(values: list | None, d: int, option: str) -> list | None:
    if values is not None and len(values) not in (1, d):
        raise ValueError(f"{option} needs one entry, or one for each of the {d} columns, not {len(values)}.")
    return values and values * (d // len(values))


def _describe(arguments: Namespace, d: int) -> tuple[Shape, Options]:
    """The estimate and its options, checked before any file is read through."""
    options = check_options(Options(*(getattr(arguments, name) for name in Options._fields)))
    per_axis = {
        name: _for_each_axis(getattr(arguments, name), d, f"--{name}") for name in ("radius", "bounds", "period")
    }
    shape = Shape(
        arguments.bw,
        arguments.kernel,
        **per_axis,
        adaptive=arguments.adaptive,
        neighbors=arguments.neighbors,
        bw_factors=arguments.bw_factors,
    )
    check_shape(shape, read_data(np.broadcast_to(0.0, (d, d)), None), options)
    return shape, options


def _grid(spans: list | None, cover: Any) -> gpukde.Grid:
    """Each of `spans` is a size, or a first place, a last place and a size. `cover(sizes)` gives the other axes."""
    if spans is None:
        return cover(None)
    own = cover([max(span[-1], 2) for span in spans]).axes if any(len(span) == 1 for span in spans) else spans
    return gpukde.Grid(*(np.linspace(*span) if len(span) == 3 else axis for span, axis in zip(spans, own, strict=True)))


def _compute(
    data: Loaded, at: NDArray | None, arguments: Namespace, shape: Shape, options: Options, scratch: Path
) -> Outcome:
    points, log, own_rows = data.points, arguments.log, arguments.at_points or arguments.leave_one_out
    (n, d), shape = points.shape, shape._replace(bw_factors=data.factors)
    spans, title = _for_each_axis(arguments.grid, d, "--grid"), "log_density" if log else "density"
    names, default = points.names or (), at is None and spans is None and not own_rows
    rows = read_data(points, data.weights)
    if data.groups is None:
        # A lasting estimate would read a large memory map once more for each call, to see whether it has changed.
        kde = estimator_of(fit(rows, shape, options, lasting=False))
        warn_if_transposed(rows)
        locations = points.values if own_rows else _grid(spans, kde.grid) if at is None else at
        weights = rows.weight_columns.names or () if rows.weight_columns else ()
        places = locations.shape if isinstance(locations, gpukde.Grid) else (len(locations),)
        out = result_array((*places, *rows.each), scratch)
        if arguments.leave_one_out:
            kde.leave_one_out(log, out=out)
        else:
            (kde.logpdf if log else kde.pdf)(locations, out=out)
        return Outcome(out, title, names, locations, estimate=(lambda _: kde) if default else None, weights=weights)
    grouping = Grouping(rows, data.groups, shape, options)
    if own_rows:
        grouping.at_own_points(arguments.leave_one_out, log, out := result_array((n,), scratch))
        grouping.warn()
        return Outcome(out, title, names, points.values)
    size, shared = None, None
    if at is None and d == 1 and (spans is None or len(spans[0]) == 1):
        size = range_size(grouping) if spans is None else spans[0][0]
    else:
        shared = _grid(spans, lambda sizes: shared_grid(grouping, sizes)) if at is None else at
    each = (size,) if shared is None else shared.shape if isinstance(shared, gpukde.Grid) else (len(shared),)
    out = result_array((len(data.groups.labels), *each), scratch)
    found = estimate_groups(grouping, shared, size, log, out)
    estimate = grouping.estimator if default else None
    return Outcome(out, title, names, found.locations, (), found.labels, data.keys, estimate)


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


def evaluate(arguments: Namespace) -> int:
    suffix, names = output_format(arguments.output), [*arguments.files, *filter(None, [arguments.at])]
    if names.count("-") > 1:
        raise ValueError("standard input can be read only once.")
    outputs = [name for name in (arguments.output, arguments.plot) if name not in (None, "-")]
    with ExitStack() as stack:
        refuse_to_replace(
            outputs, (own for name in names for own in ([sys.stdin.fileno()] if name == "-" else files_of(name)))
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
        shape, options = _describe(arguments, len(columns))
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
            at = load(asked, _coordinates(asked, sources[0], columns), True, options.progress, scratch).points.values
        if drawing and data.groups is not None and kept is not sources:
            picture.check_picture(kind, len(columns), len(data.groups.labels))
        outcome = _compute(data, at, arguments, shape, options, scratch)._replace(sources=kept)
        if drawing:
            picture.draw(outcome, drawing, kind)
        if suffix == ".npy":
            # Given the file itself, NumPy would not say why a write failed.
            np.save(SimpleNamespace(write=stream.write), outcome.values)
        elif suffix == ".npz":
            np.savez(stream, **outcome.arrays())
        else:
            write_table(stream, arguments.output, outcome.batches(typed=suffix in PARQUET))
    return 0


def bandwidth(arguments: Namespace) -> int:
    with ExitStack() as stack:
        sources = _open(arguments.files, arguments, scratch := _scratch(stack))
        chosen = choose(sources, arguments.columns, arguments.weights)
        _refuse_several_weights(chosen, "gpukde bandwidth")
        data = load(sources, chosen, arguments.nan_policy == "omit", arguments.progress, scratch)
        names = list(data.points.names or ())
        options = {
            name: getattr(arguments, name) for name in ("sample_size", "nan_policy", "backend", "threads", "progress")
        }
        for name in ("bounds", "period"):
            options[name] = _for_each_axis(getattr(arguments, name), len(names), f"--{name}")
        found = gpukde.select_bandwidth(data.points, arguments.selector, weights=data.weights, **options)
    table = {"column": names, "bw": found.std}
    if found.tilt is not None:
        for name, row in zip(names, found.covariance, strict=True):
            table[unused_name(f"covariance_{name}", list(table))] = row
    with whole_file(None) as stream:
        write_table(stream, None, iter([pa.record_batch(table)]))
    return 0
