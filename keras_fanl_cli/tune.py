"""Tune FANL's hyperparameters with KerasTuner, and write the best as a configuration file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from keras_fanl_cli.arguments import (
    add_backbone_options,
    add_setting,
    add_training_arguments,
    get_settings,
)

OPTIONS = ("trials", "minutes", "tuner", "epochs", "images", "top", "repeats", "config", "devices")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options of `keras-fanl tune` to `parser`."""
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="output directory; an existing search is resumed",
    )
    parser.add_argument(
        "--trials",
        metavar="N",
        type=int,
        help="maximum number of trials (default: 20, or no limit with --minutes)",
    )
    parser.add_argument("--minutes", metavar="N", type=float, help="time limit for starting trials")
    parser.add_argument(
        "--tuner",
        choices=("bayesian", "random", "hyperband"),
        default="bayesian",
        help="search algorithm (default: bayesian)",
    )
    parser.add_argument(
        "--epochs", metavar="N", type=int, help="epochs per trial (default: a quarter of a run)"
    )
    parser.add_argument(
        "--images", metavar="N", type=int, help="train on a random subset of N images"
    )
    parser.add_argument(
        "--top", metavar="N", type=int, default=3, help="best trials to retrain (default: 3)"
    )
    parser.add_argument(
        "--repeats", metavar="N", type=int, default=3, help="seeds per retrained trial (default: 3)"
    )
    add_setting(parser, "--seed", metavar="N", type=int, help="random seed (default: 0)")
    add_backbone_options(parser)
    add_training_arguments(parser)


def main(arguments: Namespace) -> None:
    """Run the search and print its summary."""
    from keras_fanl import tune

    options = {name: getattr(arguments, name) for name in OPTIONS}
    if result := tune(arguments.data, arguments.out, **options, **get_settings(arguments)):
        print(result.format_summary())
        best_path = arguments.out / "best.toml"
        print(f"Train the best configuration with: keras-fanl train --config {best_path}")
