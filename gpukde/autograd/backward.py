"""The gradients of a loss in the locations, the points and the weights, from its gradient in the densities.

Location j pulls with a strength a_j: the loss's gradient in its density, which for a log is the one in the log over the
density. The gradients in a point and in its weight come from the *swapped sum*, which is the sum of kernels at the
locations with weights a_j, read at the points.
"""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from gpukde.autograd import widths
from gpukde.backend.arrays import Array, namespace
from gpukde.backend.reductions import extremes, weighted_mean
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.payload.columns import Payload
from gpukde.engine.planner import routes
from gpukde.engine.request import Request
from gpukde.engine.tables import Table
from gpukde.interop.arguments import Locations
from gpukde.interop.tables import table_of
from gpukde.interop.weight_columns import SparseWeights
from gpukde.model.estimate import Model, make_model
from gpukde.queries.density import flat_density
from gpukde.queries.gradient import gradient
from gpukde.queries.jacobian import chain_rule

# Ordinary weights may span so many powers of two. Beyond that, each needs a log scale.
_WEIGHT_BITS = 900
# A lattice cannot certify the sums of typical weights beside weights that are so many powers of two heavier.
_LATTICE_BITS = 20
# Up to this size of its log, a density and its slopes are far from the ends of float64's range.
_MODEST_LOG = 300
# Under this, the rounding of a log density spoils the share that each point has in it.
_LEAST_LOG = -1e12


class Loss(NamedTuple):
    """What a backward pass needs beside the model. `upstream` is the loss's gradient in the forward pass's `values`.

    Those may have been `rounded` to float32. `points` are in the data's units, and are there if they have a gradient.
    """

    locations: Locations
    points: Table | None
    width: widths.Width
    log: bool
    rounded: bool
    values: Array
    upstream: Array
    # Those of the log densities, if the forward pass has worked them out.
    slopes: Array | None = None


class _Pulls(NamedTuple):
    """The locations `y` that affect the loss, and its gradient `g` there. The `densities` only steer the work."""

    y: Array
    g: Array
    logs: Array | None
    densities: Array


def _with_rows(model: Model, x: Array, w: Array | None, domain: Domain | None, **options: object) -> Model:
    """The same kernel on other points."""
    sample = model.sample.with_rows(x, w, domain, **options)
    sample = sample._replace(data=sample.data._replace(coordinates=model.sample.coordinates))
    return make_model(sample, model.bandwidth, model.profile, model.radius)


def slopes_of(model: Model, request: Request, logs: Array | None = None) -> Array:
    """A row for each location. Those of a log can leave the log densities in `logs`."""
    slopes = model.sample.xp.empty((request.locations.n, request.points.d))
    gradient(request, model, slopes.reshape(-1), logs)
    return slopes


def _mirrored(domain: Domain, y: Array) -> tuple[Array, Domain | None]:
    """Locations with their reflections in the low or only walls, and the periods that make all other images."""
    xp, (low, high, period) = namespace(y), domain
    walled = (period == 0) & (np.isfinite(low) | np.isfinite(high))
    for k in np.flatnonzero(walled).tolist():
        image = y.copy()
        image[:, k] = 2 * float(low[k] if np.isfinite(low[k]) else high[k]) - y[:, k]
        y = xp.concatenate([y, image])
    period = np.where(walled & np.isfinite(high - low), 2 * (high - low), period)
    low, high = np.where(period > 0, 0, -np.inf), np.where(period > 0, period, np.inf)
    return y, Domain(low, high, period) if period.any() else None


