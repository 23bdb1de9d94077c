"""Read the header and the data rows of a CSV file or an Excel workbook."""

import csv
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from keras_fanl_runtime.decoding import SUFFIXES as IMAGE_SUFFIXES
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.cells import Column, Table, unescape_cell

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
SEPARATORS = "\t;,|"  # In order of precedence, for lines that contain several
MAX_TITLE_ROWS = 50
SAMPLE_LINE_COUNT = 200

type Row = tuple[str, list[str]]  # A location and the cells
type CellPredicate = Callable[[str], bool]


def read_table(path: Path, is_path_header: CellPredicate, is_image: CellPredicate) -> Table:
    """Read a manifest as text, without titles, empty rows and repeated headers.

    The sheets of a workbook that list images are concatenated, with a further column `sheet`.

    Args:
        path: A UTF-8 text file or a workbook.
        is_path_header: Whether a cell is a name for the column of images.
        is_image: Whether a cell identifies an existing image.

    Raises:
        InputError: If the file is unreadable, malformed or empty.
    """
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        sheets = _read_workbook(path)
    else:
        sheets = {"": _read_text(path)}
    sheets = {name: rows for name, rows in sheets.items() if rows}
    if len(sheets) > 1:
        sheets = {
            name: rows
            for name, rows in sheets.items()
            if any(any(map(is_image, cells)) for _, cells in rows[:MAX_TITLE_ROWS])
        }
    tables = {
        name: _make_table(path, rows, is_path_header, is_image) for name, rows in sheets.items()
    }
    if not any(table.locations for table in tables.values()):
        raise InputError(f"{path} lists no image.")
    return _concatenate_sheets(path, tables) if len(tables) > 1 else tables.popitem()[1]


