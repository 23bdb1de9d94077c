"""tf2onnx rewriters that replace TensorFlow's expansions with single ONNX operators.

ONNX Runtime recognises neither expansion by itself, and tf2onnx has no mapping for `Erfc`.
"""

import math

import numpy as np
from tf2onnx.graph import Graph, Node
from tf2onnx.graph_matcher import GraphMatcher, MatchResult
from tf2onnx.graph_matcher import OpTypePattern as Pattern

# (0.5·x)·erfc(−x·√0.5)
GELU = Pattern("Mul", "root", [
    Pattern("Mul", None, [Pattern("Const", "half"), Pattern("*", "x")]),
    Pattern("Erfc", None, [
        Pattern("Mul", None, [Pattern("Neg", "negated"), Pattern("Const", "factor")]),
    ]),
])  # fmt: skip
# (x − mean)·(rsqrt(variance + ε)·γ) + β
LAYER_NORMALIZATION = Pattern("Add|AddV2", "root", [
    Pattern("Mul", None, [
        Pattern("Sub", None, [Pattern("*", "x"), Pattern("Mean", "mean")], allow_reorder=False),
        Pattern("Mul", None, [
            Pattern("Rsqrt", None, [
                Pattern("Add|AddV2", None, [Pattern("*", "variance"), Pattern("Const", "epsilon")]),
            ]),
            Pattern("Const", "gamma"),
        ]),
    ]),
    Pattern("Const", "beta"),
])  # fmt: skip
TENSORDOT = Pattern("Reshape", "root", [
    Pattern("MatMul", "product", [Pattern("Reshape", "rows"), Pattern("Const", "kernel")]),
    Pattern("ConcatV2", None, [
        Pattern("GatherV2", None, [Pattern("Shape", "shape"), Pattern("Const", "free_axes"), "*"]),
        Pattern("Const", "units"),
        "*",
    ]),
])  # fmt: skip
SCALED_DENSE = Pattern("Mul", "root", [
    Pattern("BiasAdd", None, [
        Pattern("MatMul", "product", ["*", Pattern("Const", "kernel")]),
        Pattern("Const", "bias"),
    ]),
    Pattern("Const", "scale"),
])  # fmt: skip
DEPTHWISE_BIAS = Pattern("BiasAdd", "root", [Pattern("DepthwiseConv2dNative", "conv"), "Const"])


def fuse_gelu(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Replace each exact GELU with `Gelu`."""
    for match in list(GraphMatcher(GELU, allow_reorder=True).match_ops(nodes)):
        x = match.get_tensor("x")
        if (
            match.get_op("negated").input[0] == x
            and np.allclose(_get_constant(match, "half"), 0.5)
            and np.allclose(_get_constant(match, "factor"), math.sqrt(0.5))
        ):
            _replace_root(graph, match, "Gelu", [x])
    return graph.get_nodes()


def fuse_layer_normalization(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Replace each normalization of the last axis with `LayerNormalization`."""
    for match in list(GraphMatcher(LAYER_NORMALIZATION, allow_reorder=True).match_ops(nodes)):
        x, mean = match.get_tensor("x"), match.get_op("mean")
        shape, epsilon = graph.get_shape(x), _get_constant(match, "epsilon")
        if (
            shape
            and mean.input[0] == x
            and _reduces_last_axis(mean, len(shape))
            # The formula of `tf.nn.moments` changes between releases, and its names do not.
            and match.get_op("variance").name == mean.name.removesuffix("mean") + "variance"
            and all(_get_constant(match, name).shape == (shape[-1],) for name in ("gamma", "beta"))
            and epsilon.size == 1
        ):
            inputs = [x, match.get_tensor("gamma"), match.get_tensor("beta")]
            _replace_root(graph, match, "LayerNormalization", inputs, epsilon=epsilon.item())
    return graph.get_nodes()


def fuse_tensordot(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Replace each dense product that flattens and restores the leading axes with `MatMul`."""
    for match in list(GraphMatcher(TENSORDOT).match_ops(nodes)):
        x, product = match.get_op("rows").input[0], match.get_op("product")
        if (
            match.get_op("shape").input[0] == x
            and _get_constant(match, "free_axes").tolist() == [*range((graph.get_rank(x) or 0) - 1)]
            and _get_constant(match, "units").size == 1
            and not _is_transposed(product)
        ):
            _replace_root(graph, match, "MatMul", [x, match.get_tensor("kernel")])
    return graph.get_nodes()


def fold_dense_scale(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Fold a per-channel scale, such as ConvNeXt's layer scale, into the preceding dense layer."""
    for match in list(GraphMatcher(SCALED_DENSE).match_ops(nodes)):
        scale = _get_constant(match, "scale")
        if scale.shape == _get_constant(match, "bias").shape and not _is_transposed(
            match.get_op("product")
        ):
            kernel, bias = (
                _make_scaled_constant(graph, match, name) for name in ("kernel", "bias")
            )
            product = graph.make_node("MatMul", [match.get_op("product").input[0], kernel])
            _replace_root(graph, match, "Add", [product.output[0], bias])
    return graph.get_nodes()


def fuse_depthwise_bias(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Make each depthwise convolution add its own bias, as tf2onnx does for other convolutions."""
    for match in list(GraphMatcher(DEPTHWISE_BIAS).match_ops(nodes)):
        root, conv = match.get_op("root"), match.get_op("conv")
        if (
            graph.find_output_consumers(conv.output[0]) == [root]
            and root.data_format == conv.data_format
        ):
            graph.replace_inputs(conv, [*conv.input, root.input[1]])
            _replace_root(graph, match, "Identity", [conv.output[0]])
    return graph.get_nodes()


REWRITERS = [
    fuse_gelu,
    fuse_layer_normalization,
    fuse_tensordot,
    fold_dense_scale,
    fuse_depthwise_bias,
]


def _get_constant(match: MatchResult, name: str) -> np.ndarray:
    return match.get_op(name).get_tensor_value(as_list=False)


def _make_scaled_constant(graph: Graph, match: MatchResult, name: str) -> str:
    """Return the product of the constants `name` and `scale`, which all calls of a layer share."""
    node_name = f"{match.get_op(name).name}/{match.get_op('scale').name}"
    values = _get_constant(match, name) * _get_constant(match, "scale")
    return (graph.get_node_by_name(node_name) or graph.make_const(node_name, values)).output[0]


def _is_transposed(product: Node) -> bool:
    return any(map(product.get_attr_value, ("transpose_a", "transpose_b")))


def _reduces_last_axis(node: Node, rank: int) -> bool:
    axes = node.inputs[1]
    return (
        axes.is_const()
        and bool(node.get_attr_value("keep_dims"))
        and np.ravel(axes.get_tensor_value()).tolist() in ([-1], [rank - 1])
    )


def _replace_root(
    graph: Graph, match: MatchResult, operator: str, inputs: list[str], **attributes: float
) -> None:
    """Compute the matched output with `operator`. tf2onnx then deletes the unused nodes."""
    root = match.get_op("root")
    outputs, shapes, dtypes = list(root.output), root.output_shapes, root.output_dtypes
    graph.remove_node(root.name)
    graph.make_node(
        operator, inputs, attributes, outputs=outputs, name=root.name, shapes=shapes, dtypes=dtypes
    )