def _swapped_sums(model: Model, pulls: _Pulls, rtol: float) -> Iterator[tuple[Model, Request]]:
    """Requests at the points that add up to the swapped sum: one for typical strengths, and one for any others."""
    sample, xp, domain, (y, g, logs, densities) = model.sample, model.sample.xp, model.sample.domain, pulls
    signs, bits = xp.sign(g), xp.log2(xp.abs(g)) - (0.0 if logs is None else logs / math.log(2))
    least, top = extremes(bits)
    on_lattice, parts = routes.slopes_by_axis(model.request(table_of(y), False)), [slice(None)]
    # Locations in the tails pull hardest. Those where the points are have the strengths that matter to most of them.
    if split := top - least > (_LATTICE_BITS if on_lattice else _WEIGHT_BITS):
        usual = weighted_mean(bits, abs(densities) if logs is None else xp.exp(logs - logs.max()))
        # Without any density to go by, that is NaN, and the top stays.
        top = min(top, float(usual) + (_LATTICE_BITS if on_lattice else _WEIGHT_BITS - 100))
    if domain is not None and model.bandwidth.tilt is not None:
        # A wall mirrors a tilted kernel, so its images cannot move from the locations to the points.
        y, domain = _mirrored(domain, y)
        signs, bits = xp.tile(signs, len(y) // len(g)), xp.tile(bits, len(y) // len(g))
    if split:
        typical = (bits <= top) & (bits >= top - _WEIGHT_BITS)
        parts = [rows for rows in (xp.flatnonzero(typical), xp.flatnonzero(~typical)) if len(rows)]
    for rows in parts:
        least, largest = extremes(bits[rows])
        scales = bits[rows] - largest
        ordinary = largest - least <= _WEIGHT_BITS
        weights = signs[rows] * xp.exp2(scales) if ordinary else signs[rows]
        swapped = _with_rows(model, y[rows], weights, domain, normalize=False, rtol=rtol)
        spec = swapped.spec if ordinary else swapped.spec._replace(log2_weights=scales)
        log2_scale = model.log2_scale + largest + swapped.sample.points.weight_exponent
        request = swapped.request(sample.data.table, False)._replace(spec=spec, log2_scale=log2_scale)
        if (factors := model.factors_at(slice(None))) is not None:
            factors = xp.where(xp.isnan(factors), 1.0, factors)
            spec = spec._replace(location_factors=factors, factor_range=model.spec.factor_range)
            request = request._replace(spec=spec, log2_factors=-sample.points.d * xp.log2(factors))
        # The request has the scale, so a sum that overflows gives an infinite gradient and not an error.
        yield swapped._replace(log2_scale=0.0), request


def _beside(totals: Array, x: Array, compute: Callable[[Request], Array], request: Request) -> Array:
    """More sums at the points `x`, which need only be good beside the `totals` that they are added to.

    Far locations matter to few points, and a floor under nearly all the totals spares the others their pairs.
    """
    xp = namespace(x)
    # A reduction along a short axis is slow.
    sizes = reduce(xp.minimum, (abs(totals[:, k]) for k in range(x.shape[1]))) if totals.ndim > 1 else abs(totals)
    floor = float(xp.sort(sizes)[len(x) // 200])
    if not 0 < floor < math.inf or request.spec.location_factors is not None:
        return compute(request)
    more = compute(request._replace(atol=floor * request.rtol / 20))
    if len(rest := xp.flatnonzero(sizes < floor)):
        more[rest] = compute(request._replace(locations=table_of(x[rest])))
    return more


def _by_swapping(model: Model, pulls: _Pulls, rtol: float, wanted: Collection[str]) -> dict[str, Array]:
    """The gradients in the points and the weights."""
    sample, xp, points, (y, g, logs, _) = model.sample, model.sample.xp, model.sample.points, pulls
    if logs is not None and extremes(logs)[0] < _LEAST_LOG:
        raise ValueError(
            f"a log density is under {_LEAST_LOG:.0e}, where float64 cannot tell which points it comes from, so it "
            "has no gradient in points or weights. Use a larger bw, or leave the farthest locations out."
        )
    x, w = sample.all_rows()
    slopes, sums = xp.zeros(x.shape), xp.zeros(len(x))
    for later, (swapped, request) in enumerate(_swapped_sums(model, pulls, rtol) if len(y) else ()):
        if "points" in wanted:
            slopes += _beside(slopes, x, partial(slopes_of, swapped), request) if later else slopes_of(swapped, request)
        if "weights" in wanted:
            request = request._replace(log2_scale=request.log2_scale - points.weight_exponent)
            sums += _beside(sums, x, swapped.values, request) if later else swapped.values(request)
    if w is not None:
        slopes = xp.where(w[:, None] == 0, 0.0, slopes * w[:, None])
    if points.bad_rows:
        omitted = ~xp.isfinite(x).all(axis=1) | (w is not None and ~xp.isfinite(w))
        slopes, w = xp.where(omitted[:, None], 0.0, slopes), None if w is None else xp.where(omitted, 0.0, w)
        sums = xp.where(omitted, 0.0, sums)
    if "weights" in wanted and sample.options.normalize:
        # More weight on one point thins out the whole density.
        sums -= ((w * sums).sum() if logs is None else g.sum() * points.weight_scale) / points.total
    return {"points": slopes, "weights": xp.where(omitted, 0.0, sums) if points.bad_rows else sums}


def _pulling(model: Model, y: Array, g: Array, logs: Array | None) -> tuple[Array, Array] | None:
    """The locations in one period, and which of them affect the loss. None if one of those has no gradient."""
    xp, domain, pulls = model.sample.xp, model.sample.domain, g != 0
    defined = xp.isfinite(g) if logs is None else xp.isfinite(g) & xp.isfinite(logs)
    if logs is None and not xp.isfinite(y).all():
        defined, pulls = defined & ~xp.isnan(y).any(axis=1), pulls & xp.isfinite(y).all(axis=1)
    if not (defined | (g == 0)).all():
        return None
    if domain is not None:
        y = y.copy()
        for k in domain.axes:
            y[:, k], outside = domain.fold(k, y[:, k], model.sample.points.box)
            pulls &= ~outside
    return y, pulls


def _column(model: Model, loss: Loss, k: int, g: Array, logs: Array | None, wanted: set[str]) -> dict[str, Array]:
    """The gradients for column `k` of the weights, with the stretch as "bw". One that is undefined is a single NaN.

    `logs` are the forward pass's, if it gave those and they are precise enough.
    """
    sample, xp, rtol, table = model.sample, model.sample.xp, model.sample.options.rtol, loss.locations.table
    lever = widths.lever(model) if "bw" in wanted else None
    if lever is not None:
        wanted = wanted | {"points", "grid"}
    # A log's gradients divide by the densities, whose errors take half of the tolerance.
    request, found = model.request(table, loss.log)._replace(rtol=rtol / (lever or 1 + loss.log)), {}
    if "grid" in wanted:
        if (slopes := loss.slopes) is None or lever is not None:
            slopes = slopes_of(model, request, logs := xp.empty(len(g)) if loss.log else None)
        found["grid"] = slopes * g[:, None] if g.all() else xp.where(g[:, None] == 0, 0.0, slopes * g[:, None])
    if wanted == {"grid"}:
        return found
    if loss.log and logs is None:
        logs = model.values(request)
    if (pulling := _pulling(model, sample.read(table), g, logs)) is None:
        return dict.fromkeys(wanted, math.nan) | found
    y, pulls = pulling
    rows = slice(None) if pulls.all() else xp.flatnonzero(pulls)
    if wanted & {"points", "weights"}:
        own = _Pulls(y[rows], g[rows], None if logs is None else logs[rows], loss.values[:, k][rows])
        found |= _by_swapping(model, own, request.rtol, wanted)
    if lever is not None:
        mass = g[rows].sum() if loss.log else (g * model.values(request))[rows].sum()
        found["bw"] = widths.stretch_from_slopes(model, found["points"], y[rows], found["grid"][rows], mass)
    elif "bw" in wanted:
        found["bw"] = widths.stretch_from_moments(model, request, xp.where(pulls, g, 0.0), loss.width.is_matrix)
    return found


def _by_payload(model: Model, loss: Loss, g: Array, logs: Array | None) -> Array | None:
    """The gradient in all columns of weights from one swapped sum, with the strengths as its payload.

    None if some column needs what only its own requests have: far locations, widths, mirrors, or rows left out.
    """
    sample, xp, payload, columns = model.sample, model.sample.xp, model.payload, model.sample.data.weight_columns
    if not (payload and columns) or np.isnan(payload.log2_scales).any() or payload.bad.any() or sample.points.bad_rows:
        return None
    if model.spec.factors is not None or (sample.domain is not None and model.bandwidth.tilt is not None):
        return None
    if loss.log and (logs is None or not (xp.abs(logs) < _MODEST_LOG).all()):
        return None
    pulling = _pulling(model, sample.read(loss.locations.table), xp.abs(g).sum(axis=1), None)
    if pulling is None or not len(rows := xp.flatnonzero(pulling[1])):
        return None
    rtol, strengths = sample.options.rtol / (1 + loss.log), g if logs is None else g * xp.exp(-logs)
    if routes.slopes_by_axis(model.request(loss.locations.table, False)):
        shares = xp.exp(logs - logs.max(axis=0)) if logs is not None else abs(loss.values)
        usual = (abs(strengths) * shares).sum(axis=0) / shares.sum(axis=0)
        if (abs(strengths).max(axis=0) > usual * 2.0**_LATTICE_BITS).any():
            return None
    swapped = _with_rows(model, pulling[0][rows], None, sample.domain, normalize=False, rtol=rtol)
    swapped = swapped.with_payload(Payload.of(table_of(strengths[rows]), swapped.sample.data.table, sample.backend))
    sums = swapped.values(swapped.request(sample.data.table, False))
    if not sample.options.normalize:
        return sums
    scales = xp.asarray(np.exp2(payload.log2_scales - payload.exponents))
    masses = g.sum(axis=0) if loss.log else (sample.read(columns.table) * scales * sums).sum(axis=0)
    return (sums - masses) * scales


def _column_models(model: Model) -> Iterator[Model | None]:
    """One for each column of weights, or None where a column has no weight to be normalised by."""
    sample, columns = model.sample, model.sample.data.weight_columns
    if columns is None or model.payload is None:
        yield model
        return
    x, table = sample.read(sample.data.table), columns.table
    matrix = table.matrix.tocsc() if isinstance(table, SparseWeights) else None
    for k in range(table.d):
        if matrix is not None:
            w = sample.array(matrix[:, [k]].toarray().astype(np.float64))
        else:
            w = sample.read(table.columns(k, k + 1))
        empty = sample.options.normalize and not model.payload.counts[k]
        yield None if empty else _with_rows(model, x, w, sample.domain)._replace(spec=model.spec)


def _in_engine_units(
    model: Model, loss: Loss, upstream: Array, logs: Array | None, wanted: Collection[str]
) -> dict[str, Array]:
    sample, xp, width = model.sample, model.sample.xp, loss.width
    n, d = sample.data.table.n, sample.points.d
    if [*wanted] == ["weights"] and (together := _by_payload(model, loss, upstream, logs)) is not None:
        return {"weights": together}
    # A rule's width follows the points, and their weights unless those come in columns.
    follows = width.rule is not None and ("points" in wanted or ("weights" in wanted and not sample.data.each))
    if follows or "bw" in wanted:
        sample.coordinates.refuse_sphere("a gradient in bw, or through a selector,", "Pass a fixed length as bw.")
    shapes = {"grid": (len(upstream), d), "points": (n, d), "weights": (n, upstream.shape[1]), "bw": (d, d)}
    totals = {name: xp.zeros(shapes[name]) for name in {*wanted, *["bw"] * follows}}
    for k, column in enumerate(_column_models(model) if len(upstream) else ()):
        g = upstream[:, k]
        if column is None:
            found = dict.fromkeys(totals, math.nan if (g != 0).any() else 0.0)
        else:
            found = _column(column, loss, k, g, None if logs is None else logs[:, k], set(totals))
        for name, total in totals.items():
            share = total[:, k] if name == "weights" else total
            share += found[name]
    for name, more in widths.through_rule(model, width, totals["bw"]).items() if follows else ():
        if name in wanted:
            totals[name] += more
    if "bw" in wanted:
        totals["bw"] = widths.in_given_form(model, width, totals["bw"])
    return totals


@np.errstate(over="ignore", invalid="ignore")
def gradients(model: Model, loss: Loss, wanted: Collection[str]) -> dict[str, Array]:
    """Those that are `wanted`, by the argument's name, as arrays of the sample's kind."""
    sample, xp, coordinates, table = model.sample, model.sample.xp, model.sample.coordinates, loss.locations.table
    if model.spec.factors is not None:
        coordinates.refuse_sphere("a gradient with bw_factors", "Use one width for all points.")
    g, logs = loss.upstream, loss.values if loss.log else None
    if loss.log and loss.rounded and not (xp.abs(logs) * 2.0**-24 <= sample.options.rtol / 20).all():
        logs = None
    if coordinates.is_identity:
        return _in_engine_units(model, loss, g, logs, wanted)

    jacobians = coordinates.log_jacobians(sample.read(table))[:, None] if coordinates.logs else 0.0
    upstream, logs = g if loss.log else g * xp.exp(jacobians), None if logs is None else logs - jacobians
    found = _in_engine_units(model.in_engine_units(), loss, upstream, logs, wanted)
    if loss.points is not None:
        found["points"] = chain_rule(coordinates, xp.nan_to_num(sample.read(loss.points)), found["points"], 0.0)
    if "grid" in wanted and loss.locations.given is not None:
        if coordinates.logs and not loss.log:
            g = xp.where(g == 0, 0.0, g * flat_density(model, table, False).reshape(g.shape))
        y = xp.nan_to_num(sample.read(loss.locations.given))
        found["grid"] = chain_rule(coordinates, y, found["grid"], g.sum(axis=1))
    return found
