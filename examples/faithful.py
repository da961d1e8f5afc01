"""The density of Old Faithful's eruptions. Run: python examples/faithful.py [PICTURE]"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gpukde

eruptions = np.loadtxt(Path(__file__).parent / "data" / "faithful.csv", delimiter=",", skiprows=1)

# The kernel's covariance is what R's ks::Hpi chooses for these data.
covariance = [[0.06326802464602532, 0.6041862434702251], [0.6041862434702251, 11.191777455098022]]
kde = gpukde.KDE(eruptions, covariance)
grid = kde.grid(200)
density = kde.pdf(grid)

if __name__ == "__main__":
    print(f"A typical eruption, 4.4 minutes and then 80 of waiting: density {kde.pdf([4.4, 80]):.6f}")
    print(f"A short one and then a long wait, 2 and 85: density {kde.pdf([2, 85]):.6e}")
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    axes = gpukde.plot.density(eruptions, covariance, grid=grid, rug=True, ax=figure.subplots())
    axes.set(xlabel="eruption (minutes)", ylabel="wait for the next (minutes)")
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "faithful.png", dpi=110)
