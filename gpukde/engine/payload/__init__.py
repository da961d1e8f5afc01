"""Sums with a payload of many columns of weights, which may be signed, sparse and of any size.

To use it, give a request for points without weights a `columns.Payload.of(table, points, backend)`, and pass that
request to `kernel_sum`.
"""
