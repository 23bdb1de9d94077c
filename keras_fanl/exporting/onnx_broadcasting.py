"""Avoid ONNX Runtime's slow path for broadcasting over a short last axis."""

import numpy as np
import onnx
from onnx import numpy_helper

ELEMENTWISE_OPERATORS = frozenset({"Add", "Sub", "Mul", "Div", "Min", "Max"})
MAX_ROW_SIZE = 128  # Over a longer last axis, the overhead of each row is negligible.
MAX_TILED_SIZE = 2**14


def tile_broadcast_constants(model: onnx.ModelProto) -> None:
    """Repeat each per-channel constant of an elementwise operator along the preceding axis.

    ONNX Runtime dispatches its kernel once for each run of values that the operands share. With
    one channel, that is once for each pixel, and rescaling an image takes a third as long as
    ConvNeXt-Atto.
    """
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type not in ELEMENTWISE_OPERATORS or len(node.input) != 2:
            continue
        index = int(node.input[1] in constants)
        constant, shape = constants.get(node.input[index]), shapes.get(node.input[1 - index], [])
        if constant is None or len(shape) < 3 or not 0 < shape[-1] <= MAX_ROW_SIZE:
            continue
        is_per_channel = list(constant.dims) == shape[-1:] or (not constant.dims and shape[-1] == 1)
        if is_per_channel and 1 < shape[-2] <= MAX_TILED_SIZE // shape[-1]:
            values = np.broadcast_to(numpy_helper.to_array(constant), shape[-2:])
            node.input[index] = f"{node.output[0]}/tiled"
            model.graph.initializer.append(numpy_helper.from_array(values, node.input[index]))
