import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from skimage import color

from keras_fanl.augmentation import MODALITIES, Augmentation, apply_augmentation, sample_parameters
from keras_fanl.datasets.medmnist import CATALOG
from keras_fanl.layers import Views
from keras_fanl.training.recipes import RECIPES, resolve_plan
from tests.helpers import to_numpy, to_tensor


def augment_random_image(settings, shape, count=100):
    """Return a random image, `count` augmented copies of it, and their parameters."""
    rng = np.random.default_rng(0)
    image = rng.uniform(0.3, 0.7, shape).astype("float32")
    parameters = sample_parameters(settings, (count, *shape), rng)
    tensors = {key: to_tensor(value) for key, value in parameters.items()}
    copies = apply_augmentation(settings, to_tensor(np.stack([image] * count)), tensors)
    return image, to_numpy(copies), parameters


@pytest.mark.every_backend
@pytest.mark.parametrize(("shape", "view_count"), [((5, 5, 3), 8), ((4, 6, 1), 4), ((7, 2), 2)])
def test_orientations_equal_test_time_augmentation_views(shape, view_count):
    settings = Augmentation(any_orientation=True)
    image, copies, _ = augment_random_image(settings, shape)
    views = to_numpy(Views(settings.count_views(shape))(image[None]))
    assert len(views) == view_count
    assert {copy.tobytes() for copy in copies} == {view.tobytes() for view in views}


@pytest.mark.every_backend
@pytest.mark.parametrize("shape", [(9, 8, 1), (5, 6, 7, 1)])
def test_affine_transform_matches_scipy(shape):
    settings = Augmentation(rotation=20, zoom=0.2, shift=0.2)
    image, copies, parameters = augment_random_image(settings, shape, 4)
    for copy, geometry in zip(copies, parameters["geometry"], strict=True):
        matrix, center = geometry[:, :-1], (np.array(shape[:-1]) - 1) / 2
        offset = geometry[:, -1] - matrix @ center
        expected = ndimage.affine_transform(image[..., 0], matrix, offset, order=1, mode="nearest")
        assert_allclose(copy[..., 0], expected, atol=1e-5)


@pytest.mark.every_backend
def test_stain_jitter_scales_each_stain():
    image, copies, _ = augment_random_image(Augmentation(stain=0.1), (6, 6, 3), 10)
    before, after = (np.log(x).reshape(-1, 36, 3) @ color.hed_from_rgb for x in (image, copies))
    slopes = [np.polyfit(before[0, :, i], x[:, i], 1)[0] for x in after for i in range(3)]
    assert 0.899 < min(slopes) < 0.93 < 1.07 < max(slopes) < 1.101


def test_brightness_is_multiplicative():
    image, copies, parameters = augment_random_image(Augmentation(brightness=0.1), (4, 4, 3))
    assert_allclose(copies, image * parameters["brightness"][..., None], atol=1e-6)


def test_contrast_scales_symmetrically_around_mean():
    image, copies, _ = augment_random_image(Augmentation(contrast=0.1), (4, 4, 1))
    assert_allclose(copies.mean((1, 2, 3)), image.mean(), atol=1e-6)
    factors = copies.std((1, 2, 3)) / image.std()
    assert_allclose([factors.min(), factors.max()], [0.9, 1.1], atol=0.01)


@pytest.mark.parametrize("shape", [(9, 2), (6, 6, 3), (4, 5, 6, 1)])
def test_every_modality_preserves_shape_and_range(shape):
    for settings in {*MODALITIES.values(), RECIPES["paper"].augmentation}:
        _, copies, _ = augment_random_image(settings, shape, 2)
        assert copies.shape == (2, *shape)
        assert 0 <= copies.min() <= copies.max() <= 1


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("modality", [CATALOG["organamnist"].modality, "xray", "generic"])
def test_plan_disables_flips_for_lateral_modalities(recipe, modality):
    settings = resolve_plan(recipe, (1000, 28, 28, 3), modality).augmentation
    assert not any([settings.mirror, settings.any_orientation, settings.stain])
