"""Weighted kernel sums to a tolerance. The engine knows no device and no statistics."""
