"""The exponential kernel as a mixture of Gaussians, which lattices can sum."""
