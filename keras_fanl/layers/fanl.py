"""The Fuzzy Attention Network Layer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl import fuzzy
from keras_fanl.layers._feature_norm import FeatureNorm
from keras_fanl.layers._guided import DetailsFunction, GuidedAttention
from keras_fanl.layers._ops import reduce_mean
from keras_fanl.types import Shape, Tensor
from keras_fanl_runtime.errors import InputError, check_integer


@keras.saving.register_keras_serializable("keras_fanl")
class FANL(GuidedAttention):
    """Applies attention from intuitionistic fuzzy sets: y = x·(1 + channel·spatial·guide).

    The spatial mean and maximum of each channel (the descriptors) are matched to K Gaussian
    clusters, which gives a membership μ, a non-membership ν and a hesitation π.
    W = α·μ + β·(1 − ν) + γ·π is the input of the channel gate. The equations are in
    `keras_fanl.fuzzy`. The defaults are those of the paper (Zhao, Song and Kim).

    Args:
        num_clusters: K, at least 2.
        reduction_ratio: The channel gate has C / `reduction_ratio` hidden units.
        spatial_gate: Whether to apply the 7×7 spatial gate.
        guidance: Whether to apply the guide gate. If `False`, `guide` is ignored.
        membership_only: Whether to use W = μ, the paper's "only μ" ablation.
        fusion_weights: Fixed (α, β, γ) that sum to 1, or `None` to generate them from each input.
        residual: Whether to add the input to the gated feature map.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.
        normalize: Whether to batch-normalise the descriptors and W, and to learn the weights of
            the mean over the K clusters. In the paper's form (`False`), W is almost the same for
            every input, and the channel gate becomes constant in training. With `True`, the
            memberships determine that gate.

    Call arguments:
        inputs: A tensor of shape (B, *spatial, C) or (B, C, *spatial), with 1 to 3 spatial axes.
        guide: An earlier feature map of the same rank and batch size, with any spatial size
            and channel count. No gradient flows into it. Pass it in every call or in none.
        return_details: Whether to return the intermediate tensors too.
        training: Whether to apply dropout and, with `normalize`, to use batch statistics.
        mask: A boolean tensor of shape (B, *spatial) that is `False` at padded positions. These
            do not affect the other positions, and their output is 0. Defaults to the Keras mask
            of `inputs`, which Keras passes as `inputs_mask` if there is a guide.
        guide_mask: The same for `guide`. Defaults to its Keras mask.

    Returns:
        A tensor shaped like `inputs`. With `return_details`, a tuple of that tensor and a dict of
        float32 tensors: `membership`, `non_membership` and `hesitation` (B, C, K); `sigma`
        (B, 2), for the mean and the maximum; `fusion_weights` (B, 3); `channel_attention` (B, C);
        and, if those gates exist, `spatial_attention` and `guide_attention`, shaped like `inputs`
        with one channel. A float64 layer has float64 details.

    Raises:
        InputError: If an argument is out of range, or `inputs` or `guide` has an invalid shape.

    Example:
        ```python
        inputs = keras.Input((28, 28, 16))
        early = FANL(normalize=True)(inputs)
        deep = keras.layers.Conv2D(32, 3, strides=2)(early)
        outputs = FANL(normalize=True)(deep, guide=early)
        ```
    """

    def __init__(
        self,
        num_clusters: int = 3,
        reduction_ratio: int = 4,
        spatial_gate: bool = True,
        guidance: bool = True,
        membership_only: bool = False,
        fusion_weights: Sequence[float] | None = None,
        residual: bool = True,
        data_format: str | None = None,
        normalize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction_ratio, spatial_gate, guidance, residual, data_format, **kwargs)
        check_integer("num_clusters", num_clusters, minimum=2)
        if fusion_weights is not None:
            _check_fusion_weights(fusion_weights, membership_only)
        self.num_clusters = num_clusters
        self.membership_only = membership_only
        self.normalize = normalize
        self.fusion_weights = None if fusion_weights is None else tuple(map(float, fusion_weights))
        self._fixed_weights = (1.0, 0.0, 0.0) if membership_only else self.fusion_weights

    def _build_score_weights(self, channel_count: int) -> None:
        self.centers = self._add_cluster_weight("centers", 0, 1)
        sigma_units = max(channel_count // 4, 1)
        self.sigma_hidden = self._build_dense("sigma_hidden", channel_count, sigma_units, "relu")
        self.sigma_output = self._build_dense("sigma_output", sigma_units, 1)
        # Torch DDP rejects weights without a gradient, so unused weights are not created.
        if self._fixed_weights is None:
            self.temperature = self.add_weight((), "ones", autocast=False, name="temperature")
            self.feature_encoder = self._build_dense("feature_encoder", channel_count, 32)
            self.stats_encoder = self._build_dense("stats_encoder", 5, 32)
            self.fusion_hidden = self._build_dense("fusion_hidden", 64, 64, "relu")
            self.fusion_output = self._build_dense("fusion_output", 64, 3)
        if self.normalize:
            # Increasing logits make W increase with the descriptor. Equal logits cancel μ.
            self.cluster_logits = self._add_cluster_weight("cluster_logits", -1, 1)
            self.descriptor_norm = FeatureNorm(name="descriptor_norm", **self._sublayer_options)
            self.descriptor_norm.build((None, 2 * channel_count))
            # W starts with a mean near 1/K and a standard deviation near 0.3/K.
            mean = 1 / self.num_clusters
            self.score_norm = FeatureNorm(
                mean, (0.3 * mean) ** 2, name="score_norm", **self._sublayer_options
            )
            self.score_norm.build((None, channel_count))

    def _add_cluster_weight(self, name: str, start: float, stop: float) -> keras.Variable:
        """Create a weight of shape (K,) with evenly spaced values from `start` to `stop`."""

        def initialize_weight(shape: Shape, dtype: str) -> Tensor:
            return ops.convert_to_tensor(np.linspace(start, stop, shape[0]), dtype)

        return self.add_weight((self.num_clusters,), initialize_weight, autocast=False, name=name)

    def _compute_channel_scores(
        self, mean: Tensor, maximum: Tensor, training: bool | None
    ) -> tuple[Tensor, DetailsFunction]:
        if self.normalize:
            standardized = self.descriptor_norm(
                ops.concatenate([mean, maximum], axis=-1), training=training
            )
            mean, maximum = ops.split(fuzzy.scale_descriptors(standardized), 2, axis=-1)
        descriptors = ops.stack([mean, maximum])  # (2, B, C)
        sigma = fuzzy.compute_sigma(self.sigma_output(self.sigma_hidden(descriptors)))
        triple = fuzzy.compute_triple(fuzzy.compute_membership(descriptors, self.centers, sigma))
        weights = self._generate_fusion_weights(mean, maximum, training)
        scores = fuzzy.fuse_triple(
            self._average_clusters(triple.membership),
            self._average_clusters(triple.hesitation),
            weights,
        )
        if self.normalize:
            scores = self.score_norm(scores, training=training)

        def compute_details() -> dict[str, Tensor]:
            details = {
                name: ops.moveaxis(reduce_mean(values, 1), 0, -1)
                for name, values in triple._asdict().items()
            }
            return {**details, "sigma": ops.transpose(sigma[..., 0]), "fusion_weights": weights}

        return scores, compute_details

    def _average_clusters(self, values: Tensor) -> Tensor:
        """Reduce (K, 2, B, C) to (B, C): the mean over the clusters and the two descriptors."""
        if self.normalize:
            return fuzzy.compute_cluster_mean(reduce_mean(values, 1), self.cluster_logits)
        return reduce_mean(values, (0, 1))

    def _generate_fusion_weights(
        self, mean: Tensor, maximum: Tensor, training: bool | None
    ) -> Tensor:
        if self._fixed_weights is not None:
            return ops.ones_like(mean[:, :1]) * ops.array(self._fixed_weights, self.gate_dtype)
        features = self.feature_encoder((mean + maximum) * 0.5)
        statistics = self.stats_encoder(fuzzy.compute_channel_statistics(mean))
        hidden = self.fusion_hidden(ops.concatenate([features, statistics], axis=-1))
        logits = self.fusion_output(self.dropout(hidden, training=training))
        return fuzzy.compute_fusion_weights(logits, self.temperature)

    def _get_score_detail_shapes(
        self, batch_size: int | None, channel_count: int
    ) -> dict[str, Shape]:
        triple = dict.fromkeys(fuzzy.Triple._fields, (batch_size, channel_count, self.num_clusters))
        return {**triple, "sigma": (batch_size, 2), "fusion_weights": (batch_size, 3)}

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_clusters": self.num_clusters,
            "membership_only": self.membership_only,
            "fusion_weights": self.fusion_weights,
            "normalize": self.normalize,
        }


def _check_fusion_weights(weights: Sequence[float], membership_only: bool) -> None:
    if np.shape(weights) != (3,) or min(weights) < 0 or not abs(sum(weights) - 1) < 1e-3:
        raise InputError(
            "`fusion_weights` must be three non-negative numbers that sum to 1. "
            f"Received: fusion_weights={weights!r}"
        )
    if membership_only:
        raise InputError(
            "`fusion_weights` must be None when `membership_only` is True. "
            f"Received: fusion_weights={weights!r}"
        )
