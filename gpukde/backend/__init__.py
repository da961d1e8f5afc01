"""Back ends: the few operations on buffers that every method is built from."""
