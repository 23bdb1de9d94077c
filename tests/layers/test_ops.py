import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from keras_fanl.layers._ops import get_spatial_axes, reduce_max
from tests.helpers import draw_normal, to_numpy, to_tensor

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (2, 20, 30, 3), (2, 7, 9, 10, 3)], ids=str)
def test_spatial_max_and_its_gradient_match_numpy(shape):
    x, weights = draw_normal(*shape), draw_normal(2, 3, seed=1)
    x[1, ..., 0] = 1.5  # Every position ties.
    axes = get_spatial_axes(x)
    assert np.array_equal(to_numpy(reduce_max(to_tensor(x), axes, True)), x.max(axes))
    gradient = ops.grad(lambda x: reduce_max(x, axes, True) * to_tensor(weights))(to_tensor(x))
    gradient = to_numpy(gradient)
    assert_allclose(gradient.sum(axes), weights, atol=1e-5)
    assert not gradient[x < x.max(axes, keepdims=True)].any()
