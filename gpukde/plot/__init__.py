"""Pictures of estimates, on Matplotlib. Each function takes `ax=`, and otherwise draws on the current axes."""

from gpukde.interop.extras import needs

with needs("plot", "gpukde.plot"):
    import matplotlib  # noqa: F401

from gpukde.plot.animation import animate
from gpukde.plot.densities import density, scatter
from gpukde.plot.marginals import corner
from gpukde.plot.posteriors import posterior
from gpukde.plot.violin import violins

__all__ = ["animate", "corner", "density", "posterior", "scatter", "violins"]
