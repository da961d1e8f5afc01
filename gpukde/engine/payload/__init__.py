"""Sums with a payload of many columns of weights. `run.run_payload` is the entry point."""
