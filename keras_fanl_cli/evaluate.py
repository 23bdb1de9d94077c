"""Evaluate a run, and write report.html, evaluation.json and CSV files of the images."""

import sys
from argparse import ArgumentParser, Namespace

from keras_fanl_cli.arguments import add_reading_options, add_run_argument, get_reading_settings


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add_run_argument(parser)
    add("data", metavar="DATA", nargs="?", help="labelled images (default: the run's dataset)")
    add("--split", choices=("train", "val", "test"), help="default: test")
    add(
        "--by",
        metavar="COLUMN",
        action="append",
        default=[],
        help="also score each value of this manifest column, such as site or sex; repeatable",
    )
    add(
        "--ensemble",
        metavar="RUN",
        nargs="+",
        default=(),
        help="runs to average with RUN, as a baseline",
    )
    add("--foreign", metavar="DATA", help="out-of-distribution images (default: two photographs)")
    add(
        "--quick",
        action="store_true",
        help="skip MC dropout, and corrupted and out-of-distribution images",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--out", metavar="DIR", help="output directory (default: RUN)")
    add_reading_options(parser)


def main(arguments: Namespace) -> None:
    """Evaluate the run, and print the results."""
    import keras_fanl
    from keras_fanl.report.summary import summarize_results
    from keras_fanl.report.tables import build_tables
    from keras_fanl_runtime.filesystem import to_json
    from keras_fanl_runtime.run_layout import PREDICTIONS_FILE, REPORT_FILE

    run = keras_fanl.load(arguments.run)
    results = keras_fanl.evaluate(
        run,
        arguments.data,
        split=arguments.split,
        by=arguments.by,
        ensemble=arguments.ensemble,
        foreign=arguments.foreign,
        quick=arguments.quick,
        out=arguments.out,
        **get_reading_settings(arguments),
    )
    if arguments.json:
        print(to_json(results, ensure_ascii=True), end="")
    else:
        for title, table in build_tables(results).items():
            print(title, _format_table(table), sep="\n", end="\n\n")
        print(*summarize_results(results), sep="\n")
    directory = run.resolve_output_directory(arguments.out)
    print(f"Wrote {directory / REPORT_FILE} and {directory / PREDICTIONS_FILE}", file=sys.stderr)


def _format_table(table: list[list[str]]) -> str:
    from tabulate import tabulate

    alignments = ("left", *["right"] * (len(table[0]) - 1))
    return tabulate(table, "firstrow", disable_numparse=True, colalign=alignments)