def _read_text(path: Path) -> list[Row]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
        if any("\0" in line for line in lines[:2]):
            raise UnicodeError
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    separator = _find_separator([line for line in lines[:SAMPLE_LINE_COUNT] if line.strip()])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            rows.append((f"line {reader.line_num}", cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    if len(rows) < len(lines):
        _check_quotes(path, rows, separator)
    return list(_clean_rows(rows))


def _find_separator(lines: list[str]) -> str:
    """Return the separator that divides the most lines into the same number of cells."""

    def score_separator(separator: str) -> tuple[int, int]:
        rows = (next(csv.reader([line[:10_000]], delimiter=separator)) for line in lines)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        return widths.total(), max(widths.values(), default=0)

    separator = max(SEPARATORS, key=score_separator)
    if score_separator(separator)[0] > len(lines) / 2:
        return separator
    # Lines such as `1.png benign`, as opposed to a single column of paths with spaces
    has_inner_suffix = (
        any(word.lower().endswith(IMAGE_SUFFIXES) for word in line.split()[:-1]) for line in lines
    )
    return " " if sum(has_inner_suffix) >= len(lines) / 2 else separator


def _check_quotes(path: Path, rows: list[Row], separator: str) -> None:
    """Reject a multi-line cell that contains what appears to be a whole row."""
    width = Counter(len(cells) for _, cells in rows if any(cells)).most_common(1)
    for location, cells in rows:
        inner_lines = (line for cell in cells for line in cell.split("\n")[1:])
        if any(line.count(separator) >= width[0][0] - 1 for line in inner_lines):
            raise InputError(
                f"{path}, {location}: an unclosed quotation mark joins several rows into one cell."
            )


def _read_workbook(path: Path) -> dict[str, list[Row]]:
    iter_sheets = _iter_xls_sheets if path.suffix.lower() == ".xls" else _iter_xlsx_sheets
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions.
            for name, values in iter_sheets(path):
                rows = (
                    (f"sheet '{name}', row {number}", list(map(_format_value, row)))
                    for number, row in enumerate(values, 1)
                )
                sheets[name] = list(_clean_rows(rows))
    except Exception as error:  # The readers raise ZIP, XML, key and type errors.
        raise InputError(f"{path} is not a readable workbook: {error}") from error
    return sheets


def _iter_xlsx_sheets(path: Path) -> Iterator[tuple[str, Iterable[Any]]]:
    import openpyxl

    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some programs store a range that omits rows.
                yield sheet.title, sheet.iter_rows(values_only=True)


def _iter_xls_sheets(path: Path) -> Iterator[tuple[str, Iterable[Any]]]:
    import xlrd

    def get_value(cell: Any) -> Any:
        is_error = cell.ctype == xlrd.XL_CELL_ERROR
        return xlrd.error_text_from_code[cell.value] if is_error else cell.value

    for sheet in xlrd.open_workbook(path).sheets():
        if sheet.visibility == 0:
            yield sheet.name, (map(get_value, row) for row in sheet.get_rows())


def _format_value(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value)


def _clean_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Strip each cell, and drop empty rows."""
    for location, cells in rows:
        stripped = [unescape_cell(cell.strip()) for cell in cells]
        if any(stripped):
            yield location, stripped


def _make_table(
    path: Path, rows: list[Row], is_path_header: CellPredicate, is_image: CellPredicate
) -> Table:
    header_index, first_index = _find_header(rows[: MAX_TITLE_ROWS + 1], is_path_header, is_image)
    if header_index is None:
        header = [f"column {number}" for number in range(1, len(rows[first_index][1]) + 1)]
    else:
        header = rows[header_index][1]
    data = [(location, cells) for location, cells in rows[first_index:] if cells != header]
    for location, cells in data:
        if any(cells[len(header) :]) and path.suffix.lower() in TEXT_SUFFIXES:
            raise InputError(f"{path}, {location}: the row has more cells than the header.")
    cell_columns = itertools.zip_longest(header, *(cells for _, cells in data), fillvalue="")
    columns = [Column(name, cells) for name, *cells in cell_columns if name or any(cells)]
    return Table(path, columns, [location for location, _ in data])


def _find_header(
    rows: list[Row], is_path_header: CellPredicate, is_image: CellPredicate
) -> tuple[int | None, int]:
    """Return the index of the header, if there is one, and that of the first data row."""
    cells = [[cell for cell in row if cell] for _, row in rows]
    width = Counter(map(len, cells)).most_common(1)[0][0]
    full_rows = [index for index, row in enumerate(cells) if len(row) >= min(width, 2)]

    def find_row(predicate: CellPredicate) -> int | None:
        return next((index for index in full_rows if any(map(predicate, cells[index]))), None)

    named = [index for index in full_rows if any(map(is_path_header, cells[index]))]
    image_row = find_row(lambda cell: cell.lower().endswith(IMAGE_SUFFIXES))
    if image_row is None and named != full_rows[:1]:  # This can search the image directory.
        image_row = find_row(is_image)
    if image_row is None:
        first, *others = (_get_digit_pattern(rows[index][1]) for index in full_rows)
        if not named and any(first) and others[:1] == [first]:
            return None, full_rows[0]
        header_index = (named or full_rows)[0]
        return header_index, header_index + 1

    preceding = [index for index in full_rows if index < image_row]
    if not preceding:
        return None, image_row
    # Rows whose images are missing can precede `image_row`. Unlike a header, they resemble it.
    pattern = _get_digit_pattern(rows[image_row][1])
    distinct = [index for index in preceding if _get_digit_pattern(rows[index][1]) != pattern]
    candidates = [index for index in named if index < image_row] or distinct or preceding[:1]

    def score_header(index: int) -> tuple[int, bool, int]:
        # A title such as `File:,labels` precedes the header, and has no more cells than it.
        return len(cells[index]), not any(_get_digit_pattern(cells[index])), index

    header = cells[max(candidates, key=score_header)]
    return cells.index(header), cells.index(header) + 1


def _get_digit_pattern(cells: list[str]) -> list[bool]:
    return [any(map(str.isdigit, cell)) for cell in cells]


def _concatenate_sheets(path: Path, tables: dict[str, Table]) -> Table:
    headers = {tuple(column.key for column in table.columns) for table in tables.values()}
    if len(headers) > 1:
        raise InputError(
            f"{path} lists images on sheets with different columns: {', '.join(tables)}. "
            "Hide all sheets but one, or save it as a CSV file."
        )
    columns = [
        Column(parts[0].name, [cell for part in parts for cell in part.cells])
        for parts in zip(*(table.columns for table in tables.values()), strict=True)
    ]
    columns.append(Column("sheet", [name for name in tables for _ in tables[name].locations]))
    locations = [location for table in tables.values() for location in table.locations]
    return Table(path, columns, locations)
