"""The uncertainty head of models that were saved by version 0.1.0."""

from typing import Any

import keras
from keras import ops

from keras_fanl.types import Shape, Tensor

STEEPNESS = 10.0


@keras.saving.register_keras_serializable("keras_fanl")
class Verdict(keras.Layer):
    """Computes the support for the predicted class (μ), for other classes (ν) and for none (π).

    This is the uncertainty head of earlier models, and `GaussianVerdict` that of new ones.

    In k projected dimensions, each class c has a Gaussian, with
    squared Mahalanobis distance D_c and log determinant L_c, and a set of prototypes, the nearest
    at squared distance P_c. Distances enter as logarithms, so that a shifted sample, which is
    further from every class, does not become more certain:

        z = logits − e·log(class weights)
        q = softmax(a·z − b·(k·log(D_c + k/10) + L_c/2) / 2√k − c·log(P_c + `floor`))
        π = 1 / (1 + (`reach` / min_c D_c)^10)
        μ = (1 − π)·q_predicted,  ν = (1 − π)·(1 − q_predicted)
        probabilities = (1 − π)·softmax(s·z / r^t) + π / classes

    where r = min_c D_c / `typical` and (a, b, c, e, s, t) = `mixing`. The predicted class is the
    argmax of the logits. No weight is trainable.

    Args:
        dimensions: k, the size of the projection.
        prototypes: The number of prototypes per class.

    Call arguments:
        logits: A tensor of shape (B, classes).
        descriptors: A tensor of shape (B, features).

    Returns:
        A dict with `logits`, `probabilities` and `support` = (1 − π)·q, of shape (B, classes), and
        `membership`, `non_membership`, `hesitation` and `uncertainty` = ν + π, of shape (B,).
    """

    def __init__(self, dimensions: int, prototypes: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.dimensions, self.prototypes = dimensions, prototypes

    def build(self, logits_shape: Shape, descriptors_shape: Shape) -> None:
        class_count, feature_count, k = logits_shape[-1], descriptors_shape[-1], self.dimensions

        def add_constant(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape, "ones", trainable=False, name=name)

        self.origin = add_constant("origin", feature_count)
        self.projection = add_constant("projection", feature_count, k)
        self.whitening = add_constant("whitening", k, class_count * k)
        self.centers = add_constant("centers", class_count * k)
        self.log_determinants = add_constant("log_determinants", class_count)
        self.points = add_constant("points", k, class_count * self.prototypes)
        self.log_class_weights = add_constant("log_class_weights", class_count)
        self.typical = add_constant("typical")
        self.reach = add_constant("reach")
        self.floor = add_constant("floor")
        self.mixing = add_constant("mixing", 6)

    def call(self, logits: Tensor, descriptors: Tensor) -> dict[str, Tensor]:
        return self.compute_outputs(logits, *self.compute_distances(descriptors), self.mixing)

    def compute_distances(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return D_c and P_c, each of shape (B, classes), for (B, features) `descriptors`."""
        class_count = self.log_determinants.shape[0]
        x = ops.matmul(descriptors - self.origin, self.projection)
        squares = ops.square(ops.matmul(x, self.whitening) - self.centers)
        # ‖x − p‖² = ‖p‖² − 2·x·p + ‖x‖², and the last term is the same for every prototype p.
        partial_distances = ops.sum(ops.square(self.points), 0) - 2 * ops.matmul(x, self.points)
        nearest = ops.min(ops.reshape(partial_distances, (-1, class_count, self.prototypes)), -1)
        return (
            ops.sum(ops.reshape(squares, (-1, class_count, self.dimensions)), -1),
            ops.relu(nearest + ops.sum(ops.square(x), -1, keepdims=True)),
        )

    def compute_outputs(
        self, logits: Tensor, distances: Tensor, prototype_distances: Tensor, mixing: Tensor
    ) -> dict[str, Tensor]:
        """Return the layer's outputs from the logits, D_c, P_c and the six `mixing` values."""
        a, b, c, e, s, t = (mixing[index] for index in range(6))
        k = self.dimensions
        # The lower bound limits the certainty of a sample that lies on a class mean.
        min_distance = ops.maximum(ops.min(distances, -1, keepdims=True), 0.25 * self.typical)
        odds = ops.power(self.reach / min_distance, STEEPNESS)
        hesitation = 1 / (1 + odds)
        total_support = odds * hesitation  # 1 − π, without cancellation
        z = logits - e * self.log_class_weights
        gaussian = (k * ops.log(distances + k / 10) + self.log_determinants / 2) / (2 * k**0.5)
        evidence = a * z - b * gaussian - c * ops.log(prototype_distances + self.floor)
        support = total_support * ops.softmax(evidence)
        # `ops.argmax` cannot be exported to ONNX.
        is_maximum = ops.cast(logits >= ops.max(logits, -1, keepdims=True), "float32")
        predicted = is_maximum / ops.sum(is_maximum, -1, keepdims=True)
        non_membership = ops.sum(support * (1 - predicted), -1)
        scaled_softmax = ops.softmax(z * (s * ops.power(min_distance / self.typical, -t)))
        return {
            "logits": logits,
            "probabilities": total_support * scaled_softmax + hesitation / logits.shape[-1],
            "support": support,
            "membership": ops.sum(support * predicted, -1),
            "non_membership": non_membership,
            "hesitation": hesitation[:, 0],
            "uncertainty": ops.minimum(non_membership + hesitation[:, 0], 1.0),
        }

    def get_config(self) -> dict[str, Any]:
        sizes = {"dimensions": self.dimensions, "prototypes": self.prototypes}
        return {**super().get_config(), **sizes}
