"""The settings of a run, and their TOML file."""

import difflib
import inspect
import os
import tomllib
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import keras
import pydantic
import tomli_w

from keras_fanl import datasets
from keras_fanl.augmentation import MODALITIES
from keras_fanl.datasets import Dataset, Reading
from keras_fanl.datasets.sources import Data
from keras_fanl.layers.registry import ATTENTION_LAYERS
from keras_fanl.models.backbones import open_backbone
from keras_fanl.models.backbones.base import Backbone
from keras_fanl.training.recipes import RECIPES, Recipe, adapt_recipe
from keras_fanl_runtime.errors import InputError, check_choice, check_integer
from keras_fanl_runtime.filesystem import write_text

PRECISIONS = ("float32", "mixed_bfloat16")
# Format version 1 saved all of these keys, and trained only the paper's form of FANL.
FORMAT_1_RECIPE_KEYS = {
    *("budget", "max_epochs", "learning_rate", "schedule", "warmup", "muon", "weight_decay"),
    *("decay_all", "clip_norm", "label_smoothing", "balance", "widths", "average_views"),
}
FANL_CNN_ARGUMENTS = ("guidance", "reduction_ratios", "name")
FORMAT_1_RECIPE_VALUES = {
    "name": "0.1.0",
    "normalize_fanl": False,
    "strong_augmentation": False,
    "flip_uncertain": False,
}
MODEL_PREFIX = "model:"  # Precedes the name of a model that was passed as `backbone`

type ConfigSource = Config | str | os.PathLike[str] | None


