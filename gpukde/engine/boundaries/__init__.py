"""Walls and periods, as sums at the images of locations."""
