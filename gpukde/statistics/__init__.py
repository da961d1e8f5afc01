"""Bandwidths and the estimator."""
