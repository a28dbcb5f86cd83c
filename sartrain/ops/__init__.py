"""Batched box operations, NMS, losses and pooling that the detectors share."""
