"""The direct and pruned methods, which sum over pairs of points and locations."""
