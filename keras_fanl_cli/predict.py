"""Classify image files, and refer the uncertain ones for human review."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from keras_fanl_cli.arguments import add_setting, get_settings
from keras_fanl_cli.backend import initialize_backend
from keras_fanl_runtime.errors import ConversionError, InputError

if TYPE_CHECKING:
    from keras_fanl_runtime.file_prediction import Classifier


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run directory, an exported .onnx file, or pathmnist or pneumoniamnist",
    )
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="image files, directories or manifests"
    )
    parser.add_argument("--out", metavar="FILE.csv", type=Path, help="default: standard output")
    parser.add_argument(
        "--details",
        action="store_true",
        help="add the membership, non-membership, hesitation and prediction set",
    )
    parser.add_argument(
        "--by-group", action="store_true", help="write one row for each patient or slide"
    )
    add_setting(parser, "--group-by", metavar="REGEX", help="extracts the group from a file's path")
    add_setting(parser, "--group-column", metavar="NAME", help="a manifest's column of groups")
    add_setting(parser, "--path-column", metavar="NAME", help="a manifest's column of paths")
    add_setting(parser, "--image-directory", metavar="DIR", help="where a manifest's images are")


def main(arguments: Namespace) -> int:
    from keras_fanl_runtime.file_prediction import write_predictions
    from keras_fanl_runtime.filesystem import check_suffix
    from keras_fanl_runtime.outputs import write_output

    settings = get_settings(arguments)
    if not arguments.by_group and settings.keys() & {"group_by", "group_column"}:
        raise InputError("--group-by and --group-column need --by-group.")
    with ExitStack() as stack:
        out = sys.stdout
        if arguments.out:
            check_suffix(arguments.out, ".csv")
            temporary = stack.enter_context(write_output(arguments.out))
            out = stack.enter_context(
                temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            )
        classifier = _load_classifier(arguments.run, arguments.backend)
        summary = write_predictions(
            classifier,
            arguments.inputs,
            out,
            details=arguments.details,
            by_group=arguments.by_group,
            on_error=_print_message,
            on_skip=lambda file: _print_message(f"Skipped {file.path}: {file.reason}"),
            **settings,
        )
        if not summary.predicted_count:
            raise InputError("No image could be read, so no output was written.")
    has_referral = classifier.spec.calibration is not None
    referred = f", {summary.referred_count:,} referred" if has_referral else ""
    _print_message(
        f"{summary.predicted_count:,} labelled{referred}, {summary.failed_count:,} unreadable, "
        f"{summary.skipped_count:,} skipped."
    )
    if arguments.by_group:
        referred = f", {summary.referred_group_count:,} referred" if has_referral else ""
        _print_message(f"Groups: {summary.group_count:,} labelled{referred}.")
    if summary.has_drifted:
        _print_message(
            f"These images have drifted from the calibration set: {summary.atypical_count:,} have "
            "an atypical hesitation, where 5% are expected. The threshold's bound may not hold. "
            "Recalibrate with `keras-fanl calibrate RUN DATA`."
        )
    return 1 if summary.failed_count else 0


def _load_classifier(path: str, backend: str | None) -> Classifier:
    """Return a `Predictor`, or the Keras run if `backend` is set or its model has no ONNX form."""
    from keras_fanl_runtime.predictor import Predictor, is_onnx_path

    if backend and is_onnx_path(path):
        raise InputError(f"--backend needs a run directory. Received: the file {path}")
    if not backend:
        try:
            return Predictor(path)
        except ConversionError as error:
            _print_message(f"{error}\nPredicting with Keras instead, which is slower.")
    with initialize_backend(backend):
        import keras_fanl
    return keras_fanl.load(path)


def _print_message(message: object) -> None:
    print(message, file=sys.stderr)
