"""From pixel arrays to detections: tiling, batching, backends and tile merging."""
