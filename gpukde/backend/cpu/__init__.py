"""The CPU back end: vectorised Numba kernels on a thread pool."""
