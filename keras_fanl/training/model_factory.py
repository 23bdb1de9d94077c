"""Build the network that a configuration describes, and plan its training."""

import logging
import math

import keras

from keras_fanl.datasets import Dataset
from keras_fanl.datasets.summary import format_dataset_summary, iter_dataset_warnings
from keras_fanl.graph.rewriting import call_inline
from keras_fanl.models.backbone_classifier import build_backbone_classifier, convert_channels
from keras_fanl.models.fanl_cnn import FANLCNN, MATCHED_WIDTHS, WIDTHS
from keras_fanl.runs.run import Run, load
from keras_fanl.training.config import Config
from keras_fanl.training.distribution import Devices
from keras_fanl.training.recipes import MAX_SMALL_DATASET, Plan, resolve_plan
from keras_fanl_runtime.errors import InputError

logger = logging.getLogger("keras_fanl")


def build_network(config: Config, dataset: Dataset) -> keras.Model:
    """Return a float32 network from images in [−1, 1] to logits, initialized from `config.seed`.

    Raises:
        InputError: If the model rejects the dataset's shape or an argument in `config.model`.
    """
    keras.utils.set_random_seed(config.seed)
    if config.from_run:
        return _build_from_run(load(config.from_run), dataset)
    input_shape, class_count = dataset.input_shape, len(dataset.class_names)
    attention = None if config.attention in ("none", "matched") else config.attention
    arguments = config.model
    if attention == "fanl":
        arguments = {"normalize": config.recipe.normalize_fanl, **arguments}
    try:
        if config.has_backbone:
            recipe, is_random = config.recipe, config.weights == "random"
            return build_backbone_classifier(
                config.open_backbone(),
                input_shape,
                class_count,
                attention,
                side=_resolve_backbone_size(config, dataset),
                trainable_stages=None if is_random else recipe.trainable_stages,
                pool_all_stages=recipe.refit_head,
                **arguments,
            )
        widths = config.recipe.widths
        if config.attention == "matched":
            triples = zip(widths, MATCHED_WIDTHS, WIDTHS, strict=False)
            widths = tuple(round(width * matched / default) for width, matched, default in triples)
        return FANLCNN(
            input_shape, class_count, attention, widths=widths, dtype="float32", **arguments
        )
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        if not config.model:
            raise
        raise InputError(f"Invalid model arguments: {error} Received: {config.model}") from error


def plan_training(config: Config, dataset: Dataset, device_count: int = 1) -> Plan:
    """Resolve the recipe of `config` for `dataset`, which must pass `check_split_sizes`."""
    check_split_sizes(dataset)
    shape = dataset.split("train").images.shape
    return resolve_plan(config.recipe, shape, resolve_modality(config, dataset), device_count)


def check_split_sizes(dataset: Dataset) -> None:
    """Raise `InputError` if the `train` or the `val` split has fewer than 2 samples."""
    for split in "train", "val":
        if (sample_count := len(dataset.split(split).labels)) < 2:
            raise InputError(
                f"{dataset.name} needs at least 2 {split} images. Received: {sample_count}"
            )


def log_training_plan(config: Config, dataset: Dataset, devices: Devices) -> None:
    """Log the dataset's summary and warnings, and the training plan."""
    plan = plan_training(config, dataset, devices.count)
    logger.info(format_dataset_summary(dataset))
    for warning in iter_dataset_warnings(dataset):
        logger.warning(warning)
    if (config.modality or dataset.modality) is None:
        logger.warning(
            "The modality of %s is unknown, so augmentation uses no flips. "
            "Set --modality (histology, xray, ...) for a more accurate model.",
            dataset.name,
        )
    for warning in devices.iter_warnings():
        logger.warning(warning)
    logger.info(
        "Training %s for %d epochs of batch %d with %s augmentation; %s in %s on %s.",
        config.backbone if config.has_backbone else config.from_run or "FANL-CNN",
        plan.epochs,
        plan.batch_size,
        resolve_modality(config, dataset),
        keras.backend.backend(),
        config.precision,
        devices.format_name(),
    )


def resolve_modality(config: Config, dataset: Dataset) -> str:
    """Return the configured modality, or else the dataset's, or else `"generic"`."""
    return config.modality or dataset.modality or "generic"


def _resolve_backbone_size(config: Config, dataset: Dataset) -> int | None:
    """Return the recipe's size, unless `image_size` is set. Only small datasets are enlarged."""
    side = config.recipe.backbone_size
    if config.image_size or side is None:
        return None
    if len(dataset.split("train").labels) <= MAX_SMALL_DATASET:
        return side
    return min(side, math.isqrt(math.prod(dataset.input_shape[:-1])))


def _build_from_run(run: Run, dataset: Dataset) -> keras.Model:
    """Return the network of `run`, with a new output layer unless the classes are the same."""
    if run.record["plan"] is None:
        raise InputError(
            "`from_run` must be a run that `train` made. Fine-tune `Run.network` of a run from "
            f"`create_run` in your own code. Received: from_run='{run.path}'"
        )
    if run.input_shape[:-1] != dataset.input_shape[:-1]:
        raise InputError(
            f"`from_run` {run.path} expects inputs of shape {run.input_shape}. "
            f"Received: {dataset.name} with shape {dataset.input_shape}"
        )
    output_layer = run.model.get_layer("logits")
    feature_extractor = keras.Model(run.model.get_layer("unit_range").output, output_layer.input)
    inputs = keras.Input(dataset.input_shape, name="images")
    features = call_inline(feature_extractor, convert_channels(inputs, run.input_shape[-1]))
    if run.class_names != list(dataset.class_names):
        output_layer = keras.layers.Dense(len(dataset.class_names), dtype="float32", name="logits")
    return keras.Model(inputs, output_layer(features))
