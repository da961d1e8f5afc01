"""Particles that learn to follow a target density, by gradient descent in PyTorch. Run: python examples/particles.py"""

import torch

import gpukde

RADIUS, THICKNESS = 3.0, 0.4


def log_target(x):
    """A ring, up to a constant."""
    return -((x.norm(dim=1) - RADIUS) / THICKNESS).square() / 2


def fit(n=1000, steps=150):
    """Lower the Kullback-Leibler divergence from the particles' density to the target."""
    x = torch.randn(n, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    optimizer = torch.optim.Adam([x], lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        # The first term spreads the particles out. Without it, all would end on the ring's crest.
        divergence = (gpukde.evaluate(x, x, 0.2, log=True) - log_target(x)).mean()
        divergence.backward()
        optimizer.step()
    return x.detach()


if __name__ == "__main__":
    radii = fit().norm(dim=1)
    print(f"The particles lie {radii.mean():.2f} ± {radii.std():.2f} from the centre.")
    print(f"The ring has a radius of {RADIUS} and a thickness of {THICKNESS}.")
