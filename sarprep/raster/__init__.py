"""Rasters of shape (C, H, W) with named bands: file access, band selection, radiometry and resampling."""
