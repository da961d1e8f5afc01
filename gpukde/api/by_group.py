"""Splits a sample by label, and estimates each group.

Small groups are one job. Others that share a width and locations are weight columns, and the rest go one by one.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.api.fitting import Shape, check_shape, fit, read_factors
from gpukde.api.kde import KDE, estimator_of
from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.notices import warn
from gpukde.backend.records import DeviceView, Whitening
from gpukde.backend.runs import Runs, sort_by_key
from gpukde.engine import accuracy
from gpukde.engine.kernel_spec import Groups, KernelSpec
from gpukde.engine.planner import routes
from gpukde.engine.progress import Progress
from gpukde.engine.tables import Table
from gpukde.interop.arguments import Data
from gpukde.interop.containers import read
from gpukde.interop.labels import read_labels
from gpukde.interop.libraries import NUMPY, library_of
from gpukde.interop.options import Options
from gpukde.interop.results import Result
from gpukde.interop.tables import HostTable, table_of
from gpukde.interop.weight_columns import SparseWeights, WeightColumns
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model
from gpukde.model.kernels import scale_of
from gpukde.model.overflow import fill_in_range
from gpukde.model.sample import NoEstimateError, Sample, survey
from gpukde.queries.default_grid import warn_of_fill_values, window_for
from gpukde.queries.density import flat_density
from gpukde.queries.footprint import Footprint, footprint_of, footprint_of_rows, padding_of
from gpukde.queries.jacobian import in_data_units
from gpukde.selectors.group_rules import grouped_rule
from gpukde.selectors.rules import FACTORS


class Widths(NamedTuple):
    """Each group's standard deviations and correlations. They are NaN until it has an estimate."""

    std: NDArray
    correlations: NDArray

    def record(self, groups: int | NDArray, bandwidth: Bandwidth) -> None:
        tilt = np.eye(len(bandwidth.std)) if bandwidth.tilt is None else bandwidth.tilt
        self.std[groups], self.correlations[groups] = bandwidth.std, tilt @ tilt.T


class _Small(NamedTuple):
    """The `groups` that are one request, their widths and tilts, and their places `among` the `runs` of all groups.

    Each run's weights `w` are in a unit of its own: 2 to its entry in `exponents`.
    """

    groups: NDArray
    std: NDArray
    tilts: NDArray | None
    among: NDArray
    runs: Runs
    w: Array | None
    exponents: NDArray


def _read_labels(groups: Any, sample: Sample) -> tuple[NDArray, Array]:
    """`read_labels`, with codes of the sample's kind. Numbers on its GPU are coded there, if float64 holds them."""
    n, xp = sample.data.table.n, sample.xp
    if xp is not np and library_of(groups).on_gpu and (given := read(groups, "groups")).view and given.shape == (n,):
        values = sample.read(given.table(n, 1))[:, 0]
        missing = xp.isnan(values)
        labels = to_host(distinct := xp.unique(values[~missing]))
        if given.view.dtype.kind == "f" or np.abs(labels).max(initial=0) < 2**53:
            return labels.astype(given.view.dtype), xp.where(missing, -1, distinct.searchsorted(values)).astype("i4")
    labels, codes = read_labels(groups, "groups", n)
    return labels, xp.asarray(codes)


