"""Command-line arguments that several commands share."""

import csv
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import Any

SETTING_PREFIX = "setting_"
DATA_HELP = "an image directory, a CSV or Excel manifest, an .npz file, digits, or a MedMNIST name"
# The metavar and help text of each option. An option without a metavar is a flag.
READING_OPTIONS = {
    "layout": ("ROLES", "the role of each directory level, as in patient/class or class/*/patient"),
    "label_column": ("NAME", "the label column, or several indicator columns joined by commas"),
    "path_column": ("NAME", "the column of paths or identifiers, or a template: {case}/{id}.png"),
    "group_column": ("NAME", "the patient column, or none"),
    "split_column": ("NAME", "the split column, or none"),
    "image_directory": ("DIRECTORY", "the directory that contains a manifest's images"),
    "group_by": ("REGEX", "extracts the patient from a file's path; none splits by image"),
    "class_order": ("A,B,C", "all class names in label order, lowest grade first"),
    "volumes": (None, "read each directory of DICOM slices as one volume"),
}


def add_run_argument(parser: ArgumentParser) -> None:
    """Add the positional `RUN` argument to `parser`."""
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run directory, or a pretrained model: pathmnist, pneumoniamnist",
    )


def add_setting(parser: Any, flag: str, name: str = "", **options: Any) -> None:
    """Add an option that overrides a configuration field only when it is given.

    Args:
        parser: An argument parser or an argument group.
        flag: The option, such as `"--batch-size"`.
        name: The field that the option sets. Defaults to `flag` in snake case.
        **options: Further arguments of `ArgumentParser.add_argument`.
    """
    name = name or flag.removeprefix("--").replace("-", "_")
    parser.add_argument(flag, dest=SETTING_PREFIX + name, default=SUPPRESS, **options)


def get_settings(arguments: Namespace) -> dict[str, Any]:
    """Return the values of the given `add_setting` options, by field name."""
    return {
        key.removeprefix(SETTING_PREFIX): value
        for key, value in vars(arguments).items()
        if key.startswith(SETTING_PREFIX)
    }


def add_reading_options(parser: ArgumentParser) -> None:
    """Add the options that override how a directory or a manifest is interpreted."""
    group = parser.add_argument_group("reading (default: detected; check with `inspect`)")
    for name, (metavar, description) in READING_OPTIONS.items():
        options: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        if name == "class_order":
            options["type"] = _parse_names
        add_setting(group, f"--{name.replace('_', '-')}", help=description, **options)


def get_reading_settings(arguments: Namespace) -> dict[str, Any]:
    """Return the given `add_reading_options` options, as fields of `datasets.Reading`."""
    return {key: value for key, value in get_settings(arguments).items() if key in READING_OPTIONS}


def add_dataset_options(parser: ArgumentParser) -> None:
    """Add the reading options, and those that determine a training dataset's shape and splits."""
    add_option = partial(add_setting, parser.add_argument_group("data"))
    add_option(
        "--modality",
        metavar="NAME",
        type=str.lower,
        help="selects the augmentation policy: histology, cytology, microscopy, dermoscopy, "
        "endoscopy, fundus, oct, ultrasound, xray, ct, mri, lesion, generic or none",
    )
    add_option("--image-size", metavar="N[xN]", type=_parse_sizes, help="default: from the data")
    add_option("--split-seed", metavar="N", type=int, help="seed of generated splits (default: 0)")
    add_option(
        "--task",
        choices=("ordinal", "multi-class", "multi-label"),
        help="ordinal: the classes are grades (default: inferred from the labels)",
    )

    add_reading_options(parser)


def add_training_arguments(parser: ArgumentParser) -> None:
    """Add `DATA` and the options of every command that trains to `parser`."""
    parser.add_argument("data", metavar="DATA", nargs="?", help=DATA_HELP)
    add_dataset_options(parser)
    group = parser.add_argument_group("training")
    add_option = partial(add_setting, group)
    group.add_argument("--config", metavar="FILE.toml", type=Path, help="such as RUN/config.toml")
    add_option("--recipe", metavar="NAME", type=str.lower, help="default, best, finetune or paper")
    add_option("--batch-size", metavar="N", type=int, help="default: from the recipe and the data")
    add_option("--learning-rate", metavar="X", type=float, help="default: from the recipe")
    add_option(
        "--balance",
        choices=("sampling", "loss", "none"),
        help="class imbalance correction (default: from the recipe)",
    )
    add_option("--precision", choices=("float32", "mixed_bfloat16"), help="default: float32")
    group.add_argument("--devices", metavar="gpu:N", help="or cpu:N (default: every GPU)")


def add_backbone_options(parser: Any) -> None:
    """Add `--backbone` and `--weights` to an argument parser or group."""
    add_setting(
        parser,
        "--backbone",
        metavar="NAME",
        help="auto (the default): pretrained for 2D images of 64 px and more; none: FANL-CNN; or "
        "a network, such as ResNet50, timm/resnet18.a1_in1k, facebook/dinov2-small or a directory",
    )
    weights_help = "the backbone's weights, or random (default: pretrained)"
    add_setting(parser, "--weights", metavar="FILE", help=weights_help)


def parse_fraction(text: str) -> float:
    """Parse a fraction that is written as `0.1` or as `10%`.

    Raises:
        ArgumentTypeError: If the value is not strictly between 0 and 1.
    """
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 < value < 1:
        raise ArgumentTypeError(
            f"expected a fraction between 0 and 1, such as 0.1 or 10%. Received: {text}"
        )
    return value


def _parse_names(text: str) -> tuple[str, ...]:
    """Parse one CSV row, in which a name that contains a comma is quoted."""
    return tuple(next(csv.reader([text], skipinitialspace=True)))


def _parse_sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.lower().replace(",", "x").split("x")))
    except ValueError:
        raise ArgumentTypeError(f"expected a size such as 64 or 64x96. Received: {text}") from None
