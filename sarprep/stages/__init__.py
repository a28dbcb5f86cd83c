"""The commands that build and verify a cache, as stages of Dask tasks."""
