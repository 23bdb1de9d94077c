"""Export a run to ONNX, SavedModel or LiteRT, and verify the result against the run."""

from argparse import ArgumentParser, Namespace

from keras_fanl_cli.arguments import add_run_argument
from keras_fanl_runtime.run_layout import EXPORT_FILES


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--format", choices=EXPORT_FILES, default="onnx", help="default: onnx")
    parser.add_argument(
        "--out", metavar="PATH", help="the output file or directory (default: in RUN)"
    )


def main(arguments: Namespace) -> None:
    from keras_fanl import export

    path = export(arguments.run, arguments.format, arguments.out)
    print(f"Wrote {path}. Its outputs match the run's.")
