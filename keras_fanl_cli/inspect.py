"""Show how a dataset is read, without training."""

import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from keras_fanl_cli.arguments import DATA_HELP, add_dataset_options, get_settings


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `keras-fanl inspect` to `parser`."""
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--out",
        metavar="FILE.csv",
        type=Path,
        help="write each sample's file, label, split and group as a manifest",
    )
    add_dataset_options(parser)
    # No tensor is computed, and Keras imports in about half the time with JAX as with TensorFlow.
    if "keras" not in sys.modules and "KERAS_BACKEND" not in os.environ and find_spec("jax"):
        parser.set_defaults(backend="jax")


def main(arguments: Namespace) -> None:
    """Print the dataset's summary, and write its samples to `--out`."""
    from keras_fanl import datasets
    from keras_fanl.datasets.export import write_manifest
    from keras_fanl.datasets.summary import format_sample_summary, iter_dataset_warnings
    from keras_fanl_runtime.filesystem import check_suffix
    from keras_fanl_runtime.outputs import check_replaceable, write_output

    if arguments.out:
        check_suffix(arguments.out, ".csv")
        check_replaceable(arguments.out)
    settings = get_settings(arguments)
    task = settings.pop("task", None)
    table = datasets.inspect(arguments.data, task, datasets.Reading(**settings))
    print(format_sample_summary(table))
    for message in iter_dataset_warnings(table):
        logging.getLogger("keras_fanl").warning(message)
    if arguments.out:
        with write_output(arguments.out) as temporary:
            write_manifest(table, temporary)
        print(f"Wrote {len(table.labels):,} samples to {arguments.out}")
