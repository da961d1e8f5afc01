"""What a density estimate is, in pictures. Run: python examples/tutorial.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gpukde

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
rng = np.random.default_rng(0)
x = np.append(rng.normal(-5, 2, 100), rng.normal(10, 3, 100))

figure = Figure(figsize=(10, 3.2), layout="constrained")
first, second, third = figure.subplots(1, 3)

# A histogram depends on where its bins start. A kernel on each point of the rug does not.
gpukde.plot.density(x, 1.0, ax=first, histogram=20).set_title("Histogram, rug and bw = 1")

# SciPy's bandwidth is a factor on the data's spread, and ours is in the data's units. The curves are the same.
at = np.linspace(-15, 22, 60)
from_factor = gpukde.gaussian_kde(x, 0.1)(at)
gpukde.plot.density(x, 0.1 * x.std(ddof=1), ax=second, histogram=False)
second.plot(at, from_factor, ".", color="black")
second.set_title("Dots: gaussian_kde(x, 0.1)")

points = np.vstack([rng.normal(-5, 2, (100, 2)), rng.normal(10, 3, (100, 2))])
gpukde.plot.density(points, 1.5, ax=third, grid=100, rug=True).set_title("The same in 2-D")
figure.savefig(folder / "tutorial.png", dpi=100)

# The estimate is a running sum of kernels. Wider ones merge the two groups.
arrivals = rng.permutation(x)
for bw in (1, 4):
    ax = Figure(figsize=(4, 2.4), dpi=80).add_axes((0.17, 0.12, 0.8, 0.76), title=f"bw = {bw}")
    gpukde.plot.animate(arrivals, bw, ax=ax, path=folder / f"tutorial-{bw}.gif")
