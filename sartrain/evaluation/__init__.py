"""Evaluation of runs and of other tools' results: metrics, error analysis, comparisons and the label audit."""
