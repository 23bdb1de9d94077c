"""Parse the command line, dispatch to a command, and report errors."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from keras_fanl_cli import (
    backend,
    benchmark,
    calibrate,
    evaluate,
    explain,
    export,
    inspect,
    predict,
    train,
    tune,
)
from keras_fanl_runtime.errors import InputError

COMMANDS = (inspect, train, evaluate, predict, explain, calibrate, export, tune, benchmark)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a caller of `main` may replace."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="keras-fanl",
        description="Train image classifiers that refer uncertain cases for human review.",
        epilog="A research tool, not a medical device.",
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument(
            "--backend",
            choices=backend.CPU_BACKENDS,
            help="run the Keras model on this backend (default: ONNX Runtime on the CPU)"
            if module is predict
            else "default: KERAS_BACKEND, or else the fastest installed backend",
        )
        subparser.set_defaults(command=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # Windows would encode a pipe as cp1252.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = build_parser().parse_args(argv)
    logger = logging.getLogger("keras_fanl")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Lets temporary files be removed.
    try:
        if arguments.command is not predict.main:  # It loads a backend only if it needs one.
            with backend.initialize_backend(arguments.backend):
                if "devices" in arguments:
                    from keras_fanl.training.distribution import select_devices

                    arguments.devices = select_devices(arguments.devices)
        return arguments.command(arguments) or 0
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError, FloatingPointError) as error:
        print(f"keras-fanl: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nkeras-fanl: interrupted.", file=sys.stderr)
        return 130
