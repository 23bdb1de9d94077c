import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_fanl.report.pixels import overlay_heatmap, render_image, select_slice


@pytest.mark.parametrize("shape", [(6, 2), (5, 6, 1), (5, 6, 3), (5, 6, 4), (4, 5, 6, 1)])
def test_overlay_colors_only_the_hot_positions(shape):
    image, heatmap = np.full(shape, 150), np.zeros(shape[:-1])
    heatmap.flat[-1] = 1
    slice_index = select_slice(image, heatmap)
    overlay = overlay_heatmap(render_image(image, (100, 200), slice_index), heatmap, slice_index)
    assert_allclose(overlay[:, :-1], 0.5, atol=1e-6)
    assert overlay[-1, -1, 0] > 0.8 > 0.2 > overlay[-1, -1, 2]
