import numpy as np
import pytest

from keras_fanl.layers.patch_grid import GridToTokens, TokensToGrid
from tests.helpers import draw_normal, to_numpy


@pytest.mark.every_backend
@pytest.mark.parametrize("prefix_count", [0, 3])
def test_grid_holds_trailing_tokens_in_row_major_order(prefix_count):
    tokens = draw_normal(2, prefix_count + 6, 4)
    grid = to_numpy(TokensToGrid((2, 3))(tokens))
    assert np.array_equal(grid[:, 1, 0], tokens[:, prefix_count + 3])
    expected = np.concatenate([tokens[:, :prefix_count], -tokens[:, prefix_count:]], axis=1)
    assert np.array_equal(to_numpy(GridToTokens()([tokens, -grid])), expected)
