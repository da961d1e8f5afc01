"""Splits a sample by label, and estimates each group.

Small groups are one job. Others that share a width and locations are weight columns, and the rest go one by one.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.api.fitting import Shape, check_shape, fit, read_factors
from gpukde.api.kde import KDE, estimator_of
from gpukde.backend import registry
from gpukde.backend.notices import warn
from gpukde.engine import accuracy
from gpukde.engine.pairs.small_groups import GroupJob, run_groups
from gpukde.engine.planner import routes
from gpukde.engine.progress import Progress
from gpukde.engine.tables import Table
from gpukde.interop.arguments import Data
from gpukde.interop.labels import read_labels
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import Options
from gpukde.interop.tables import HostTable
from gpukde.interop.weight_columns import SparseWeights, WeightColumns
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model
from gpukde.model.kernels import scale_of
from gpukde.model.sample import NoEstimateError, survey
from gpukde.queries.default_grid import warn_of_fill_values, window_for
from gpukde.queries.density import flat_density
from gpukde.queries.footprint import Footprint, footprint_of, footprint_of_rows, padding_of
from gpukde.queries.jacobian import groups_in_data_units
from gpukde.selectors.group_rules import Runs, grouped_rule
from gpukde.selectors.rules import FACTORS


class Widths(NamedTuple):
    """Each group's standard deviations and correlations. They are NaN until it has an estimate."""

    std: NDArray
    correlations: NDArray

    def record(self, groups: int | NDArray, bandwidth: Bandwidth) -> None:
        tilt = np.eye(len(bandwidth.std)) if bandwidth.tilt is None else bandwidth.tilt
        self.std[groups], self.correlations[groups] = bandwidth.std, tilt @ tilt.T


