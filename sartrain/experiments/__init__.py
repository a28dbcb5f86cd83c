"""Experiment files: reading them, estimating their time, and running them."""
