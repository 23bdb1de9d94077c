"""Compare FANL with other attention layers, or with its ablations, over several seeds."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from keras_fanl_cli.arguments import add_setting, add_training_arguments, get_settings

MAX_SEED_RANGE = 1000


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options of `keras-fanl benchmark` to `parser`."""
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="output directory; finished runs in it are not repeated",
    )
    parser.add_argument(
        "--variants",
        "--study",
        metavar="NAME,...",
        type=lambda text: text.lower().replace(",", " ").split(),
        default=SUPPRESS,
        help="studies (comparison, ablations, controls, normalization, all) or variants (fanl, "
        "fanl-normalized, cnn, se, cbam, eca, ca, matched, ...); default: comparison",
    )
    parser.add_argument(
        "--seeds", metavar="N,...", type=_parse_seeds, default=SUPPRESS, help="default: 1001-1005"
    )
    parser.add_argument(
        "--split", choices=("test", "val"), default="test", help="split to score (default: test)"
    )
    parser.add_argument(
        "--predictions",
        action="store_true",
        help="write each run's probabilities in the format of medmnist.Evaluator",
    )
    add_setting(
        parser, "--epochs", metavar="N", type=int, help="default: derived from the dataset's size"
    )
    add_training_arguments(parser)


def main(arguments: Namespace) -> None:
    """Run the benchmark and print its accuracy table."""
    from keras_fanl.benchmarking import benchmark
    from keras_fanl.benchmarking.summary import format_markdown

    names = "variants", "seeds", "split", "predictions", "config", "devices"
    options = {name: vars(arguments)[name] for name in names if name in arguments}
    summary = benchmark(arguments.data, arguments.out, **options, **get_settings(arguments))
    print(format_markdown(summary.tables()["Accuracy"]))
    print(f"Wrote the runs and all tables to {arguments.out}.")


def _parse_seeds(text: str) -> list[int]:
    error = ArgumentTypeError(
        f"expected seeds such as 1,2,3 or ranges such as 1-5, of at most {MAX_SEED_RANGE} seeds. "
        f"Received: {text!r}"
    )
    seeds: list[int] = []
    for part in text.split(","):
        first, separator, last = part.partition("-")
        try:
            seed_range = range(int(first), int(last if separator else first) + 1)
        except ValueError:
            raise error from None
        if not 0 < seed_range.stop - seed_range.start <= MAX_SEED_RANGE:
            raise error
        seeds += seed_range
    return seeds
