"""Plotting functions that return Matplotlib figures, and the HTML report."""

from keras_fanl.report.charts import (
    accuracy_against_coverage,
    confusion_matrix,
    differences,
    reliability_diagram,
    roc_curves,
)
from keras_fanl.report.image_plots import cases, gates, heatmaps, membership_functions

__all__ = [
    "accuracy_against_coverage",
    "cases",
    "confusion_matrix",
    "differences",
    "gates",
    "heatmaps",
    "membership_functions",
    "reliability_diagram",
    "roc_curves",
]
