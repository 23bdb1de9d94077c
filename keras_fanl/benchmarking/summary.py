"""Build a benchmark's tables and plot from `runs.csv`."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from keras_fanl import report
from keras_fanl.benchmarking.records import Row, read_records
from keras_fanl.benchmarking.significance import Difference, compute_differences, estimate_mean
from keras_fanl.benchmarking.trial import PER_CLASS_METRICS
from keras_fanl.benchmarking.variants import REFERENCE, VARIANTS
from keras_fanl.report.tables import Table, format_number
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.outputs import check_replaceable, write_output, write_output_text

OUTPUT_FILES = ("tables.md", "tables.tex", "differences.png")
SCORE_TITLES = {
    "auc": "AUC",
    "macro_f1": "Macro F1",
    "ece": "ECE",
    "error_auroc": "Errors by max-softmax, AUROC",
    "hesitation_auroc": "Errors by hesitation, AUROC",
}
COST_COLUMNS = {  # column: (title, format specification)
    "parameters": ("Parameters", ",.0f"),
    "multiply_adds": ("Multiply-adds", ",.0f"),
    "latency_ms": ("Latency, ms", ".2f"),
}


@dataclass(frozen=True)
class Summary:
    """The results of a benchmark.

    Attributes:
        runs: The rows of `runs.csv` by variant. The first variant is the reference.
    """

    runs: dict[str, list[Row]]

    @property
    def reference(self) -> str:
        """The variant with which the others are compared."""
        return next(iter(self.runs))

    @cached_property
    def accuracies(self) -> dict[str, dict[int, float]]:
        """Each variant's accuracy by seed, in percent."""
        return {
            name: {int(row["seed"]): 100 * row["accuracy"] for row in rows}
            for name, rows in self.runs.items()
        }

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """Each variant's accuracy minus the reference's, in percentage points."""
        return compute_differences(self.accuracies, self.reference)

    def get_column(self, column: str) -> dict[str, np.ndarray]:
        """Return each variant's values in one `column` of `runs.csv`."""
        return {name: np.array([row[column] for row in rows]) for name, rows in self.runs.items()}

    def tables(self) -> dict[str, Table]:
        """Return the tables by title. A score is formatted as mean ± std (95% interval)."""
        return {
            "Accuracy": self._build_accuracy_table(),
            "Other scores": self._build_score_table(),
            "Cost": self._build_cost_table(),
            **{
                f"{metric.capitalize()} by class": self._build_class_table(metric)
                for metric in PER_CLASS_METRICS
            },
        }

    def plot(self) -> Figure:
        """Plot each variant's difference from the reference, with its interval."""
        intervals = {name: (d.mean, d.low, d.high) for name, d in self.differences.items()}
        return report.differences(intervals, self.reference)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `tables.md`, `tables.tex` and, for two or more variants, `differences.png`.

        Args:
            folder: The output directory.

        Raises:
            InputError: If one of those files exists and is not an unmodified earlier output.
        """
        markdown_path, latex_path, plot_path = (Path(folder, name) for name in OUTPUT_FILES)
        check_replaceable(markdown_path, latex_path, plot_path)
        tables = self.tables().items()
        markdown = (f"## {title}\n\n{format_markdown(table)}\n" for title, table in tables)
        latex = (f"% {title}\n{format_latex(table)}\n" for title, table in tables)
        write_output_text(markdown_path, "\n".join(markdown))
        write_output_text(latex_path, "\n".join(latex))
        if self.differences:
            with write_output(plot_path) as temporary:
                self.plot().savefig(temporary, dpi=200)

    def _build_accuracy_table(self) -> Table:
        split = self.runs[self.reference][0]["split"]
        header = [
            "Variant",
            "Seeds",
            f"Accuracy on {split}, %",
            f"Difference from {self.reference}",
        ]
        table = [[*header, "p, t-test", "p, Dunnett", "p, paired"]]
        for name, values in self.get_column("accuracy").items():
            comparison = [""] * 4
            if difference := self.differences.get(name):
                p_values = difference.paper_p, difference.corrected_p, difference.paired_p
                comparison = [
                    format_difference(difference.mean, difference.low, difference.high),
                    *map(format_p_value, p_values),
                ]
            accuracy = format_mean(100 * values, ".2f", maximum=100)
            table.append([name, str(len(values)), accuracy, *comparison])
        return table

    def _build_score_table(self) -> Table:
        columns = [self.get_column(column) for column in SCORE_TITLES]
        rows = (
            [name, *(format_mean(column[name], ".3f", maximum=1) for column in columns)]
            for name in self.runs
        )
        return [["Variant", *SCORE_TITLES.values()], *rows]

    def _build_cost_table(self) -> Table:
        table = [["Variant", *(title for title, _ in COST_COLUMNS.values())]]
        for name in self.runs:
            cells = (
                format_number(self.get_column(column)[name].mean(), specification)
                for column, (_, specification) in COST_COLUMNS.items()
            )
            table.append([name, *cells])
        return table

    def _build_class_table(self, metric: str) -> Table:
        table, prefix = [["Class", *self.runs]], f"{metric}: "
        for column in self.runs[self.reference][0]:
            if column.startswith(prefix):
                means = (values.mean() for values in self.get_column(column).values())
                table.append(
                    [column.removeprefix(prefix), *(format_number(m, ".3f") for m in means)]
                )
        return table


def summarize(path: str | os.PathLike[str]) -> Summary:
    """Summarise the runs of a benchmark.

    Args:
        path: A `runs.csv` file that `benchmark` wrote.

    Returns:
        A summary with the methods `tables`, `plot` and `save`. Its reference variant is `fanl`, or
        the first variant if the file has no `fanl` run.

    Raises:
        InputError: If the file is invalid, has no runs, or has runs on different splits.

    Example:
        ```python
        summarize("runs/compared/runs.csv").save("tables")
        ```
    """
    rows = read_records(Path(path))
    if len(splits := {row["split"] for row in rows}) != 1:
        raise InputError(
            f"{path} must contain runs that were all scored on one split. "
            f"Received: splits={sorted(splits)}"
        )
    names = dict.fromkeys([REFERENCE, *VARIANTS, *(row["variant"] for row in rows)])
    runs = {name: [row for row in rows if row["variant"] == name] for name in names}
    return Summary({name: variant_rows for name, variant_rows in runs.items() if variant_rows})


def format_markdown(table: Table) -> str:
    """Format `table` as Markdown, with any markup in its cells escaped."""
    rows = [[re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell) for cell in row] for row in table]
    return _format_table(rows, "github")


def format_latex(table: Table) -> str:
    """Format `table` as a LaTeX `booktabs` table, with any markup in its cells escaped."""
    # Without `{}`, a row that starts with `[` is the optional argument of the preceding `\\`.
    return _format_table(table, "latex_booktabs").replace("\n [", "\n {}[")


def format_mean(values: np.ndarray, specification: str, maximum: float) -> str:
    """Format scores between 0 and `maximum` as "mean ± std (low to high)", or one as "mean"."""
    mean, std, low, high = estimate_mean(values.tolist(), (0, maximum))
    if np.isnan(std):
        return format_number(mean, specification)
    interval = _format_interval(low, high, specification)
    return f"{mean:{specification}} ± {std:{specification}} ({interval})"


def format_difference(mean: float, low: float, high: float) -> str:
    """Format a difference and its interval as "+mean (+low to +high)"."""
    return f"{mean:+.2f} ({_format_interval(low, high, '+.2f')})"


def format_p_value(value: float) -> str:
    """Format a p-value with two decimals."""
    return "< 0.01" if value < 0.01 else format_number(value, ".2f")


def _format_interval(low: float, high: float, specification: str) -> str:
    if np.isnan(low):
        return "too few to estimate"
    return f"{low:{specification}} to {high:{specification}}"


def _format_table(table: Table, table_format: str) -> str:
    header, *body = ([" ".join(cell.split()) for cell in row] for row in table)
    return tabulate(body, header, table_format, disable_numparse=True)
