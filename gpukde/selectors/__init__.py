"""Bandwidth selectors, by name."""

from collections.abc import Callable
from typing import Any

from gpukde.interop.arguments import MOST_DIMENSIONS, Data, read_data
from gpukde.interop.domains import read_domain
from gpukde.interop.options import Options, check_options, check_sample_size, choice
from gpukde.interop.transforms import transformed
from gpukde.model.bandwidth import Bandwidth, as_given
from gpukde.model.sample import Sample, survey
from gpukde.selectors import rules
from gpukde.selectors.cross_validation import cross_validate
from gpukde.selectors.diffusion import improved_sheather_jones
from gpukde.selectors.isotropic import isotropic_width
from gpukde.selectors.plug_in import duong_hazelton, sheather_jones
from gpukde.selectors.preparation import Prepared, prepare
from gpukde.selectors.problem import pose
from gpukde.selectors.spherical import ON_SPHERE, spherical_widths

# Each with the most dimensions that it works in. Those without a function take points that have not been screened.
SELECTORS: dict[str, tuple[Callable[[Prepared], Bandwidth] | None, int]] = {
    "scott": (None, MOST_DIMENSIONS),
    "silverman": (None, MOST_DIMENSIONS),
    "nrd0": (None, 1),
    "nrd": (None, 1),
    "sj": (sheather_jones, 1),
    "isj": (improved_sheather_jones, 2),
    "plugin": (duong_hazelton, 4),
    "cv-ml": (cross_validate, MOST_DIMENSIONS),
    "cv-ls": (cross_validate, MOST_DIMENSIONS),
    "isotropic": (None, MOST_DIMENSIONS),
}


def check_selector(selector: Any, name: str, data: Data) -> str:
    d, most = data.d, SELECTORS[choice(selector, name, SELECTORS)][1]
    if selector not in ON_SPHERE:
        data.coordinates.refuse_sphere(f"the selector {selector!r}", f"Use {', '.join(map(repr, ON_SPHERE))}.")
    if d > most:
        others = ", ".join(repr(other) for other, (_, limit) in SELECTORS.items() if limit >= d)
        limit = "one dimension" if most == 1 else f"up to {most} dimensions"
        raise ValueError(f"the selector {selector!r} works in {limit}, and points has {d}. Use {others}.{data.hint}")
    return selector


def select(sample: Sample, selector: str, sample_size: float | None = None) -> Bandwidth:
    def work(sample: Sample) -> Bandwidth:
        if sample.data.coordinates.sphere is not None:
            return spherical_widths(selector, sample, sample_size)
        if selector == "isotropic":
            return isotropic_width(sample, sample_size)
        if (search := SELECTORS[selector][0]) is None:
            return rules.rule_of_thumb(pose(selector, sample, sample_size))
        points = prepare(selector, sample, sample_size)
        return points.finish(search(points))

    return sample.resident(work)


def select_bandwidth(
    points: Any,
    selector: str = "scott",
    *,
    weights: Any = None,
    sample_size: float | None = None,
    bounds: Any = None,
    period: Any = None,
    transform: Any = None,
    sphere: float | str | None = None,
    nan_policy: str = "raise",
    backend: str | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Bandwidth:
    """Choose a kernel's standard deviations from the points. The result can be passed as `bw`, with any kernel.

    Parameters
    ----------
    points : array or data frame, ``(n, d)`` or ``(n,)``
        One row for each point.
    selector : str
        "scott" and "silverman" are SciPy's factors on the covariance. "nrd0", "nrd" and "sj" are R's, in 1-D.
        "isj" is that of Botev, Grotowski and Kroese (2010), in 1-D and 2-D. "plugin" is the full matrix of Duong
        and Hazelton (2003), up to 4-D. "cv-ml" and "cv-ls" cross-validate one width per axis, by likelihood or by
        least squares. These last five leave out outliers and point masses, allow for `bounds`, and keep to at least
        half of a rounded column's spacing. "isotropic" is one width for every axis, by leave-one-out likelihood. It
        is for embeddings and pixels, and accepts constant columns and duplicate rows.
    sample_size : number
        How many observations the points stand for. The default is the effective size of the weights; if they are
        counts, pass their sum.

    The other parameters are those of `evaluate`. On a sphere, the selectors are "scott", "silverman" and "cv-ml".

    Returns
    -------
    Bandwidth

    Examples
    --------
    >>> select_bandwidth([1, 1, 1, 1, 2], "nrd0").std.round(5)
    array([0.29172])
    """
    given = Options(normalize=False, nan_policy=nan_policy, backend=backend, threads=threads, progress=progress)  # type: ignore[arg-type]
    options, data = check_options(given), transformed(read_data(points, weights), transform, sphere, bounds)
    data.refuse_columns("select_bandwidth", "For a width that serves every column, leave weights out.")
    check_selector(selector, "selector", data)
    sample_size, domain = check_sample_size(sample_size), read_domain(bounds, period, data)
    return as_given(select(survey(data, options, domain, False), selector, sample_size), data.coordinates)
