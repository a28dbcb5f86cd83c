"""Devices, distributed processes and prefetching."""
