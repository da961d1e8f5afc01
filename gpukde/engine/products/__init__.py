"""The product method, for Gaussians in many dimensions: squared distances from one matrix product."""
