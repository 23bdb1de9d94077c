"""Base classes of the attention layers: data format, precision, masks and input validation."""

from typing import Any

import keras
from keras import ops

from keras_fanl.layers._map_gate import MapGate
from keras_fanl.layers._masking import broadcast_mask
from keras_fanl.layers._sublayers import Dense, make_uniform_initializer
from keras_fanl.types import Shape, Tensor
from keras_fanl_runtime.errors import InputError, check_choice, check_integer


class Attention(keras.Layer):
    """Base class for attention layers, which compute on channels-last tensors in `gate_dtype`.

    Sums over a feature map and their gradients overflow float16, so `gate_dtype` is float32 unless
    the compute dtype is float64. The output has the compute dtype.

    Masked positions are set to zero, which convolutions cannot distinguish from their own padding,
    and are excluded from every spatial reduction.
    """

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = data_format or keras.config.image_data_format()
        check_choice("data_format", self.data_format, ("channels_last", "channels_first"))
        self.channel_axis = -1 if self.data_format == "channels_last" else 1
        self.gate_dtype = "float64" if self.compute_dtype == "float64" else "float32"
        self.supports_masking = True

    @property
    def _sublayer_options(self) -> dict[str, Any]:
        """The arguments that sublayers need because Keras does not pass them on in `build`."""
        return {"dtype": self.gate_dtype, "trainable": self.trainable}

    def _build_dense(
        self,
        name: str,
        input_size: int,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
    ) -> Dense:
        layer = Dense(
            units,
            activation,
            use_bias,
            kernel_initializer=make_uniform_initializer(input_size),
            bias_initializer=make_uniform_initializer(input_size),
            name=name,
            **self._sublayer_options,
        )
        layer.build((None, input_size))
        return layer

    def _build_map_gate(
        self, name: str, rank: int, map_count: int, kernel_size: int, use_bias: bool = True
    ) -> MapGate:
        return MapGate(rank, map_count, kernel_size, use_bias, name=name, **self._sublayer_options)

    def _set_input_spec(self, shape: Shape) -> tuple[int, int]:
        """Validate and record the input shape. Return its spatial rank and channel count."""
        if not 3 <= len(shape) <= 5 or shape[self.channel_axis] is None:
            raise InputError(
                f"`inputs` of {type(self).__name__} must have rank 3, 4 or 5 and a static channel "
                f"count. Received: inputs.shape={tuple(shape)}"
            )
        channel_count = shape[self.channel_axis]
        self.input_spec = keras.InputSpec(ndim=len(shape), axes={self.channel_axis: channel_count})
        return len(shape) - 2, channel_count

    def _convert_input(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return `x` channels last with zeros where masked, and the mask as (B, *spatial, 1)."""
        x = ops.cast(x, self.gate_dtype)
        x = x if self.channel_axis == -1 else ops.moveaxis(x, 1, -1)
        if mask is None:
            return x, None
        mask = broadcast_mask(mask, x)
        return ops.where(mask, x, 0), mask

    def _convert_output(self, y: Tensor) -> Tensor:
        y = y if self.channel_axis == -1 else ops.moveaxis(y, -1, 1)
        return ops.cast(y, self.compute_dtype)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_format": self.data_format}


class BottleneckAttention(Attention):
    """Base class for attention layers whose gate has C / `reduction_ratio` hidden units."""

    def __init__(self, reduction_ratio: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_integer("reduction_ratio", reduction_ratio)
        self.reduction_ratio = reduction_ratio

    def _count_hidden_units(self, channel_count: int) -> int:
        return max(channel_count // self.reduction_ratio, 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "reduction_ratio": self.reduction_ratio}
