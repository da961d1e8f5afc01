"""A forward or a backward pass of `evaluate` as a function of arrays, which is all that an adapter has to wrap."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukde.api.evaluate import evaluate
from gpukde.api.fitting import Shape, fit, read_rows
from gpukde.autograd import leaves
from gpukde.autograd.backward import Loss, gradients, slopes_of
from gpukde.autograd.widths import RULES, Width
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.interop.arguments import read_locations
from gpukde.interop.containers import read
from gpukde.interop.grid import Grid
from gpukde.interop.libraries import is_dask
from gpukde.interop.options import Options, check_options, check_rtol, choice
from gpukde.interop.results import Result
from gpukde.interop.transforms import is_selector
from gpukde.model.estimate import Model
from gpukde.queries.density import warn_if_transposed
from gpukde.selectors import SELECTORS

_DIFFERENTIABLE = "points", "grid", "weights", "bw"
# With no other arguments, one request gives both a log density and its gradient in the locations.
_PLAIN = (*_DIFFERENTIABLE, "log", "bounds", "period", *(name for name in Options._fields if name != "atol"))
SECOND_DERIVATIVES = "gpukde.evaluate has no second derivatives: its gradients cannot be differentiated again."


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape if hasattr(value, "shape") else np.shape(value))


def _dimensions(points: Any) -> int:
    shape = _shape(points)
    return shape[1] if len(shape) > 1 else 1


def _model(arguments: dict[str, Any]) -> Model:
    """The one that `evaluate` makes, but without its `atol`, which is in the density's units and no gradient's."""
    given: dict[str, Any] = {"backend": None, **arguments, "atol": 0.0}
    shape = Shape(**{name: given[name] for name in Shape._fields if name in given})
    options = Options(**{name: given[name] for name in Options._fields if name in given})
    data, shape, _ = read_rows(given["points"], given.get("weights"), shape)
    return fit(data, shape, check_options(options, settled=True), False)


def _work_ahead(options: dict[str, Any], shapes: list[tuple[int, ...]], outs: Sequence[Any] | None) -> list[Any]:
    """The log densities and their slopes."""
    model = _model(options)
    locations = read_locations(options["grid"], data := model.sample.data)
    warn_if_transposed(data)
    results = [Result(shape, locations.library or data.library, outs and outs[k], ()) for k, shape in enumerate(shapes)]

    def work(model: Model) -> list[Any]:
        logs = model.sample.xp.empty(locations.table.n)
        found = logs, slopes_of(model, model.request(locations.table, True), logs)
        return [result.fill_with(model.sample.gpu, array) for result, array in zip(results, found, strict=True)]

    return model.resident(work, locations.views)


class Call(NamedTuple):
    """The arguments in `names` come as arrays, in that order, and the others are `constants`.

    A backward pass gives the gradients in the `wanted` arguments. It takes more arrays: what the forward pass gave,
    and the loss's gradient in the values. An array named "axis" is the next axis of a `Grid`. A forward pass that works
    `ahead` gives the slopes at the locations too.
    """

    constants: dict[str, Any]
    names: tuple[str, ...]
    wanted: tuple[str, ...] = ()
    ahead: bool = False

    @property
    def rule(self) -> str | None:
        """The selector that gives the width, if one does."""
        if "bw" in self.names or "radius" in self.names or self.constants.get("radius") is not None:
            return None
        bw = self.constants["bw"]
        return "scott" if bw is None else bw if is_selector(bw) else None

    def backward(self, wanted: tuple[str, ...]) -> "Call":
        """The backward pass, if those gradients exist."""
        for name in wanted:
            if name not in _DIFFERENTIABLE:
                raise ValueError(
                    f"{name} cannot be differentiated: evaluate has gradients in points, grid, weights and bw. "
                    "Pass it as a constant, with detach() or jax.lax.stop_gradient."
                )
        if self.constants.get("adaptive") is not None:
            raise ValueError(
                "adaptive cannot be differentiated. Hold the widths fixed: pass "
                "KDE(..., adaptive='abramson').bw_factors as bw_factors."
            )
        if (rule := self.rule) is not None and rule not in RULES:
            choice(rule, "a bw given by name", SELECTORS)
            raise ValueError(
                f"bw={rule!r} cannot be differentiated. Use 'scott' or 'silverman', or hold the width fixed: "
                f"pass the result of select_bandwidth(points, {rule!r}) as bw."
            )
        if self.constants.get("kernel") == "uniform" and (rule or wanted != ("weights",)):
            raise ValueError(
                "kernel='uniform' has no slope, so it can be differentiated only in weights, at a fixed width. "
                "Use a kernel such as 'epanechnikov'."
            )
        return Call(self.constants, self.names, wanted)

    def forward(self, wanted: tuple[str, ...], arrays: Sequence[Any]) -> "Call":
        """The forward pass to make if those gradients will be wanted. It refuses what the backward pass would."""
        self.backward(wanted)
        given = {name: value for name, value in self._arguments(arrays).items() if value is not None}
        if "grid" not in wanted or given.get("log") is not True or any(name not in _PLAIN for name in given):
            return self
        # Frames may hold geometry, or columns of weights.
        rows = [name for name in ("points", "weights") if name in given]
        if not all(name in self.names or isinstance(given[name], np.ndarray) for name in rows):
            return self
        # In many dimensions, a width's gradient needs finer slopes.
        finer = ("bw" in wanted or self.rule is not None) and _dimensions(given.get("points")) > LATTICE_DIMENSIONS
        columns = "weights" in given and len(given["weights"].shape) > 1
        return Call(self.constants, self.names, (), not (finer or columns))

    def _arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return {**self.constants, **dict(zip(self.names, arrays, strict=False))}

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        """Those of the results. The arrays need only have shapes."""
        given = self._arguments(arrays)
        if self.wanted:
            return [_shape(given[name]) for name in self.wanted]
        if "axis" in given:
            shape = tuple(array.shape[0] for name, array in zip(self.names, arrays, strict=True) if name == "axis")
        else:
            shape, flat = _shape(given["grid"]), _dimensions(given["points"]) == 1
            if not (isinstance(given["grid"], Grid) or (len(shape) < 2 and (flat or shape == (0,)))):
                shape = shape[:-1]
        return [shape, _shape(given["grid"])] if self.ahead else [shape + _shape(given.get("weights"))[1:]]

    def takes_batch(self, batched: Sequence[bool]) -> bool:
        """Whether one call can serve a batch of those arrays, as it can if only the locations differ."""
        shared = [name == "grid" for name in self.names] + [True] * (len(batched) - len(self.names))
        return list(batched) == shared and self.wanted in ((), ("grid",))

    def run(self, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> list[Any]:
        """The results, in `outs` if those are given."""
        options = self._arguments(arrays)
        if options.pop("axis", None) is not None:
            options["grid"] = Grid(*(array for name, array in zip(self.names, arrays, strict=False) if name == "axis"))
        if not self.wanted:
            if lazy := [name for name, value in options.items() if is_dask(value)]:
                raise ValueError(f"{lazy[0]} is a Dask collection, which cannot be differentiated. Compute it first.")
            if options.get("log"):
                # The backward pass divides by the densities, so the two passes share the tolerance.
                options["rtol"] = check_rtol(options.get("rtol", Options().rtol)) / 2
            if self.ahead:
                return _work_ahead(options, self.shapes(arrays), outs)
            return [evaluate(**options, out=outs and outs[0])]
        model, (values, *slopes, upstream) = _model(options), (read(own, "values") for own in arrays[len(self.names) :])
        data, shapes = model.sample.data, dict(zip(self.wanted, self.shapes(arrays), strict=True))
        locations = read_locations(options["grid"], data)
        size = locations.table.n, math.prod(data.each)
        points = read(options["points"], "points").table(data.table.n, data.d) if "points" in shapes else None
        width, log = Width(self.rule, len(shapes.get("bw", (1, 1)))), bool(options.get("log"))
        rounded, tables = values.values.dtype.itemsize < 8, [array.table(*size) for array in (values, upstream)]
        tables += [array.table(size[0], data.d) for array in slopes]
        results = [Result(shape, upstream.library, outs and outs[k], ()) for k, shape in enumerate(shapes.values())]

        def work(model: Model) -> list[Any]:
            loss = Loss(locations, points, width, log, rounded, *map(model.sample.read, tables))
            found = gradients(model, loss, self.wanted)
            return [
                result.fill_with(model.sample.gpu, found[name])
                for name, result in zip(self.wanted, results, strict=True)
            ]

        return model.resident(work, locations.views + tables[1].views)


def _snapshot(value: Any) -> Any:
    """The backward pass comes later, and must not see what the caller has changed by then."""
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_snapshot(item) for item in value])
    if isinstance(value, np.ndarray):
        return value if type(value) is np.memmap else value.copy()
    return value.copy() if hasattr(type(value), "copy") else value


def split(arguments: dict[str, Any], kind: type) -> tuple[Call, list[Any]]:
    """The forward pass for these arguments, and those of them that are a framework's arrays, of that `kind`."""
    constants = {}
    arrays: dict[str, Any] = {}
    for name, value in arguments.items():
        if name == "out":
            if value is not None:
                raise ValueError("out cannot be used when an argument is traced or requires gradients. Leave it out.")
        elif isinstance(value, kind):
            arrays[name] = value
        elif any(isinstance(leaf, kind) for leaf in leaves(value)):
            raise TypeError(
                f"{name} cannot be traced or differentiated as a list or a mapping of arrays. "
                "Stack them into one array, or pass plain numbers."
            )
        else:
            constants[name] = _snapshot(value)
    if "grid" in arrays and len(arrays["grid"].shape) < 2 and _dimensions(arguments["points"]) == 1:
        # With an axis for the coordinate, a batch of locations is again an array of locations.
        arrays["grid"] = arrays["grid"][..., None]
    return Call(constants, tuple(arrays)), list(arrays.values())
