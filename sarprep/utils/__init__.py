"""Errors, logging, file output, hashing and the Dask executor. Nothing here is specific to SAR."""
