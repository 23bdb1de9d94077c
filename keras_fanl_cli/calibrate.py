"""Fit the referral threshold to a target, or to labelled data from a new site."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from keras_fanl_cli.arguments import (
    add_reading_options,
    add_run_argument,
    get_reading_settings,
    parse_fraction,
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add_run_argument(parser)
    add(
        "data",
        metavar="DATA",
        nargs="?",
        help="calibration data (default: the run's validation split)",
    )
    add_target = parser.add_mutually_exclusive_group().add_argument
    add_target(
        "--refer",
        metavar="FRACTION",
        type=parse_fraction,
        help="fraction of images to refer (default: 10%%)",
    )
    add_target(
        "--max-error",
        metavar="RATE",
        type=parse_fraction,
        help="maximum error rate of accepted images; with several findings, any wrong one counts",
    )
    add_target(
        "--sensitivity",
        metavar="CLASS=FRACTION",
        type=_parse_class_fraction,
        help="minimum fraction of CLASS that is correct or referred, such as pneumonia=99%%",
    )
    add(
        "--coverage",
        metavar="FRACTION",
        type=parse_fraction,
        default=0.95,
        help="coverage of the prediction sets (default: 95%%)",
    )
    add("--split", choices=("train", "val", "test"), help="default: val, or DATA's only split")
    add("--images", metavar="N", type=int, help="calibrate on a random subset of N images")
    add("--seed", metavar="N", type=int, default=0, help="random seed for --images")
    add("--out", metavar="DIR", help="output directory for a calibrated copy of RUN")
    add_reading_options(parser)


def main(arguments: Namespace) -> None:
    """Calibrate the run, and print the referral rule and its bound."""
    from keras_fanl import Target, calibrate

    target = Target("refer", arguments.refer) if arguments.refer else None
    if arguments.max_error:
        target = Target("error", arguments.max_error)
    if arguments.sensitivity:
        target = Target("sensitivity", *arguments.sensitivity)
    run = calibrate(
        arguments.run,
        arguments.data,
        target=target,
        coverage=arguments.coverage,
        split=arguments.split,
        images=arguments.images,
        seed=arguments.seed,
        out=arguments.out,
        **get_reading_settings(arguments),
    )
    print(run.calibrations[-1].format_summary())
    print(
        f"Saved in {run.path}. `keras-fanl evaluate` reports referrals and missed errors by class."
    )


def _parse_class_fraction(text: str) -> tuple[float, str]:
    name, _, value = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"expected CLASS=FRACTION. Received: {text!r}")
    return parse_fraction(value), name
