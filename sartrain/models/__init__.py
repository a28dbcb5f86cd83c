"""Detectors, backbones and attention modules."""
