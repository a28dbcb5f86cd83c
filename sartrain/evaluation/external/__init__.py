"""Readers of other tools' detections: COCO results, YOLO predictions and DOTA's per-class files."""
