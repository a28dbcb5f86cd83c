"""The prior maps: DBSCAN on the pixels inside the BDAM paper's brightness interval, or on those of high contrast."""