@dataclass(frozen=True)
class Config:
    """The settings of a run. `train` takes each as a keyword, and writes all to `config.toml`.

    Attributes:
        data: A dataset's name or path.
        seed: The seed of the initial weights, the sample order, augmentation and dropout.
        attention: As in `FANLCNN`, `"none"`, or `"matched"` for the capacity-matched CNN.
        modality: A key of `augmentation.MODALITIES`, which selects label-preserving augmentation.
            Defaults to the dataset's modality, or else to `"generic"`.
        task: Overrides the detected task. Use `"ordinal"` for graded classes.
        precision: `"float32"` or `"mixed_bfloat16"`. The saved model is always float32.
        backbone: `"auto"`, `"none"` for FANL-CNN, or a network to fine-tune: a `keras.applications`
            name, a KerasHub preset, a timm or Transformers repository, or a local directory. As a
            keyword of `train`, it can also be a Keras model.
        weights: The backbone's weights: `"pretrained"`, `"random"` or a file.
        from_run: A run directory or a pretrained model to fine-tune.
        image_size: See `datasets.Reading`, which also defines the fields from here to `volumes`.
        recipe: The training hyperparameters.
        model: Further arguments of `FANLCNN` or of the attention layer, such as `num_clusters`.
        backbone_model: The Keras model that was passed as `backbone`. It is not saved.

    Raises:
        InputError: If a value is invalid, or if the selected model would ignore a setting.
    """

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")

    data: str | None = None
    seed: int = 0
    attention: str = "fanl"
    modality: str | None = None
    task: str | None = None
    precision: str = "float32"
    backbone: str = "auto"
    weights: str = "pretrained"
    from_run: str | None = None
    image_size: tuple[int, ...] | None = None
    group_by: str | None = None
    split_seed: int = 0
    fold: tuple[int, int] | None = None
    label_column: str | None = None
    path_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    image_directory: str | None = None
    layout: str | None = None
    class_order: tuple[str, ...] | None = None
    volumes: bool = False
    recipe: Recipe = RECIPES["default"]
    model: dict[str, Any] = field(default_factory=dict)
    backbone_model: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.backbone is None:
            object.__setattr__(self, "backbone", "none")
        elif isinstance(self.backbone, keras.Model):
            object.__setattr__(self, "backbone_model", self.backbone)
            object.__setattr__(self, "backbone", MODEL_PREFIX + self.backbone.name)
        elif str(self.backbone).lower() in ("auto", "none"):
            object.__setattr__(self, "backbone", self.backbone.lower())
        check_integer("seed", self.seed, minimum=0)
        check_integer("split_seed", self.split_seed, minimum=0)
        check_choice("attention", self.attention, (*ATTENTION_LAYERS, "none", "matched"))
        check_choice("modality", self.modality or "none", MODALITIES)
        check_choice("precision", self.precision, PRECISIONS)
        self._check_model_arguments()
        self._check_model_source()

    def _check_model_arguments(self) -> None:
        accepted = set() if self.has_backbone else set(FANL_CNN_ARGUMENTS)
        if spec := ATTENTION_LAYERS.get(self.attention):
            accepted |= set(inspect.signature(spec.layer_class.__init__).parameters)
        accepted -= {"self", "kwargs"}
        for name in self.model.keys() - accepted:
            known = accepted | {f.name for f in (*fields(Config), *fields(Recipe))}
            suggestions = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean `{suggestions[0]}`?" if suggestions else ""
            raise InputError(
                f"`{name}` is not a field of `Config` or `Recipe`, nor an argument of the model "
                f"with attention={self.attention!r}.{hint} Received: {name}={self.model[name]!r}"
            )

    def _check_model_source(self) -> None:
        if self.has_backbone and self.from_run:
            raise InputError(
                "Expected at most one of `backbone` and `from_run`. "
                f"Received: backbone={self.backbone!r}, from_run={self.from_run!r}"
            )
        if self.has_backbone and self.attention == "matched":
            raise InputError(
                "attention='matched' is a widened FANL-CNN, so `backbone` must be unset. "
                f"Received: backbone={self.backbone!r}"
            )
        if not self.has_backbone and self.weights not in ("pretrained", "random"):
            raise InputError(
                f"A `weights` file requires `backbone`. Received: weights={self.weights!r}"
            )
        if self.from_run and (self.model or self.attention != "fanl"):
            raise InputError(
                "`from_run` fixes the architecture, so `attention` and model arguments must be "
                f"unset. Received: attention={self.attention!r}, model={self.model}"
            )

    @classmethod
    def resolve(cls, source: ConfigSource, **settings: Any) -> Config:
        """Return a configuration with some settings overridden.

        Args:
            source: A configuration, the path of a TOML file, or `None` for the defaults.
            **settings: Fields of `Config` or `Recipe`, or model arguments. `recipe` may be a name.

        Raises:
            InputError: If the file or a setting is invalid.
        """
        base = source or cls()
        recipe_settings: dict[str, Any] = {}
        if not isinstance(base, Config):
            base, recipe_settings = _read_config(Path(base))
        if "recipe" in settings:
            base, recipe_settings = replace(base, recipe=_get_recipe(settings.pop("recipe"))), {}
        recipe_settings |= _pop_fields(settings, Recipe, exclude="name")
        overrides = _pop_fields(settings, cls)
        if "attention" in overrides and overrides["attention"] is None:
            overrides["attention"] = "none"
        overrides["model"] = {**overrides.get("model", base.model), **settings}
        config = replace(base, **overrides)
        recipe = config.recipe
        if not config.from_run:
            recipe = adapt_recipe(recipe, config.has_backbone)
        config = replace(config, recipe=replace(recipe, **recipe_settings))
        # `Reading` normalizes its fields.
        config = replace(config, **_pop_fields(asdict(config.reading), cls))
        # The TOML round trip normalizes types, so that equal settings compare equal.
        parsed = _parse_config(tomllib.loads(config.to_toml()), "Invalid settings")
        return replace(parsed, backbone_model=config.backbone_model)

    @property
    def has_backbone(self) -> bool:
        """Whether `backbone` names a network."""
        return self.backbone not in ("auto", "none")

    def open_backbone(self) -> Backbone:
        """Return the description of `backbone`, or raise `InputError`."""
        if not self.backbone.startswith(MODEL_PREFIX):
            return open_backbone(self.backbone, self.weights)
        if not isinstance(self.backbone_model, keras.Model):
            raise InputError(
                "This configuration's `backbone` was a Keras model, so pass that model to `train` "
                f"again. Received: backbone={self.backbone!r}"
            )
        return open_backbone(self.backbone_model)

    @property
    def reading(self) -> Reading:
        """The fields that control how the data is read."""
        for_backbone = self.has_backbone and self.recipe.backbone_size is not None
        return Reading(**_pop_fields(dict(vars(self)), Reading), for_backbone=for_backbone)

    def load_data(self, data: Data | None, cache: Path | None) -> Dataset:
        """Load `data`, or `self.data` if that is `None`, as `datasets.load` does."""
        if (data := data or self.data) is None:
            raise InputError("`data` is required, as an argument or in `config`. Received: None")
        return datasets.load(data, self.task, self.reading, cache=cache)

    def to_toml(self) -> str:
        """Return the content of a `config.toml` file."""
        return tomli_w.dumps(_to_toml_value(asdict(replace(self, backbone_model=None))))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the configuration to a TOML file."""
        write_text(Path(path), self.to_toml())


def _get_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, str):
        check_choice("recipe", recipe, RECIPES)
        return RECIPES[recipe]
    return recipe


def _pop_fields(settings: dict[str, Any], dataclass_type: Any, exclude: str = "") -> dict[str, Any]:
    names = [f.name for f in fields(dataclass_type) if f.name != exclude]
    return {name: settings.pop(name) for name in names if name in settings}


def _to_toml_value(value: Any) -> Any:
    """Drop `None` entries, and convert paths and NumPy values to built-in types."""
    if isinstance(value, dict):
        return {key: _to_toml_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _read_config(path: Path) -> tuple[Config, dict[str, Any]]:
    """Return the configuration, and the values of a `[recipe]` table that a user wrote."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not a TOML file: {error}") from error
    recipe, recipe_keys = table.get("recipe", "default"), []
    if isinstance(recipe, str):
        table["recipe"] = asdict(_get_recipe(recipe))
    elif isinstance(recipe, dict) and recipe.keys() >= FORMAT_1_RECIPE_KEYS:
        if "name" not in recipe:
            table["recipe"] = FORMAT_1_RECIPE_VALUES | recipe
    elif isinstance(recipe, dict):
        table["recipe"] = asdict(_get_recipe(recipe.get("name", "default"))) | recipe
        recipe_keys = [key for key in recipe if key != "name"]
    config = _parse_config(table, str(path))
    return config, {key: getattr(config.recipe, key) for key in recipe_keys}


def _parse_config(table: dict[str, Any], source_name: str) -> Config:
    try:
        return pydantic.TypeAdapter(Config).validate_python(table)
    except pydantic.ValidationError as error:
        messages = [
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ")
            for item in error.errors()
        ]
        raise InputError(f"{source_name}: {'; '.join(messages)}") from error