class Grouping:
    """The rows that count, in the order of their `labels`. With CuPy, rows that are on a GPU stay there."""

    def __init__(self, data: Data, groups: Any, shape: Shape, options: Options) -> None:
        data.refuse_columns("evaluate_groups")
        self.data, self._shape, self._options, self._checked = data, shape, options, check_shape(shape, data, options)
        self._sample = survey(data, options._replace(normalize=False), self._checked.domain, False)
        beside = [each for each in (groups, shape.bw_factors) if self._sample.views and library_of(each).on_gpu]
        views = tuple(view for each in beside if (view := read(each, "groups or bw_factors").view))
        self._sample.resident(partial(self._sort, groups), views)
        count, d = len(self.labels), data.table.d
        self.widths = Widths(np.full((count, d), np.nan), np.full((count, d, d), np.nan))
        self._failures: dict[int, str] = {}
        self._models: dict[int, Model | None] = {}
        self._filled = 0.0

    def _sort(self, groups: Any, sample: Sample) -> None:
        self.labels, self._codes = _read_labels(groups, sample)
        if self._options.nan_policy == "raise" and len(self._codes) and self._codes.min() < 0:
            raise ValueError(
                f"groups is missing in row {int(self._codes.argmin())}. Pass nan_policy='omit' to leave such rows out."
            )
        x, _, rows = sample.rows()
        bounds, order = sort_by_key(self._codes[rows], len(self.labels))
        bounds = to_host(bounds)
        if order is not None:
            order = order[int(bounds[0]) :]
            x, rows = x.take(order, axis=0), order if isinstance(rows, slice) else rows[order]
        factors = None if self._shape.bw_factors is None else read_factors(self._shape.bw_factors, sample)
        self._w, self._factors = (None if each is None else each[rows] for each in (sample.given_weights(), factors))
        self._x, self._rows, self._starts, self.counts = x, rows, bounds[:-1] - bounds[0], np.diff(bounds)

    def _span(self, group: int) -> slice:
        return slice(self._starts[group], self._starts[group] + self.counts[group])

    def _sample_size(self, span: slice) -> float | None:
        """A group's share of it, by weight."""
        if (size := self._checked.sample_size) is None:
            return None
        points = self._sample.points
        weight = len(self._x[span]) if self._w is None else float((self._w[span] * points.weight_scale).sum())
        if not size * weight > points.total > 0:
            raise NoEstimateError("its share of sample_size, by weight, is not over 1.")
        return size * weight / points.total

    def model(self, group: int) -> Model | None:
        """One group's estimate, or None if it has none."""
        if group in self._models:
            return self._models[group]
        span = self._span(group)
        weights = None if self._w is None else table_of(self._w[span, None])
        data = self.data._replace(table=table_of(self._x[span]), weights=weights, library=NUMPY, ordered=True)
        shape = self._shape._replace(bw_factors=None if self._factors is None else self._factors[span])
        try:
            shape = shape._replace(sample_size=self._sample_size(span))
            model = fit(data, shape, self._options._replace(progress=False), lasting=False)
        except NoEstimateError as error:
            self._failures[group] = str(error)
            return None
        self.widths.record(group, model.bandwidth)
        return model

    def kept_model(self, group: int) -> Model | None:
        """The same, kept so that its width is chosen only once."""
        self._models[group] = self.model(group)
        return self._models[group]

    def estimator(self, group: int) -> KDE | None:
        """None if the group has nothing to draw."""
        model = self.kept_model(group)
        return estimator_of(model) if model is not None and model.sample.points.n else None

    def _range(self, footprint: Footprint, size: int) -> NDArray:
        """So many locations over one group's estimate."""
        window, lacking = window_for([footprint], size)
        self._filled = max(self._filled, window.left_out * lacking)
        return np.linspace(window.ends[0, 0], window.ends[1, 0], size)

    def at_own_points(self, leave_one_out: bool, log: bool, out: NDArray) -> None:
        """Fill `out` with each row's density in its own group, and with NaN for omitted rows. All are on the host."""
        out.fill(np.nan)
        x, w = self._sample.all_rows()[0], self._sample.given_weights()
        places = np.arange(len(x))[self._rows]
        weightless = np.empty(0, np.int64) if w is None else np.flatnonzero((w == 0) & np.isfinite(x).all(axis=1))
        for group in range(len(self.labels)):
            if leave_one_out and self.counts[group] < 2:
                self._failures[group] = "leaving one out needs two rows."
            elif (model := self.model(group)) is not None:
                table = model.sample.data.table
                out[places[self._span(group)]] = (
                    estimator_of(model).leave_one_out(log) if leave_one_out else flat_density(model, table, log)
                )
                if len(rows := weightless[self._codes[weightless] == group]):
                    out[rows] = flat_density(model, HostTable(x[rows]), log)

    def warn(self) -> None:
        """Name the groups that have no estimate, and say if their ranges leave much out."""
        if self._filled:
            warn_of_fill_values(self._filled)
        if failed := sorted(self._failures):
            names = ", ".join(map(repr, self.labels[failed[:20]].tolist()))
            warn(
                f"{len(failed)} of {len(self.labels)} groups got NaN: {names}{', ...' * (len(failed) > 20)}. "
                f"For the first, {self._failures[failed[0]]}"
            )

    def _small(self, m: int) -> _Small | None:
        """The groups that can be one request at `m` locations, if there are any."""
        bw, d, filled, w = self._checked.bw, self.data.table.d, np.flatnonzero(self.counts), self._w
        plain = self._checked.domain is None and self._shape.adaptive is None and self._factors is None
        plain &= self.data.coordinates.sphere is None and self._checked.sample_size is None
        runs, exponents = Runs(self.counts[filled], namespace(self._x)), np.zeros(len(filled))
        small = routes.groups_together(runs.counts, m, d)
        if not (m and plain and small.any() and self._options.method in ("auto", "direct")):
            return None
        if w is not None:
            exponents = np.frexp(runs.maxima(abs(w)))[1]
            w = runs.xp.ldexp(w, runs.repeat(-exponents))
            # Weights that underflow, and a sum that cancels, are left to the estimator, which takes them exactly.
            small &= runs.minima(abs(w)) > 1e-300
            if self._options.normalize:
                small &= runs.sums(w) > runs.sums(abs(w)) / 8
        if isinstance(bw, Bandwidth):
            std = np.tile(bw.std, (len(filled), 1))
            tilts = None if bw.tilt is None else np.broadcast_to(bw.tilt, (len(filled), d, d))
        elif bw in FACTORS:
            std, tilts = grouped_rule(bw, runs, self._x, w)
        else:
            return None
        std *= self._options.adjust
        among = np.flatnonzero(small & ((std > 1e-100) & (std < 1e100)).all(axis=1))
        tilts = None if tilts is None else tilts[among]
        return _Small(filled[among], std[among], tilts, among, runs, w, exponents) if len(among) else None

    def _small_ranges(self, small: _Small, size: int) -> tuple[NDArray, Iterator[tuple[int, Footprint]]]:
        """In 1-D, the ends of their estimates, and the footprints of any that `size` nodes cannot resolve."""
        std, padding = small.std, padding_of(self._checked.profile, 1)
        ends = np.array([end(self._x[:, 0])[small.among] for end in (small.runs.minima, small.runs.maxima)])
        ends += np.outer([-padding, padding], std[:, 0])

        def footprint(k: int) -> Footprint:
            rows = self._span(small.groups[k])
            w = None if small.w is None else to_host(small.w[rows])
            return footprint_of_rows(to_host(self._x[rows]), w, std[k], padding)

        return ends, ((k, footprint(k)) for k in np.flatnonzero(ends[1] - ends[0] >= size * std[:, 0]).tolist())

    def wide_footprints(self, size: int) -> Iterator[Footprint]:
        """In 1-D, those of all the groups but the small ones that `size` nodes resolve."""
        if small := self._small(size):
            yield from (footprint for _, footprint in self._small_ranges(small, size)[1])
        models = map(self.kept_model, np.delete(np.arange(len(self.labels)), small.groups if small else []).tolist())
        yield from (footprint_of(model) for model in models if model is not None and model.sample.points.n)

    def _small_model(self, sample: Sample, small: _Small, m: int) -> Model:
        """One for all of them."""
        (groups, std, tilts, among, runs, w, exponents), options, d = small, self._options, self.data.table.d
        units, log2_height = scale_of(self._checked.profile, d)
        scales = units / std if self._checked.radius is None else np.tile(1 / self._checked.radius, (len(groups), 1))
        matrices, log2_scales = scales[:, :, None], log2_height - np.log2(std).sum(axis=1)
        if tilts is not None:
            matrices = np.linalg.inv(tilts) * scales[:, None]
            log2_scales -= np.log2(np.einsum("gii->gi", tilts)).sum(axis=1)
        self.widths.std[groups] = std
        self.widths.correlations[groups] = np.eye(d) if tilts is None else tilts @ tilts.mT
        if options.normalize:
            log2_scales -= np.log2((runs.counts if w is None else runs.sums(w))[among])
        else:
            log2_scales += exponents[among]
        spans, top = np.column_stack([runs.starts, runs.starts + runs.counts])[among], float(log2_scales.max())
        spec = KernelSpec(self._checked.profile, groups=Groups(spans, matrices.copy(), log2_scales - top, m))
        brief = options.method == "auto" and len(self._x) * m <= accuracy.SMALL_JOB
        ordered = sample.with_rows(self._x, w, rtol=accuracy.LEAST_RTOL if brief else options.rtol)
        ordered = ordered._replace(data=ordered.data._replace(coordinates=self.data.coordinates))
        # The groups' matrices take the place of the model's own widths.
        return Model(ordered, Bandwidth(std[0]), spec, Whitening(np.zeros(d), matrices[0], 0.0, False), top)

    def _fill_small(self, model: Model, at: Table, log: bool, out: Array) -> None:
        """Fill `out`, which has a row for each of the model's groups."""

        def fill(model: Model, values: Array) -> None:
            model.fill(model.request(at, log), Result(values.T.shape, NUMPY, values.T, ()))

        in_data_units(model, at, log, out.T if at.n == out.shape[1] else out.reshape(-1), fill)

    def _alike(self, groups: NDArray) -> NDArray:
        """Those of the groups that can be columns of weights: they have one given width, and positive weights."""
        given = isinstance(self._checked.bw, Bandwidth) and self._shape.adaptive is None and self._factors is None
        fits, filled = routes.groups_may_be_columns(self.counts) & given, self.counts > 0
        if self._w is not None and fits[groups].any():
            fits[filled] &= Runs(self.counts[filled], namespace(self._w)).minima(self._w) > 0
        return groups[fits[groups]]

    def _as_columns(self, groups: NDArray) -> Model:
        from scipy import sparse

        runs = Runs(self.counts[groups], xp := namespace(self._x))
        rows = xp.arange(n := int(runs.counts.sum())) + runs.repeat(self._starts[groups] - runs.starts)
        w = xp.ones(n) if self._w is None else self._w[rows]
        weights: Any
        if xp is np:
            weights = SparseWeights(sparse.csc_array((w, np.arange(n), np.append(runs.starts, n))))
        else:
            # Sparse columns are packed on the host.
            weights = table_of(xp.where(runs.keys[:, None] == xp.arange(len(groups)), w[:, None], 0.0))
        columns, table = WeightColumns(weights, None), table_of(self._x.take(rows, axis=0))
        data = self.data._replace(table=table, weights=None, library=NUMPY, ordered=True, weight_columns=columns)
        model = fit(data, self._shape, self._options._replace(progress=False), lasting=False)
        self.widths.record(groups, model.bandwidth)
        return model

    def _fill(self, sample: Sample, at: Table | NDArray, log: bool, flat: Array) -> None:
        """Fill in each group's densities, at shared locations or at its row of an array, which gets its range."""
        count, ranges = len(self.labels), at if isinstance(at, np.ndarray) else None
        out = flat.reshape(count, m := cast(Table, at).n if ranges is None else ranges.shape[1])

        def densities(model: Model, table: Any) -> Array:
            return flat_density(model._replace(sample=model.sample._replace(gpu=sample.gpu)), table, log)

        if small := self._small(m):
            table: Any = at
            if ranges is not None:
                ends, wide = self._small_ranges(small, m)
                ranges[small.groups] = np.linspace(ends[0], ends[1], m, axis=1)
                for k, footprint in wide:
                    ranges[small.groups[k]] = self._range(footprint, m)
                table = HostTable((ranges if len(small.groups) == count else ranges[small.groups]).reshape(-1, 1))
            values = out if len(small.groups) == count else sample.xp.empty((len(small.groups), m))
            self._fill_small(self._small_model(sample, small, m), table, log, values)
            if values is not out:
                out[small.groups] = values
        others = np.delete(np.arange(count), small.groups if small else [])
        alike, step = self._alike(others if ranges is None else others[:0]), routes.groups_as_columns(m)
        with Progress(self._options.progress) as progress:
            for start in range(0, len(alike), step):
                some = alike[start : start + step]
                out[some] = densities(self._as_columns(some), at).T
                progress((start + len(some)) / len(others))
            for done, group in enumerate(np.setdiff1d(others, alike).tolist(), len(alike)):
                model, out[group] = self.model(group), np.nan
                if model is not None and ranges is None:
                    out[group] = densities(model, at)
                elif model is not None and ranges is not None and model.sample.points.n:
                    ranges[group] = self._range(footprint_of(model), m)
                    out[group] = densities(model, HostTable(ranges[group, :, None]))
                elif model is not None:
                    self._failures[group] = "there are no points to take a range from."
                progress((done + 1) / len(others))

    def answer(self, result: Result, at: Table | NDArray, views: tuple[DeviceView, ...], log: bool) -> Any:
        """The `result` of (groups, locations), worked out where the data are. See `_fill` for `at`."""
        self._sample.check_log(log)

        def work(sample: Sample) -> Any:
            held = self._x, self._w, self._factors
            self._x, self._w, self._factors = (None if each is None else sample.array(each) for each in held)
            fill = partial(self._fill, sample, at, log)
            # A balloon estimate is infinite on tied points.
            poles = self._shape.adaptive == "balloon"
            return (
                result.fill_array(sample.gpu, fill) if log else fill_in_range(result, fill, poles=poles, gpu=sample.gpu)
            )

        return self._sample.resident(work, views + result.views)
