"""The intermediate tensors of a model's FANL layers, and heatmaps of the evidence for a class."""

from keras_fanl.explainability.details import (
    Details,
    compute_details,
    explain,
    make_layer_summarizer,
)
from keras_fanl.explainability.heatmaps import grad_cam

__all__ = ["Details", "compute_details", "explain", "grad_cam", "make_layer_summarizer"]
