"""Estimates and all that is asked of them, as requests to the engine."""
