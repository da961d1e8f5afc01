"""Old Faithful's eruptions, clustered by the modes of their density. Run: python examples/clusters.py"""

from pathlib import Path

import numpy as np

import gpukde

eruptions = np.loadtxt(Path(__file__).parent / "data" / "faithful.csv", delimiter=",", skiprows=1)
modes = gpukde.KDE(eruptions, "scott").modes()

if __name__ == "__main__":
    for (minutes, wait), count in zip(modes.locations, np.bincount(modes.labels), strict=True):
        print(f"{count} eruptions are like one of {minutes:.1f} minutes that is followed by a wait of {wait:.0f}.")
