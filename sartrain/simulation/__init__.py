"""Simulated Sentinel-1 chips of ships and sea clutter, and the two small networks that are trained on them."""
