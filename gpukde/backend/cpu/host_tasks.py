"""What the CPU does for every back end: work on samples, and on lists that steer a job."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import DECAY, SHIFT, SLACK, SUM, TILE
from gpukde.backend.cpu import pool, profiles, rows, steering, sweeps, tree, winnowing
from gpukde.backend.cpu.host import NO_ROWS, Host, read_only, weights_or_empty
from gpukde.backend.records import Budget, Line, Nearness, Profile, Report, Tree, Whitening

# Each task of a sweep may pass over all the points, so tasks are only as short as Ctrl-C needs.
_SWEEP_TARGETS = 1 << 19
# The same goes for winnowing, in nanoseconds.
_WINNOWING_TASK = 5e7


class HostTasks(Host):
    def about_mean(self, sums: NDArray, total: float) -> tuple[NDArray, NDArray, bool]:
        d = len(sums) - 1
        results = np.empty((d, d)), np.empty(d)
        return *results, rows.about_mean(sums, total, *results)

    def whiten_sample(self, x: NDArray, whitening: Whitening) -> NDArray:
        """Rows in plain float64 and within 1e150, for steering a job."""
        x, z = read_only(np.ascontiguousarray(x)), self.empty(x.shape)
        self.split(
            lambda *span: tree.whiten(x, whitening.origin, whitening.matrix, z, *span),
            len(x),
            1 + whitening.matrix.size,
        )
        return z

    def build_tree(self, z: NDArray, leaf: int) -> tuple[Tree, NDArray]:
        """A k-d tree over whitened rows with `leaf` of them to a leaf, and the rows in the order of its leaves."""
        leaves = 1 << (-(-len(z) // leaf) - 1).bit_length()
        order, keys = np.arange(len(z), dtype=np.int32), np.empty(len(z))
        result = Tree(np.zeros(leaves, np.int32), np.zeros(leaves))
        for depth in range(leaves.bit_length() - 1):
            nodes = 1 << depth
            self.split(partial(tree.build, z, leaf, order, keys, *result, nodes), nodes, 4 * leaves * leaf / nodes)
        return result, order

    def probe(self, points: NDArray, locations: NDArray, margin: float) -> Nearness:
        out = np.empty((len(Nearness._fields), len(locations)))
        steering.probe(points, np.ascontiguousarray(locations), margin, out)
        return Nearness(*out)

    def max_plus(self, matrix: NDArray, values: NDArray) -> NDArray:
        padded = self.empty((values.size + TILE,))
        padded[values.size :], copy = 0, padded[: values.size].reshape(values.shape)
        copy[:], matrix, out = values, np.ascontiguousarray(matrix), self.empty((len(matrix), values.shape[1]))
        self.split(
            lambda start, stop: steering.max_plus(matrix[start:stop], copy, out[start:stop]),
            len(out),
            values.size / 10,
        )
        return out

    def near_images(self, x: NDArray, among: NDArray | None, image: NDArray, joined: bool, room: NDArray) -> NDArray:
        inputs = read_only(x), NO_ROWS if among is None else among, image, joined, room
        count = len(x if among is None else among)
        return self._collect(lambda *task: steering.near_images(*inputs, *task), count, x.shape[1])

    def profile_at(self, profile: Profile, squares: NDArray) -> NDArray:
        values = np.pad(squares, (0, -len(squares) % TILE))
        profiles.profile_at(profile, values)
        return values[: len(squares)]

    def sweep(
        self, profile: Profile, series: NDArray, line: Line, at: NDArray, left: NDArray, right: NDArray
    ) -> NDArray:
        (x, w, scale), state, powers = line, self.zeros((2, SLACK, len(at))), range(len(series))
        binomials = np.array([[math.comb(k, j) for j in powers] for k in powers], float)

        def work(task: tuple[int, slice]) -> None:
            side, span = task
            passed = len(x) - right[span][::-1] if side else left[span]
            inputs = x, weights_or_empty(w), at[span], passed, -scale if side else scale
            if profile.family == DECAY:
                sweeps.sweep_exponential(*inputs, state[side, SUM, span], state[side, SHIFT, span])
            else:
                sweeps.sweep_compact(*inputs, profile, series, binomials, state[side, SUM, span])

        spans = [slice(start, start + _SWEEP_TARGETS) for start in range(0, len(at), _SWEEP_TARGETS)]
        pool.run(work, [(side, span) for span in spans for side in range(2)], self.threads)
        return state

    def winnow(
        self,
        z: NDArray,
        log2_weights: NDArray,
        y: NDArray,
        rows: NDArray,
        budget: Budget,
        sign: int,
        sums: NDArray,
        shifts: NDArray,
        tasks: int,
        nanoseconds: float,
        report: Report,
    ) -> None:
        """Add Gaussians about `z` at `y` to the totals at `rows`. The `budget` is what each term may lose."""
        points, d = self.zeros((len(z), 4)), z.shape[1]
        points[:, 3] = log2_weights
        for k in range(d):
            points[:, k] = 2 * z[:, k]
            points[:, 3] -= np.square(z[:, k])

        def work(start: int) -> None:
            count, own = min(size, len(y) - start), self.empty(points.shape)
            own[:], targets = points, self.zeros((count + winnowing.LANES, 4))
            for k, column in (*enumerate(y.T), (3, rows)):
                targets[:count, k] = column[start : start + count]
            winnowing.winnow(own, targets, math.log2(budget.tolerance), budget.log2_floor, float(sign), sums, shifts)

        tasks = 1 if self._is_short(nanoseconds) else max(tasks, int(nanoseconds * self.threads / _WINNOWING_TASK))
        size = -(-len(y) // tasks)
        pool.run(work, range(0, len(y), size), self.threads, report)

    def sort_by_key(self, keys: NDArray, size: int) -> tuple[NDArray, NDArray | None]:
        """How many rows have each of `size` keys, and their stable order, or None if they are in it. -1 drops a row."""
        if not len(keys) or (keys[0] >= 0 and (keys[1:] >= keys[:-1]).all()):
            return np.diff(keys.searchsorted(np.arange(size + 1, dtype=keys.dtype))), None
        ends, order = np.zeros(size + 1, np.int32), np.empty(len(keys), np.int32)
        tree.sort_by_key(keys + 1, ends, order)
        return np.diff(ends).astype(np.int64), order[ends[0] :]
