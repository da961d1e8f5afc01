"""The GPU back ends: one set of launch logic over thin CuPy and Numba-CUDA runtimes."""
