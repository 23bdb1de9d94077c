"""The layers of the uncertainty head. `keras_fanl.fit_verdict` assigns their weights."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fanl.layers._ops import get_spatial_axes, reduce_mean
from keras_fanl.types import Shape, Tensor
from keras_fanl_runtime.findings import Findings
from keras_fanl_runtime.flips import divide_support
from keras_fanl_runtime.hesitation import STEEPNESS


class _HeadLayer(keras.Layer):
    """A float32 layer whose weights are not trainable."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})

    def add_constant(self, name: str, *shape: int) -> keras.Variable:
        return self.add_weight(shape, "ones", trainable=False, name=name)


class _GaussianLayer(_HeadLayer):
    """A layer with one Gaussian for each class."""

    def add_gaussians(self, class_count: int, dimensions: int) -> None:
        self.whitening = self.add_constant("whitening", dimensions, class_count * dimensions)
        self.centers = self.add_constant("centers", class_count, dimensions)

    def compute_distances(self, x: Tensor) -> Tensor:
        """Return the squared Mahalanobis distances, (B, classes), of `x`, (B, dimensions)."""
        whitened = ops.reshape(ops.matmul(x, self.whitening), (-1, *self.centers.shape))
        return ops.sum(ops.square(whitened - self.centers), -1)


