"""Windows, axis-aligned boxes, oriented boxes and non-maximum suppression in NumPy."""
