import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from keras_fanl_runtime.arrays import fingerprint_image

SHAPES = array_shapes(min_dims=2, max_dims=3, min_side=1, max_side=40)


@given(st.sampled_from(["u1", "u2", "i2"]).flatmap(lambda dtype: arrays(dtype, SHAPES)))
def test_fingerprint_image_is_independent_of_representation(values):
    copies = [values.astype(dtype) for dtype in ("i8", ">i4", "f4", "f8")]
    copies += [values[..., None], np.stack([values] * 3, axis=-1), np.asfortranarray(values)]
    assert {fingerprint_image(copy) for copy in copies} == {fingerprint_image(values)}


def test_fingerprint_image_compares_floats_at_single_precision():
    values = np.random.default_rng(0).random((5, 6))
    values[0, 0] = 0
    copy = values.astype("float32")
    copy[0, 0] = -0.0
    assert fingerprint_image(copy) == fingerprint_image(values)


def test_fingerprint_image_depends_on_every_value_and_on_shape():
    zeros = np.zeros((64, 6, 3))
    variants = [zeros, zeros.reshape(6, 64, 3)]
    for value in 1, 256, -1, 65535, 0.5:
        variants.append(zeros.copy())
        variants[-1][33, 5, 2] = value  # In a row that the probe omits
    fingerprints = {fingerprint_image(variant) for variant in variants}
    assert len(fingerprints) == len(variants)
    assert {len(fingerprint) for fingerprint in fingerprints} == {16}