class Grouping:
    """The rows that count, in the order of their `labels`. `rows` gives their places among the caller's rows."""

    def __init__(self, data: Data, groups: Any, shape: Shape, options: Options) -> None:
        data.refuse_columns("evaluate_groups")
        self.data, self._shape, self._options, self._checked = data, shape, options, check_shape(shape, data, options)
        self.labels, codes = read_labels(groups, "groups", data.table.n)
        self._sample = survey(data, options._replace(normalize=False), self._checked.domain, False)
        (x, _, kept), given = self._sample.rows(), self._sample.given_weights()
        w = None if given is None else given[kept]
        rows = None if isinstance(kept, slice) else kept
        if codes.min(initial=0) < 0 and options.nan_policy == "raise":
            raise ValueError(
                f"groups is missing in row {codes.argmin()}. Pass nan_policy='omit' to leave such rows out."
            )
        self.counts, order = registry.cpu(self._sample.threads).sort_by_key(codes[kept], len(self.labels))
        if order is not None:
            x, w, rows = x.take(order, axis=0), None if w is None else w[order], order if rows is None else rows[order]
        self._x, self._w, self._rows, self._starts = x, w, rows, self.counts.cumsum() - self.counts
        self._factors = None if shape.bw_factors is None else read_factors(shape.bw_factors, self._sample)
        count, d = len(self.labels), data.table.d
        self.widths = Widths(np.full((count, d), np.nan), np.full((count, d, d), np.nan))
        # A balloon estimate is infinite on tied points.
        self._codes, self.has_poles = codes, shape.adaptive == "balloon"
        self._failures: dict[int, str] = {}
        self._models: dict[int, Model | None] = {}
        self._filled = 0.0

    def _span(self, group: int) -> slice:
        return slice(self._starts[group], self._starts[group] + self.counts[group])

    def rows(self, group: int) -> NDArray:
        span = self._span(group)
        return np.arange(span.start, span.stop) if self._rows is None else self._rows[span]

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
        weights = None if self._w is None else HostTable(self._w[span, None])
        data = self.data._replace(table=HostTable(self._x[span]), weights=weights, library=NUMPY, ordered=True)
        shape = self._shape._replace(bw_factors=None if self._factors is None else self._factors[self.rows(group)])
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
        """Fill `out` with each row's density in its own group, and with NaN for rows that were omitted."""
        out.fill(np.nan)
        x, w = self._sample.all_rows()[0], self._sample.given_weights()
        weightless = np.empty(0, np.int64) if w is None else np.flatnonzero((w == 0) & np.isfinite(x).all(axis=1))
        for group in range(len(self.labels)):
            if leave_one_out and self.counts[group] < 2:
                self._failures[group] = "leaving one out needs two rows."
            elif (model := self.model(group)) is not None:
                table = model.sample.data.table
                out[self.rows(group)] = (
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

    def _runs(self) -> tuple[Runs, NDArray]:
        """The groups that have rows, and for each the power of two that is the unit of its weights."""
        starts, counts = self._starts[self.counts > 0], self.counts[self.counts > 0]
        if self._w is None or not len(counts):
            return Runs(self._x, None, starts, counts), np.zeros(len(counts))
        exponents = np.frexp(np.maximum.reduceat(np.abs(self._w), starts))[1]
        return Runs(self._x, np.ldexp(self._w, -exponents.repeat(counts)), starts, counts), exponents

    def _together(self, runs: Runs, m: int) -> tuple[NDArray, NDArray, NDArray | None]:
        """The groups that can be one job, and their widths and tilts."""
        bw, d, filled = self._checked.bw, self.data.table.d, np.flatnonzero(self.counts)
        plain = self._checked.domain is None and self._shape.adaptive is None and self._factors is None
        plain &= self.data.coordinates.sphere is None and self._checked.sample_size is None
        small = routes.groups_together(runs.counts, m, d)
        if not (plain and small.any() and self._options.method in ("auto", "direct")):
            return filled[:0], np.empty((0, d)), None
        if isinstance(bw, Bandwidth):
            std = np.tile(bw.std, (len(filled), 1))
            tilts = None if bw.tilt is None else np.broadcast_to(bw.tilt, (len(filled), d, d))
        else:
            std, tilts = grouped_rule(bw, runs) if bw in FACTORS else (np.full((len(filled), d), np.nan), None)
        std *= self._options.adjust
        small &= ((std > 1e-100) & (std < 1e100)).all(axis=1)
        if runs.w is not None:
            # Weights that underflow, and a sum that cancels, are left to the estimator, which takes them exactly.
            small &= np.minimum.reduceat(np.abs(runs.w), runs.starts) > 1e-300
            if self._options.normalize:
                small &= runs.sums(runs.w) > runs.sums(np.abs(runs.w)) / 8
        return filled[small], std[small], None if tilts is None else tilts[small]

    def _small_ranges(
        self, runs: Runs, groups: NDArray, std: NDArray, size: int
    ) -> tuple[NDArray, Iterator[tuple[int, Footprint]]]:
        """In 1-D, the ends of those groups' estimates, and the footprints of any that `size` nodes cannot resolve."""
        among, padding = np.flatnonzero(self.counts).searchsorted(groups), padding_of(self._checked.profile, 1)
        ends = np.array([end.reduceat(runs.x[:, 0], runs.starts)[among] for end in (np.minimum, np.maximum)])
        ends += np.outer([-padding, padding], std[:, 0])

        def footprint(k: int) -> Footprint:
            rows = self._span(groups[k])
            return footprint_of_rows(runs.x[rows], None if runs.w is None else runs.w[rows], std[k], padding)

        return ends, ((groups[k], footprint(int(k))) for k in np.flatnonzero(ends[1] - ends[0] >= size * std[:, 0]))

    def wide_footprints(self, size: int) -> Iterator[Footprint]:
        """In 1-D, those of all the groups but the small ones that `size` nodes resolve."""
        groups, std, _ = self._together(runs := self._runs()[0], size)
        if len(groups):
            yield from (footprint for _, footprint in self._small_ranges(runs, groups, std, size)[1])
        models = map(self.kept_model, np.delete(np.arange(len(self.labels)), groups).tolist())
        yield from (footprint_of(model) for model in models if model is not None and model.sample.points.n)

    def _job(self, at: NDArray, size: int | None, log: bool) -> GroupJob | None:
        """For the small groups. With a `size`, fill their rows of `at`."""
        (runs, exponents), options, profile = self._runs(), self._options, self._checked.profile
        groups, std, tilts = self._together(runs, at.shape[1])
        if not len(groups):
            return None
        d, among = std.shape[1], np.flatnonzero(self.counts).searchsorted(groups)
        units, log2_height = scale_of(profile, d)
        scales = units / std if self._checked.radius is None else np.tile(1 / self._checked.radius, (len(groups), 1))
        matrices, log2_scales = scales[:, :, None], log2_height - np.log2(std).sum(axis=1)
        if tilts is not None:
            matrices = np.linalg.inv(tilts) * scales[:, None]
            log2_scales -= np.log2(np.einsum("gii->gi", tilts)).sum(axis=1)
        self.widths.std[groups], self.widths.correlations[groups] = (
            std,
            np.eye(d) if tilts is None else tilts @ tilts.mT,
        )
        if options.normalize:
            log2_scales -= np.log2((runs.counts if runs.w is None else runs.sums(runs.w))[among])
        else:
            log2_scales += exponents[among]
        if size is not None:
            ends, wide = self._small_ranges(runs, groups, std, size)
            at[groups, :, 0] = np.linspace(ends[0], ends[1], size, axis=1)
            for group, footprint in wide:
                at[group, :, 0] = self._range(footprint, size)
            at = at if len(groups) == len(at) else at[groups]
        spans = np.column_stack([self._starts[groups], self._starts[groups] + self.counts[groups]])
        small = options.method == "auto" and len(self._x) * at.shape[1] <= accuracy.SMALL_JOB
        rtol = accuracy.LEAST_RTOL if small else options.rtol
        return GroupJob(
            runs.x, runs.w, spans, np.ascontiguousarray(matrices), at, profile, log2_scales, groups, rtol, log
        )

    def _alike(self, groups: NDArray) -> NDArray:
        """Those of the groups that can be columns of weights: they have one given width, and positive weights."""
        given = isinstance(self._checked.bw, Bandwidth) and self._shape.adaptive is None and self._factors is None
        fits = routes.groups_may_be_columns(self.counts) & given
        if self._w is not None and fits.any():
            fits[fits] = np.minimum.reduceat(self._w, self._starts[fits]) > 0
        return groups[fits[groups]]

    def _as_columns(self, groups: NDArray, locations: Table, log: bool) -> NDArray:
        """Their densities, with a row for each location."""
        from scipy import sparse

        ends = np.append(0, self.counts[groups].cumsum())
        places = np.arange(ends[-1])
        rows = places + (self._starts[groups] - ends[:-1]).repeat(self.counts[groups])
        weights = sparse.csc_array((np.ones(len(rows)) if self._w is None else self._w[rows], places, ends))
        columns, table = WeightColumns(SparseWeights(weights), None), HostTable(self._x.take(rows, axis=0))
        data = self.data._replace(table=table, weights=None, library=NUMPY, ordered=True, weight_columns=columns)
        model = fit(data, self._shape, self._options._replace(progress=False), lasting=False)
        self.widths.record(groups, model.bandwidth)
        return flat_density(model, locations, log)

    def fill(self, locations: Table | int, log: bool, out: NDArray) -> NDArray | None:
        """Fill `out`, which is (groups, locations).

        A number of locations gives each group a range of its own. Those are returned.
        """
        self._sample.check_log(log)
        size, host, job = locations if isinstance(locations, int) else None, registry.cpu(self._sample.threads), None
        at = np.full((len(out), size or 0, 1), np.nan)
        if out.shape[1] and routes.groups_together(self.counts, out.shape[1], self.data.table.d)[self.counts > 0].any():
            at = at if isinstance(locations, int) else locations.rows(host, 0, locations.n)[None]
            job = self._job(at, size, log)
        if job is not None:

            def run(job: GroupJob, out: NDArray) -> None:
                action = partial(run_groups, job, self._options.progress, out)
                self._sample.fastest_at_pairs(action, len(self._x), job.locations.shape[1])

            groups_in_data_units(job, self.data.coordinates, out, run)
            if size is None and len(odd := np.flatnonzero(~np.isfinite(at[0]).all(axis=1))):
                out[:, odd] = np.where(np.isnan(at[0, odd]).any(axis=1), np.nan, -math.inf if log else 0)
        others = np.delete(np.arange(len(out)), [] if job is None else job.rows)
        alike, step = self._alike(others if size is None else others[:0]), routes.groups_as_columns(out.shape[1])
        with Progress(self._options.progress) as progress:
            for start in range(0, len(alike), step):
                some = alike[start : start + step]
                out[some] = self._as_columns(some, cast(Table, locations), log).T
                progress((start + len(some)) / len(others))
            for done, group in enumerate(np.setdiff1d(others, alike).tolist(), len(alike)):
                model, out[group] = self.model(group), np.nan
                if model is not None and not isinstance(locations, int):
                    out[group] = flat_density(model, locations, log)
                elif model is not None and model.sample.points.n:
                    at[group, :, 0] = self._range(footprint_of(model), at.shape[1])
                    out[group] = flat_density(model, HostTable(at[group]), log)
                elif model is not None:
                    self._failures[group] = "there are no points to take a range from."
                progress((done + 1) / len(others))
        return None if size is None else at[:, :, 0]
