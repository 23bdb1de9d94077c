"""Metrics and confidence intervals, computed from NumPy arrays."""
