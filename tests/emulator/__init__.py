"""Runs the real kernel source and launch logic without a GPU."""
