"""A grid that covers an estimate."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.inputs.containers import read
from gpukde.inputs.grid import Grid

# Bandwidths beyond the outermost points: 3e-5 of a kernel's mass lies farther out on each side.
_PADDING = 4
# For each dimension, the fewest and the most nodes on an axis by default.
_DEFAULT_SIZES = {1: (1024, 65536), 2: (256, 2048), 3: (64, 192), 4: (32, 48), 5: (16, 22), 6: (10, 13)}
_MOST_NODES = 1 << 28


def _per_axis(value: Any, name: str, d: int) -> NDArray:
    values = np.asarray(read(value, name).to_host(), np.float64)
    if values.shape not in ((), (d,)) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"{name} must be a positive number, or {d} of them, not {value!r}.")
    return np.full(d, values)


def covering_grid(box: NDArray, std: NDArray, size: Any, step: Any) -> Grid:
    d = len(std)
    low, high = box[0] - _PADDING * std, box[1] + _PADDING * std
    if step is not None:
        if size is not None:
            raise ValueError("give a grid's size or its step, not both.")
        steps = _per_axis(step, "step", d)
        sizes = np.ceil((high - low) / steps) + 1
        excess = ((sizes - 1) * steps - (high - low)) / 2
        low, high = low - excess, high + excess
    elif size is not None:
        sizes = _per_axis(size, "size", d)
        if (sizes != np.floor(sizes)).any() or (sizes < 2).any():
            raise ValueError(f"size must be a whole number of at least 2, not {size!r}. For a spacing, pass step=.")
    elif d in _DEFAULT_SIZES:
        sizes = np.clip(np.ceil(2 * (high - low) / std), *_DEFAULT_SIZES[d])
    else:
        raise ValueError(f"a grid in {d} dimensions has no default size: it would be huge or coarse. Pass size=.")
    if sizes.max() > _MOST_NODES:
        raise ValueError(f"an axis would have {sizes.max():.3g} nodes. Pass a smaller size or a larger step.")
    return Grid(*(np.linspace(first, last, int(count)) for first, last, count in zip(low, high, sizes, strict=True)))
