"""The CUDA C++ sources. They are compiled when a GPU first needs them."""
