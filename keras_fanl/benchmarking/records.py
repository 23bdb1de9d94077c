"""Read and write `runs.csv`, which has one row for each finished run."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.outputs import write_output

type Row = dict[str, Any]
TEXT_COLUMNS = ("variant", "split", "backend")
REQUIRED_COLUMNS = (
    *("variant", "seed", "split", "accuracy", "auc", "macro_f1", "ece", "error_auroc"),
    *("hesitation_auroc", "parameters", "multiply_adds", "latency_ms", "seconds"),
)


def read_records(path: Path) -> list[Row]:
    """Return the rows of the file at `path`, with floats in all columns but `TEXT_COLUMNS`.

    Raises:
        InputError: If a column is missing, a value is invalid or a run occurs twice.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file)
            header = reader.fieldnames or ()
            if missing := [column for column in REQUIRED_COLUMNS if column not in header]:
                raise ValueError(f"its comma-separated header lacks {', '.join(missing)}")
            rows = [_parse_row(row) for row in reader if any(row.values())]
    except (ValueError, TypeError, csv.Error) as error:
        raise InputError(f"{path} is not a valid `benchmark` results file: {error}") from error
    if len({(row["variant"], row["seed"]) for row in rows}) < len(rows):
        raise InputError(f"{path} has two rows with the same `variant` and `seed`.")
    return rows


def write_records(path: Path, rows: Sequence[Row]) -> None:
    """Write `rows` to `path`, with the columns of the first row and six significant digits."""
    with (
        write_output(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _format_cell(value) for key, value in row.items()} for row in rows)


def _parse_row(cells: dict[str, str]) -> Row:
    return {key: cell if key in TEXT_COLUMNS else float(cell) for key, cell in cells.items()}


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return str(int(value)) if float(value).is_integer() else f"{value:.6g}"
