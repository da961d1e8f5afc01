"""Maps 200 simulated genes over the same cells in one call. Run: python examples/genes.py [PICTURE]"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

import gpukde

rng = np.random.default_rng(0)
cells = rng.uniform(0, 1000, (20_000, 2))

# A row for each cell and a column for each gene. Each gene is counted mostly around a place of its own.
places = rng.uniform(100, 900, (200, 2))
rates = 0.02 + 3 * np.exp(-np.square(cells[:, None] - places).sum(axis=2) / 80**2)
counts = sparse.csr_array(rng.poisson(rates))

# Counts per square micrometre, of shape (128, 128, 200).
grid = gpukde.Grid(np.linspace(0, 1000, 128), np.linspace(0, 1000, 128))
maps = gpukde.evaluate(cells, grid, bw=20, weights=counts, normalize=False, bounds=[(0, 1000)] * 2)

if __name__ == "__main__":
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for gene, axes in enumerate(figure.subplots(1, 3)):
        axes.imshow(maps[..., gene].T, origin="lower", extent=grid.extent, cmap="magma")
        axes.set_title(f"gene {gene}")
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "genes.png", dpi=110)
