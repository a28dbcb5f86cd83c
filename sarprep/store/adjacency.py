"""The class co-occurrence graph of the MFT-Reasoning RCNN paper."""

import numpy as np


def compute_adjacency_matrix(image_indices: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the (n + 1, n + 1) normalized co-occurrence, background first, from each box's image index and label."""
    _, rows = np.unique(image_indices, return_inverse=True)
    counts = np.zeros((rows.max(initial=0) + 1, class_count + 1))
    np.add.at(counts, (rows, labels + 1), 1)
    is_present = (counts > 0).astype(float)
    cooccurrence = is_present.T @ is_present
    np.fill_diagonal(cooccurrence, (counts > 1).sum(axis=0))
    cooccurrence = cooccurrence + cooccurrence.T
    norm = np.sqrt(np.outer(cooccurrence.sum(axis=1), cooccurrence.sum(axis=0)))
    return np.divide(cooccurrence, norm, out=np.zeros_like(cooccurrence), where=norm > 0)
