import numpy as np
import pytest

from keras_fanl.corruptions import SEVERITIES, apply_corruption


@pytest.mark.parametrize("name", ["noise", "blur", "jpeg", "stain"])
def test_corruption_increases_with_severity(name):
    gray_images = np.random.default_rng(0).integers(256, size=(40, 16, 16, 1), dtype=np.uint8)
    images = gray_images.repeat(3, axis=3)
    mild, moderate, strong = (
        np.abs(apply_corruption(images, name, severity, (0, 255)) - images).mean()
        for severity in SEVERITIES
    )
    assert 0 < mild < moderate < strong
