"""Export tiny models of the backbones' types. `write_export` compares their outputs."""

from collections import Counter
from pathlib import Path

import keras
import onnx
import pytest
from keras import layers

from keras_fanl import insert_attention
from keras_fanl.exporting.formats import write_export
from keras_fanl.layers import ChannelScale, SpreadPool
from keras_fanl.models.preprocessing import add_probabilities
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.spec import ClassifierSpec
from keras_fanl_runtime.tasks import Task
from tests.helpers import draw_normal, to_tensor

SHAPE = (16, 16, 3)
SPEC = ClassifierSpec(InputFormat(SHAPE, "raw", (-1, 1)), Task.MULTI_LABEL, ["a", "b"], None, {})


def apply_convnext(images):
    x = layers.Conv2D(8, 4, 4)(images)
    y = layers.LayerNormalization()(layers.DepthwiseConv2D(7, padding="same")(x))
    x = x + ChannelScale()(layers.Dense(8)(layers.Dense(16, "gelu")(y)))
    return layers.GlobalAveragePooling2D()(x)


def apply_spread_pool(images):
    return layers.Concatenate()(SpreadPool()(images))


def apply_dinov2(images):
    from keras_hub.models import DINOV2Backbone

    backbone = DINOV2Backbone(8, 2, 8, 2, 8, image_shape=SHAPE, position_embedding_shape=(32, 32))
    return insert_attention(backbone)({"images": images})[:, 0]


def apply_unfusable_layers(images):
    x = layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6])(images)
    x = layers.LayerNormalization(axis=1)(layers.DepthwiseConv2D(3)(x))
    kernel, scale = draw_normal(14, 14), to_tensor(draw_normal(14, 3, 14))
    x = layers.Lambda(lambda x: keras.ops.tensordot(x, kernel, [[1], [0]]) * scale, (14, 3, 14))(x)
    return layers.Flatten()(x)[:, :4]


def export_model(apply_backbone, format):
    images = keras.Input(SHAPE)
    model = keras.Model(images, layers.Dense(2)(apply_backbone(images)))
    for seed, weight in enumerate(model.trainable_weights):  # No bias or blend weight stays 0.
        weight.assign_add(0.2 * draw_normal(*weight.shape, 1, seed=seed)[..., 0])
    write_export(add_probabilities(model, SPEC.task), SPEC, format, Path("exported"))


def count_operators():
    onnx.checker.check_model("exported", full_check=True)
    return Counter(node.op_type for node in onnx.load("exported").graph.node)


def test_convnext_block_becomes_one_onnx_operator_for_each_layer():
    export_model(apply_convnext, "onnx")
    counts = count_operators()
    assert [counts[name] for name in ("Conv", "LayerNormalization", "Gelu")] == [2, 1, 1]
    assert counts["Mul"] == 0
    assert counts["Transpose"] <= 3
    assert counts.total() <= 18


def test_dinov2_with_attention_has_fused_onnx_operators():
    export_model(apply_dinov2, "onnx")
    counts = count_operators()
    assert (counts["LayerNormalization"], counts["Gelu"]) == (5, 2)


def test_normalization_and_product_over_other_axes_are_not_fused():
    export_model(apply_unfusable_layers, "onnx")
    assert "LayerNormalization" not in count_operators()


@pytest.mark.parametrize("apply_backbone", [apply_convnext, apply_spread_pool, apply_dinov2])
def test_backbone_exports_to_litert(apply_backbone):
    export_model(apply_backbone, "litert")
    assert Path("exported").read_bytes()[4:8] == b"TFL3"
