"""Points and locations in Dask collections."""
