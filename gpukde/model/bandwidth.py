"""A kernel's size and shape."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.interop.containers import read
from gpukde.interop.coordinates import Coordinates
from gpukde.saving import Saved


@functools.cache
def _lapack() -> Any:
    from scipy.linalg import lapack

    return lapack


def cholesky(correlation: NDArray) -> NDArray | None:
    """The lower factor, or None if the matrix is not positive definite."""
    factor, failed = _lapack().dpotrf(correlation, lower=1, clean=1)
    return None if failed else factor


class Bandwidth(Saved):
    """A kernel's standard deviations and covariance, in the data's units. It can be passed as `bw`.

    Times count in days, and a column with ``transform="log"`` in log units. On a sphere, one length comes first.

    It is stored as widths and a correlation, which stay in range where their squares would not.

    Examples
    --------
    >>> from gpukde import KDE
    >>> bandwidth = KDE([[0.0, 0.0]], bw=[1.0, 2.0]).bandwidth
    >>> bandwidth.std.tolist(), bandwidth.covariance.tolist()
    ([1.0, 2.0], [[1.0, 0.0], [0.0, 4.0]])
    """

    __module__ = "gpukde"
    _unsaved = "_std", "_tilt"

    def __init__(self, std: NDArray, tilt: NDArray | None = None) -> None:
        """`tilt` is the lower Cholesky factor of the correlation matrix; None means uncorrelated."""
        self._std, self._tilt = np.array(std, np.float64), None if tilt is None else np.array(tilt, np.float64)

    def _to_state(self) -> dict[str, Any]:
        return {"std": self._std, "tilt": self._tilt}

    def _from_state(self, state: dict[str, Any]) -> None:
        Bandwidth.__init__(self, state["std"], state["tilt"])

    @property
    def std(self) -> NDArray:
        """The standard deviation along each axis, ``(d,)``."""
        return self._std.copy()

    @property
    def covariance(self) -> NDArray:
        """The covariance matrix, ``(d, d)``."""
        correlation = np.eye(len(self._std)) if self._tilt is None else self._tilt @ self._tilt.T
        return correlation * np.outer(self._std, self._std)

    def __repr__(self) -> str:
        return f"<Bandwidth: std {np.array2string(self._std, precision=4)}{'' if self._tilt is None else ', tilted'}>"

    def scaled(self, factor: float) -> "Bandwidth":
        """The same shape, `factor` times as wide."""
        if factor == 1:
            return self
        # Neither changes its arrays, so they need no copies.
        wider = Bandwidth.__new__(Bandwidth)
        wider._std, wider._tilt = self._std * factor, self._tilt
        return wider

    def whitening(self) -> tuple[NDArray, NDArray | None, float]:
        """The widths, the inverse of the tilt, and log2 of the root of the covariance's determinant."""
        widths, unmix = self._std.tolist(), None
        if not (min(widths) > 0 and max(widths) < math.inf):
            raise ValueError(f"bw times adjust must be positive and finite, not {self._std}.")
        if self._tilt is not None:
            widths += self._tilt.diagonal().tolist()
            # LAPACK's result is in Fortran's order, so its transpose is in that of C.
            unmix = _lapack().dtrtri(self._tilt.T, lower=0)[0].T
        return self._std, unmix, math.fsum(map(math.log2, widths))

    @property
    def tilt(self) -> NDArray | None:
        """The lower Cholesky factor of the correlation matrix, or None for one width per axis."""
        return None if self._tilt is None else self._tilt.copy()

    def colour(self, z: Array) -> Array:
        """Give this covariance to rows whose own is the identity."""
        xp = namespace(z)
        return (z if self._tilt is None else z @ xp.asarray(self._tilt).T) * xp.asarray(self._std)

    def marginal(self, axes: list[int]) -> "Bandwidth":
        if self._tilt is None or len(axes) == 1:
            return Bandwidth(self._std[axes])
        upper = np.linalg.qr(self._tilt[axes].T).R
        tilt = np.ascontiguousarray(upper.T * np.sign(upper.diagonal()))
        return Bandwidth(self._std[axes], tilt if np.tril(tilt, -1).any() else None)


def as_given(bandwidth: Bandwidth, coordinates: Coordinates) -> Bandwidth:
    """The engine's bandwidth in the caller's terms, where a sphere has one length."""
    return bandwidth if coordinates.sphere is None else Bandwidth(bandwidth.std[coordinates.given_widths])


def from_covariance(covariance: NDArray) -> Bandwidth:
    invalid = "bw is a 2-D array, which is read as the kernel's covariance, but it is not {}."
    if (covariance.diagonal() <= 0).any():
        raise ValueError(invalid.format("positive definite") + " For one width per axis, pass a 1-D array.")
    std = np.sqrt(covariance.diagonal())
    if np.count_nonzero(covariance) == len(std):
        return Bandwidth(std)
    correlation = covariance / std / std[:, None]
    # Loose enough for a covariance that was worked out in float32.
    if np.abs(correlation - correlation.T).max() > 1e-6:
        raise ValueError(invalid.format("symmetric"))
    tilt = cholesky((correlation + correlation.T) / 2)
    if tilt is None or tilt.diagonal().min() ** 2 < 1e-15:
        raise ValueError(invalid.format("positive definite") + " Add a little to its diagonal.")
    return Bandwidth(std, tilt)


def given_bandwidth(bw: Any, d: int, hint: str) -> Bandwidth:
    """Read a number, one per axis, a covariance matrix or a `Bandwidth`. `hint` ends errors about shape."""
    if isinstance(bw, Bandwidth):
        if len(bw.std) != d:
            raise ValueError(f"bw is for {len(bw.std)} dimensions, but points has {d}.{hint}")
        return bw
    if isinstance(bw, bool) or callable(bw):
        raise TypeError(f"bw must be a number, one per axis, a covariance matrix or a selector's name, not {bw!r}.")
    values = np.array(read(bw, "bw").to_host(), np.float64)
    if values.shape not in ((), (d,), (d, d)):
        raise ValueError(f"bw must be a number or have shape ({d},) or ({d}, {d}), not {values.shape}.{hint}")
    if not np.isfinite(values).all() or (values.ndim < 2 and (values <= 0).any()):
        raise ValueError(f"bw must be positive and finite, not {values}.")
    return from_covariance(values) if values.ndim == 2 else Bandwidth(np.full(d, values))