@keras.saving.register_keras_serializable("keras_fanl")
class ImageStatistics(_HeadLayer):
    """Computes statistics that reveal blank, saturated and noise images.

    They are the logarithms of the variance and of the roughness, the fraction of saturated values,
    and each channel's mean. The input has shape (B, *spatial, C), and the output (B, 3 + C).

    Args:
        pixel_range: The minimum and maximum input. A value in the top 2% is partly saturated.
            With `None`, no value is.
    """

    def __init__(self, pixel_range: Sequence[float] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pixel_range = pixel_range and tuple(map(float, pixel_range))

    def call(self, inputs: Tensor) -> Tensor:
        axes = get_spatial_axes(inputs)
        gray = reduce_mean(inputs, len(inputs.shape) - 1)
        # Subtracting a pixel gives a constant image a variance of exactly 0 on every backend.
        gray = gray - gray[(slice(None), *(slice(1) for _ in axes))]
        variance = reduce_mean(ops.square(gray - ops.mean(gray, axes, keepdims=True)), axes)
        roughness = ops.zeros_like(variance)
        for axis in (axis for axis in axes if gray.shape[axis] > 1):
            leading = (slice(None),) * axis
            steps = gray[(*leading, slice(1, None))] - gray[(*leading, slice(-1))]
            roughness += reduce_mean(ops.square(steps), axes)
        logarithms = ops.log(ops.stack([variance, roughness], -1) + 1e-20)
        saturation = ops.zeros_like(variance)
        if self.pixel_range:
            low, high = self.pixel_range
            levels = ops.clip(1 + (inputs - high) / (0.02 * (high - low)), 0, 1)
            saturation = reduce_mean(levels, (*axes, len(inputs.shape) - 1))
        return ops.concatenate([logarithms, saturation[:, None], reduce_mean(inputs, axes)], -1)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (inputs_shape[0], 3 + inputs_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pixel_range": self.pixel_range}


@keras.saving.register_keras_serializable("keras_fanl")
class Hesitation(_GaussianLayer):
    """Computes the hesitation π, the support for no class, from the distance to the training data.

    With D the squared Mahalanobis distance to the nearest class, π = 1 / (1 + (`reach` / D)^10).
    The input has shape (B, features), and the output (B,).

    Args:
        class_count: The number of Gaussians.
        columns: The indices of the features that they model.
    """

    def __init__(self, class_count: int, columns: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.class_count, self.columns = class_count, tuple(columns)

    def build(self, inputs_shape: Shape) -> None:
        self.origin = self.add_constant("origin", len(self.columns))
        self.add_gaussians(self.class_count, len(self.columns))
        self.reach = self.add_constant("reach")

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.take(inputs, ops.array(self.columns, "int32"), axis=1) - self.origin
        distance = ops.min(self.compute_distances(x), -1)
        return 1 / (1 + ops.power(self.reach / ops.maximum(distance, 1e-3 * self.reach), STEEPNESS))

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape[:1]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "class_count": self.class_count, "columns": self.columns}


@keras.saving.register_keras_serializable("keras_fanl")
class GaussianVerdict(_GaussianLayer):
    """Computes the support for the predicted class (μ) and for other classes (ν).

    The descriptors are standardised, scaled to unit length and projected to k dimensions. There,
    class c has a Gaussian with squared Mahalanobis distance D_c and log determinant L_c:

        G_c = −(D_c + L_c) / √(1 + min_c D_c)
        q = softmax((logits + `gaussian_scale`·G) / 2T)
        μ = (1 − π)·q_predicted,  ν = (1 − π)·(1 − q_predicted)
        probabilities = (1 − π)·softmax(logits / T − log(class weights)) + π / classes

    `gaussian_scale` gives G the spread of the logits, so that both count equally. The predicted
    class is the argmax of the logits.

    Args:
        dimensions: k, the size of the projection.

    Call arguments:
        logits: A tensor of shape (B, classes).
        descriptors: A tensor of shape (B, features).
        hesitation: π, of shape (B,).

    Returns:
        A dict with `probabilities` and `support` = (1 − π)·q, of shape (B, classes), and
        `membership`, `non_membership`, `hesitation` and `uncertainty` = ν + π, of shape (B,).
    """

    def __init__(self, dimensions: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dimensions = dimensions

    def build(self, logits_shape: Shape, descriptors_shape: Shape) -> None:
        class_count, feature_count = logits_shape[-1], descriptors_shape[-1]
        self.origin = self.add_constant("origin", feature_count)
        self.scale = self.add_constant("scale", feature_count)
        self.projection = self.add_constant("projection", feature_count, self.dimensions)
        self.add_gaussians(class_count, self.dimensions)
        self.log_determinants = self.add_constant("log_determinants", class_count)
        self.log_class_weights = self.add_constant("log_class_weights", class_count)
        self.gaussian_scale = self.add_constant("gaussian_scale")
        self.temperature = self.add_constant("temperature")

    def call(self, logits: Tensor, descriptors: Tensor, hesitation: Tensor) -> dict[str, Tensor]:
        gaussian = self.compute_gaussian_evidence(descriptors)
        evidence = (logits + self.gaussian_scale * gaussian) / (2 * self.temperature)
        scaled = ops.softmax(logits / self.temperature - self.log_class_weights)
        return {
            "probabilities": scaled + hesitation[:, None] * (1 / logits.shape[-1] - scaled),
            **divide_support(logits, ops.softmax(evidence), hesitation, ops),
        }

    def compute_gaussian_evidence(self, descriptors: Tensor) -> Tensor:
        """Return G, of shape (B, classes), for `descriptors` of shape (B, features)."""
        x = (descriptors - self.origin) * self.scale
        x = x / ops.sqrt(ops.sum(ops.square(x), -1, keepdims=True) + 1e-12)
        distances = self.compute_distances(ops.matmul(x, self.projection))
        nearest = ops.min(distances, -1, keepdims=True)
        return -(distances + self.log_determinants) / ops.sqrt(nearest + 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dimensions": self.dimensions}


@keras.saving.register_keras_serializable("keras_fanl")
class FindingVerdict(_HeadLayer):
    """Computes the support for all decisions of a multi-label model (μ), and for an error (ν).

    A finding is reported if its logit is positive. A run's calibration recomputes these outputs
    with a scaling and a threshold for each finding.

    Call arguments:
        logits: A tensor of shape (B, findings).
        hesitation: π, of shape (B,).

    Returns:
        A dict with `probabilities`, of shape (B, findings), and `membership`, `non_membership`,
        `hesitation` and `uncertainty` = ν + π, of shape (B,).
    """

    def call(self, logits: Tensor, hesitation: Tensor) -> dict[str, Tensor]:
        findings = Findings.make_identity(logits.shape[-1])
        outputs = findings.compute_outputs(logits, hesitation, hesitation[:, None], ops)
        del outputs["findings"]
        return {**outputs, "hesitation": hesitation}
