"""Convert the patch tokens of a vision transformer to a feature map and back."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fanl.types import Shape, Tensor


@keras.saving.register_keras_serializable("keras_fanl")
class TokensToGrid(keras.Layer):
    """Reshapes the trailing patch tokens of (B, tokens, C) to a map of shape (B, *grid_shape, C).

    Args:
        grid_shape: The number of patches along each spatial axis. Patches are in row-major order.
    """

    def __init__(self, grid_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid_shape = tuple(grid_shape)

    def call(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, -math.prod(self.grid_shape) :]
        return ops.reshape(patches, (-1, *self.grid_shape, tokens.shape[-1]))

    def compute_output_shape(self, tokens_shape: Shape) -> Shape:
        return (tokens_shape[0], *self.grid_shape, tokens_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "grid_shape": self.grid_shape}


@keras.saving.register_keras_serializable("keras_fanl")
class GridToTokens(keras.Layer):
    """Maps `[tokens, grid]` to `tokens` with its trailing patch tokens replaced by `grid`.

    The leading class and register tokens are passed through unchanged.
    """

    def call(self, inputs: list[Tensor]) -> Tensor:
        tokens, grid = inputs
        patch_count = math.prod(grid.shape[1:-1])
        patches = ops.reshape(grid, (-1, patch_count, grid.shape[-1]))
        return ops.concatenate([tokens[:, :-patch_count], patches], axis=1)

    def compute_output_shape(self, inputs_shape: list[Shape]) -> Shape:
        return inputs_shape[0]
