"""Training recipes, and their resolution to a plan for one dataset."""

import math
from dataclasses import dataclass, fields, replace

from keras_fanl.augmentation import MODALITIES, Augmentation, strengthen_augmentation
from keras_fanl.models.fanl_cnn import WIDTHS
from keras_fanl.training.class_balance import BALANCE_METHODS
from keras_fanl_runtime.errors import InputError, check_choice, check_integer

MAX_BATCH_POSITIONS = 2**21  # Pixels or voxels in a batch whose size is derived
MAX_SMALL_DATASET = 3000  # Training samples
MIN_REDUCTION = 1.2  # Reducing an image by this factor hides nearest-neighbor sampling.
BACKBONE_SUFFIX = "-backbone"


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of training.

    Attributes:
        epochs: The number of epochs, or `None` to derive it from `budget`.
        budget: The number of samples to train on, over all epochs, for a dataset of 90,000. It
            scales with the square root of the dataset's size.
        max_epochs: The limit on the epochs that `budget` gives. It is a third of this for volumes,
            and proportionally less for images under 28 px.
        batch_size: The global batch size, or `None` to derive it from the dataset's size and shape.
        learning_rate: The peak learning rate. With a derived batch size, this is the rate at batch
            256, and it scales with the square root of the batch size.
        schedule: `"linear"` warms up and then decays to zero. `"plateau"` halves the rate as
            PyTorch's `ReduceLROnPlateau(patience=5)` does.
        warmup: The fraction of the steps that warm up.
        muon: Whether to train the convolution kernels with Muon. Other weights use AdamW.
        weight_decay: The decoupled weight decay.
        decay_all: Whether to decay biases and normalization weights as well as kernels.
        clip_norm: The maximum global gradient norm, or 0 for no clipping.
        label_smoothing: The probability mass that a target assigns to the other classes.
        balance: `"sampling"` oversamples rare classes, `"loss"` weights each class by its effective
            number of samples, and `"none"` does neither.
        augmentation: The augmentation, or `None` for that of the modality.
        widths: The channel counts of FANL-CNN's five blocks.
        average_views: Whether the saved model applies test-time augmentation, with the flips that
            the modality allows.
        flip_uncertain: Whether prediction averages those flips for the uncertain images alone.
        normalize_fanl: The default of `FANL(normalize=...)`. `False` is the paper's exact form.
        strong_augmentation: Whether to add small changes of geometry, intensity and resampling to
            the modality's augmentation. By default, 2D datasets of up to 3,000 images get them.
        min_batch_size: The lower bound of a derived batch size.
        backbone_size: The image size at which a backbone runs, unless `image_size` is set.
        backbone_rate: A backbone's learning rate, as a fraction of `learning_rate`.
        trainable_stages: The number of a backbone's last stages to train, or `None` for all.
        refit_head: Whether a backbone's head reads all stages, and is refitted after training on
            the mean, the standard deviation and the maximum of each channel.
        name: The key of `RECIPES` that this recipe derives from. With a backbone, the fields that
            differ from that entry are applied to its variant `NAME-backbone`.

    Example:
        ```python
        recipe = dataclasses.replace(keras_fanl.training.RECIPES["default"], epochs=20)
        keras_fanl.train("digits", "runs/digits", recipe=recipe)
        ```
    """

    epochs: int | None = None
    budget: int = 720_000
    max_epochs: int = 35
    batch_size: int | None = None
    learning_rate: float = 2.4e-2
    schedule: str = "linear"
    warmup: float = 0.1
    muon: bool = True
    weight_decay: float = 0.05
    decay_all: bool = False
    clip_norm: float = 0.0
    label_smoothing: float = 0.1
    balance: str = "sampling"
    augmentation: Augmentation | None = None
    widths: tuple[int, ...] = WIDTHS
    average_views: bool = False
    normalize_fanl: bool = True
    flip_uncertain: bool = True
    strong_augmentation: bool | None = None
    min_batch_size: int = 32
    backbone_size: int | None = None
    backbone_rate: float = 1.0
    trainable_stages: int | None = None
    refit_head: bool = False
    name: str = "default"

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, ("linear", "plateau"))
        check_choice("balance", self.balance, BALANCE_METHODS)
        for name in "epochs", "backbone_size", "trainable_stages":
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        check_integer("min_batch_size", self.min_batch_size, minimum=2)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, minimum=2)
        for name in "learning_rate", "backbone_rate":
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"`{name}` must be positive and finite. Received: {name}={value}")


@dataclass(frozen=True)
class Plan:
    """A recipe with every derived value resolved for one dataset."""

    recipe: Recipe
    epochs: int
    batch_size: int
    steps_per_epoch: int
    learning_rate: float
    augmentation: Augmentation

    def count_views(self, input_shape: tuple[int, ...]) -> int:
        """Return the number of test-time augmentations that the trained model averages."""
        return self.augmentation.count_views(input_shape) if self.recipe.average_views else 1

    def count_flips(self, input_shape: tuple[int, ...]) -> int:
        """Return the number of orientations that prediction may average for an uncertain image."""
        is_enabled = self.recipe.flip_uncertain and not self.recipe.average_views
        return self.augmentation.count_views(input_shape) if is_enabled else 1


_BACKBONE_RECIPE = Recipe(
    budget=360_000,
    max_epochs=7,
    learning_rate=1.6e-2,
    warmup=0.15,
    muon=False,
    clip_norm=1.0,
    balance="loss",
    strong_augmentation=True,
    min_batch_size=16,
    backbone_size=160,
    backbone_rate=0.12,
    trainable_stages=3,
    refit_head=True,
)
_UNNAMED_RECIPES = {
    "default-backbone": _BACKBONE_RECIPE,
    "finetune-backbone": _BACKBONE_RECIPE,
    "best-backbone": replace(_BACKBONE_RECIPE, budget=540_000, max_epochs=9, backbone_size=182),
    "default": Recipe(),
    "best": Recipe(
        budget=2_700_000,
        max_epochs=70,
        learning_rate=1.2e-2,
        widths=(32, 64, 128, 192, 256),
        average_views=True,
    ),
    "finetune": Recipe(budget=270_000, max_epochs=30, learning_rate=3e-3),
    "paper": Recipe(
        epochs=100,
        batch_size=64,
        learning_rate=5e-4,
        schedule="plateau",
        muon=False,
        weight_decay=1e-4,
        decay_all=True,
        clip_norm=1.0,
        balance="none",
        normalize_fanl=False,
        flip_uncertain=False,
        augmentation=Augmentation(
            mirror=True,
            rotation=15,
            black_corners=True,
            saturation=0.1,
            contrast=0.1,
            brightness=0.1,
        ),
    ),
}
RECIPES = {name: replace(recipe, name=name) for name, recipe in _UNNAMED_RECIPES.items()}


def adapt_recipe(recipe: Recipe, has_backbone: bool) -> Recipe:
    """Return the variant of `recipe` for a backbone or for FANL-CNN, with the same changes.

    A recipe that has no such variant, as `paper`, is returned as is.
    """
    name = recipe.name.removesuffix(BACKBONE_SUFFIX) + (BACKBONE_SUFFIX if has_backbone else "")
    if recipe.name not in RECIPES or name not in RECIPES:
        return recipe
    values = {field.name: getattr(recipe, field.name) for field in fields(Recipe)}
    base = RECIPES[recipe.name]
    changes = {key: value for key, value in values.items() if value != getattr(base, key)}
    return replace(RECIPES[name], **changes)


def resolve_plan(
    recipe: Recipe, shape: tuple[int, ...], modality: str, device_count: int = 1
) -> Plan:
    """Resolve `recipe` for a training split.

    Args:
        recipe: The recipe.
        shape: The shape of the training images, (N, *spatial, channels).
        modality: A key of `augmentation.MODALITIES`.
        device_count: The number of devices that divide each batch.

    Raises:
        InputError: If the batch size is not a multiple of `device_count`.
    """
    check_choice("modality", modality, MODALITIES)
    sample_count, *spatial_shape, _ = shape
    batch_size, learning_rate = recipe.batch_size, recipe.learning_rate
    if batch_size is None:
        memory_limit = max(MAX_BATCH_POSITIONS // math.prod(spatial_shape), 16)
        # Fixed costs dominate a step on tiny images, so a batch of them is twice as large.
        is_tiny = math.prod(spatial_shape) < 256 and sample_count >= 1000
        lower_bound = recipe.min_batch_size * (2 if is_tiny else 1)
        upper_bound = min(max(1.2 * sample_count**0.5, lower_bound), 256, memory_limit)
        batch_size = min(2 ** int(math.log2(upper_bound)), sample_count)
        learning_rate *= (batch_size / 256) ** 0.5
    if sample_count < device_count or (recipe.batch_size or 0) % device_count:
        raise InputError(
            f"`batch_size` must be a multiple of the {device_count} devices. "
            f"Received: batch_size={batch_size}"
        )
    batch_size = max(min(batch_size, sample_count) // device_count, 1) * device_count
    return Plan(
        recipe=recipe,
        epochs=recipe.epochs or _derive_epochs(recipe, sample_count, spatial_shape),
        batch_size=batch_size,
        steps_per_epoch=sample_count // batch_size,
        learning_rate=learning_rate,
        augmentation=_resolve_augmentation(recipe, modality, shape),
    )


def _derive_epochs(recipe: Recipe, sample_count: int, spatial_shape: list[int]) -> int:
    max_epochs = recipe.max_epochs // (3 if len(spatial_shape) == 3 else 1)
    max_epochs = round(max_epochs * min(max(spatial_shape) / 28, 1))
    return max(min(round(recipe.budget / (90_000 * sample_count) ** 0.5), max_epochs), 1)


def _resolve_augmentation(recipe: Recipe, modality: str, shape: tuple[int, ...]) -> Augmentation:
    """Return the recipe's augmentation without the flips that the modality does not allow."""
    is_strong = recipe.strong_augmentation
    if is_strong is None:
        is_strong = len(shape) == 4 and shape[0] <= MAX_SMALL_DATASET
    allowed = strengthen_augmentation(modality) if is_strong else MODALITIES[modality]
    if recipe.backbone_size and min(shape[1:-1]) >= MIN_REDUCTION * recipe.backbone_size:
        allowed = replace(allowed, nearest=True)
    requested = recipe.augmentation or allowed
    if allowed.any_orientation:
        return requested
    mirror = allowed.mirror and (requested.mirror or requested.any_orientation)
    return replace(requested, any_orientation=False, mirror=mirror)
