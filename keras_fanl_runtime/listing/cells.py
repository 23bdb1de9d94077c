"""Columns of text cells, and the conventions that spreadsheets apply to them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.names import format_examples, normalize_name, parse_number, tokenize
from keras_fanl_runtime.tasks import MISSING_LABEL

FORMULA = re.compile(r"'*\s*[=+\-@]")
SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|N/D|N/B|[^\W\d][\w/]*[!?]|#+)|Err:\d{3}")
INDICATOR_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "x", "present"), 1),
    **dict.fromkeys(("false", "no", "n", "absent"), 0),
    **dict.fromkeys(
        ("", "u", "uncertain", "unknown", "?", "nan", "na", "n/a", "null"), MISSING_LABEL
    ),
}


def escape_cell(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if FORMULA.match(text) and parse_number(text) is None else text


def format_cell(value: str | float | bool) -> str:
    """Return the CSV cell of an output: escaped text, `true` or `false`, or a number."""
    if isinstance(value, str):
        return escape_cell(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value).lower()


def unescape_cell(text: str) -> str:
    """Invert `escape_cell`."""
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def parse_indicator(cell: str) -> int | None:
    """Return 1, 0 or `MISSING_LABEL` for a cell such as `1.0`, `no` or `-1`, and else `None`."""
    number = parse_number(cell)
    return int(number) if number in (1, 0, MISSING_LABEL) else INDICATOR_WORDS.get(cell.lower())


def get_column_key(name: str) -> str:
    """Return `name` without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize_name(name))


@dataclass(eq=False)
class Column:
    """A column's name, and the text of its cell in each row."""

    name: str
    cells: Sequence[str]

    @cached_property
    def key(self) -> str:
        """The name, as `get_column_key` returns it."""
        return get_column_key(self.name)

    @cached_property
    def words(self) -> frozenset[str]:
        """The lower-case words of the name."""
        return frozenset(tokenize(self.name))

    @cached_property
    def value_counts(self) -> Counter[str]:
        """The number of rows with each value, without empty cells."""
        return Counter(filter(None, self.cells))

    @property
    def examples(self) -> str:
        """The first distinct values, for messages."""
        return format_examples(self.value_counts)

    def get_fraction(self, predicate: Callable[[str], object]) -> float:
        """Return the fraction of the non-empty cells that satisfy `predicate`."""
        match_count = sum(count for value, count in self.value_counts.items() if predicate(value))
        return match_count / max(self.value_counts.total(), 1)

    def determines_column(self, other: Column) -> bool:
        """Return whether each value of this column occurs with a single value of `other`."""
        return len(set(zip(self.cells, other.cells, strict=True))) == len(set(self.cells))


@dataclass(frozen=True)
class Table:
    """The data rows of a manifest.

    Attributes:
        path: The file.
        columns: The columns, in order.
        locations: Each row's position in the file, such as `line 7`.
    """

    path: Path
    columns: list[Column]
    locations: list[str]

    def find_column(self, name: str) -> Column | None:
        """Return the column called `name`, ignoring case and punctuation if none is exactly so."""
        matches = [column for column in self.columns if column.name == name]
        key = get_column_key(name)
        matches = matches or [column for column in self.columns if key and column.key == key]
        if len(matches) > 1:
            raise InputError(f"{self.path} has {len(matches)} columns called '{name}'.")
        return next(iter(matches), None)

    def get_column(self, name: str, argument: str) -> Column:
        """Return the column called `name`, which is the value of the option `argument`."""
        if column := self.find_column(name):
            return column
        names = ", ".join(column.name for column in self.columns)
        raise InputError(
            f"`{argument}` must name a column of {self.path}: {names}. "
            f"Received: {argument}={name!r}"
        )

    def select_rows(self, indices: Sequence[int]) -> Table:
        """Return a table of the rows at `indices`."""
        columns = [Column(c.name, [c.cells[index] for index in indices]) for c in self.columns]
        return Table(self.path, columns, [self.locations[index] for index in indices])

    def make_error(self, row: int, message: str) -> InputError:
        """Return an error that names the file and the position of the row at index `row`."""
        return InputError(f"{self.path}, {self.locations[row]}: {message}")

    def check_cells(self, column: Column, is_invalid: Callable[[str], object], cause: str) -> None:
        """Raise `InputError` with `cause` at the first cell of `column` that `is_invalid`."""
        if invalid := set(filter(is_invalid, set(column.cells))):
            rows = [row for row, cell in enumerate(column.cells) if cell in invalid]
            raise self.make_error(
                rows[0],
                f"{cause}. Received: {column.name}='{column.cells[rows[0]]}' "
                f"({len(rows):,} of {len(column.cells):,} rows)",
            )

    def check_spreadsheet_errors(self, column: Column) -> None:
        """Raise `InputError` if `column` holds an error value such as `#N/A`."""
        self.check_cells(column, SPREADSHEET_ERROR.fullmatch, "the cell is a spreadsheet error")
