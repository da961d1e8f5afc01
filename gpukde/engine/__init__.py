"""Weighted kernel sums to a tolerance, written once for every back end. The engine knows no statistics."""
