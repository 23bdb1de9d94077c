"""Convert a Keras model on TensorFlow to an ONNX graph that ONNX Runtime executes quickly."""

import tempfile
from pathlib import Path

import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import tf_loader, tfonnx

from keras_fanl.exporting.onnx_broadcasting import tile_broadcast_constants
from keras_fanl.exporting.onnx_fusion import REWRITERS

OPSET = 20  # The first with `Gelu`


def convert_to_onnx(traced: tf.types.experimental.ConcreteFunction) -> onnx.ModelProto:
    """Convert a function without variables, from `images` to a dict of tensors.

    `tf2onnx.convert.from_function` would spend most of its time in its own optimizers, whose work
    ONNX Runtime does faster.
    """
    input_names = {traced.inputs[0].name: "images"}
    output_names = {
        tensor.name: name
        for name, tensor in zip(sorted(traced.structured_outputs), traced.outputs, strict=True)
    }
    graph_def = traced.graph.as_graph_def()
    nodes = {node.name: node for node in graph_def.node}
    for value, placeholder in zip(traced.captured_inputs, traced.inputs[1:], strict=True):
        node = nodes[placeholder.op.name]  # A tensor that a layer holds outside its variables
        node.op = "Const"
        node.attr.pop("shape", None)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
    with tf.Graph().as_default() as tf_graph:
        graph_def = tf_loader.tf_optimize(list(input_names), list(output_names), graph_def)
        tf.import_graph_def(graph_def, name="")
        graph = tfonnx.process_tf_graph(
            tf_graph,
            opset=OPSET,
            custom_rewriter=REWRITERS,
            input_names=list(input_names),
            output_names=list(output_names),
            tensors_to_rename=input_names | output_names,
        )
        model = _simplify_graph(graph.make_model("keras-fanl"))
    tile_broadcast_constants(model)  # It needs the final layouts.
    return _simplify_graph(model)


def _simplify_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply the optimizations that add no operator specific to ONNX Runtime or to a processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3  # It warns of each unused constant that it removes.
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(path := Path(directory, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        simplified = onnx.load(path)
    # ONNX Runtime declares all of its domains, which other runtimes reject.
    used_domains = {"", *(node.domain for node in simplified.graph.node)}
    for opset in [opset for opset in simplified.opset_import if opset.domain not in used_domains]:
        simplified.opset_import.remove(opset)
    return simplified
