"""A grid that covers an estimate."""

import math
from typing import Any

import numpy as np

from gpukde.backend.records import Profile
from gpukde.inputs.containers import read_per_axis
from gpukde.inputs.grid import Grid
from gpukde.statistics.kernels import reach_of
from gpukde.statistics.model import Model

# A Gaussian falls to this share of its height in four bandwidths, and 3e-5 of its mass lies farther out on each side.
_FAINT = math.exp(-8)
_NEGLIGIBLE = 2e-4
# For each dimension, the fewest and the most nodes on an axis by default.
_DEFAULT_SIZES = {1: (1024, 65536), 2: (256, 2048), 3: (64, 192), 4: (32, 48), 5: (16, 22), 6: (10, 13)}
_MOST_NODES = 1 << 28


def padding_of(profile: Profile, d: int) -> float:
    """The standard deviations by which a grid reaches beyond the points."""
    return reach_of(profile, d, _FAINT if profile.a == 2 else _FAINT**1.5)


def _wide_factor(model: Model) -> float:
    """The largest factor on the width, leaving out wider kernels that together weigh next to nothing."""
    if model.summand.factors is None:
        return 1.0
    _, w, kept = model.sample.rows()
    weights = None if w is None else np.abs(w)
    return float(np.quantile(model.summand.factors[kept], 1 - _NEGLIGIBLE, weights=weights, method="inverted_cdf"))


def covering_grid(model: Model, size: Any, step: Any) -> Grid:
    std, (first, last), domain = model.bandwidth.std, model.sample.points.box, model.sample.domain
    d, least, most = len(std), model.summand.factor_range[0], _wide_factor(model)
    padding = padding_of(model.profile, d) * std * most
    low, high = first - padding, last + padding
    walls = (-np.inf, np.inf) if domain is None else (domain.low, domain.high)
    if domain is not None:
        low, high = np.where(domain.period > 0, walls, np.clip([low, high], *walls))
    if step is not None:
        if size is not None:
            raise ValueError("give a grid's size or its step, not both.")
        steps = read_per_axis(step, "step", d)
        sizes = np.minimum(np.ceil((high - low) / steps), np.floor((walls[1] - walls[0]) / steps + 1e-9)) + 1
        spans = (sizes - 1) * steps
        low = np.maximum(np.minimum(low - (spans - (high - low)) / 2, walls[1] - spans), walls[0])
        high = np.minimum(low + spans, walls[1])
    elif size is not None:
        sizes = read_per_axis(size, "size", d)
        if (sizes != np.floor(sizes)).any() or (sizes < 2).any():
            raise ValueError(f"size must be a whole number of at least 2, not {size!r}. For a spacing, pass step=.")
    elif d in _DEFAULT_SIZES:
        sizes = np.clip(np.ceil(2 * (high - low) / (std * least)), *_DEFAULT_SIZES[d])
    else:
        raise ValueError(f"a grid in {d} dimensions has no default size: it would be huge or coarse. Pass size=.")
    if sizes.max() > _MOST_NODES:
        raise ValueError(f"an axis would have {sizes.max():.3g} nodes. Pass a smaller size or a larger step.")
    return Grid(*(np.linspace(first, last, int(count)) for first, last, count in zip(low, high, sizes, strict=True)))
