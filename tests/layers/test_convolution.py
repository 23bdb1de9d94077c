"""Every shortcut of `apply_convolution` against PyTorch's convolution."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from keras_fanl.layers._convolution import apply_convolution
from tests.helpers import draw_normal, to_numpy, to_tensor

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize("kernel_size", [3, 7])
@pytest.mark.parametrize(
    "sizes", [(1,), (4,), (2, 3), (4, 4), (2, 9), (3, 2, 1), (5, 2, 6)], ids=str
)
def test_training_convolution_matches_pytorch(sizes, kernel_size):
    rank = len(sizes)
    x, kernel = draw_normal(2, *sizes, 3), draw_normal(*[kernel_size] * rank, 3, 5, seed=1)
    expected = getattr(torch, f"conv{rank}d")(
        torch.tensor(np.moveaxis(x, -1, 1)),
        torch.tensor(np.moveaxis(kernel, (-1, -2), (0, 1))),
        padding="same",
    )
    actual = apply_convolution(to_tensor(x), to_tensor(kernel), (1,) * rank, training=True)
    assert_allclose(to_numpy(actual), expected.movedim(1, -1), atol=1e-4)
