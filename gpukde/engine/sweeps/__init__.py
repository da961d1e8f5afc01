"""Running sums over sorted points, for kernels other than the Gaussian: along a line, or strip by strip."""
