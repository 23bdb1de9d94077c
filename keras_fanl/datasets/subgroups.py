"""Partition samples by a column of their manifest."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from natsort import natsorted

from keras_fanl.datasets.samples import Provenance
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.names import normalize_name, parse_number

MAX_NUMERIC_VALUES = 20  # A numeric column with more values is divided at its quartiles.
MAX_SUBGROUPS = 100
MISSING, OTHER = "(missing)", "(other)"
MISSING_CELLS = ("", "na", "n/a", "nan", "null", "#n/a")


def find_subgroups(
    provenance: Provenance | None, files: Sequence[str], column_name: str
) -> dict[str, np.ndarray]:
    """Return the indices into `files` of each subgroup that a manifest column defines.

    Args:
        provenance: The provenance of the dataset.
        files: The paths of some of its samples.
        column_name: The name of the column. A file whose rows differ in it gets their values
            joined by "; ".

    Raises:
        InputError: If the dataset has no manifest, or the manifest has no such column.
    """
    if provenance is None or provenance.manifest is None:
        raise InputError(
            "`by` names a manifest column, so the data must be a CSV file or a workbook. "
            f"`keras-fanl inspect DATA --out FILE.csv` writes one. Received: by={column_name!r}"
        )
    column, values = provenance.manifest.get_column(column_name, "by"), defaultdict(set)
    for path, cell in zip(provenance.manifest_paths, column.cells, strict=True):
        if normalize_name(cell) not in MISSING_CELLS:
            values[path].add(cell)
    return partition_cells(["; ".join(natsorted(values[file])) for file in files])


def partition_cells(cells: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the indices of each distinct value, or of each quartile of a continuous column.

    Letter case is ignored. Blank cells are `MISSING`, and the rarest of too many values `OTHER`.
    """
    cells = [cell.strip() for cell in cells]
    numbers = {cell: parse_number(cell) for cell in cells if cell}
    if len(numbers) > MAX_NUMERIC_VALUES and None not in numbers.values():
        subgroups = _partition_numbers(cells, np.array([numbers.get(x) for x in cells], float))
    else:
        subgroups = _partition_names(cells)
    subgroups[MISSING] = [index for index, cell in enumerate(cells) if not cell]
    return {name: np.array(indices) for name, indices in subgroups.items() if indices}


def _partition_numbers(cells: Sequence[str], numbers: np.ndarray) -> dict[str, list[int]]:
    quartiles = np.searchsorted(np.nanquantile(numbers, [0.25, 0.5, 0.75]), numbers)
    subgroups = {}
    for quartile in np.unique(quartiles[~np.isnan(numbers)]):
        indices = np.flatnonzero((quartiles == quartile) & ~np.isnan(numbers))
        low, high = (cells[indices[find(numbers[indices])]] for find in (np.argmin, np.argmax))
        subgroups[low if low == high else f"{low} to {high}"] = indices.tolist()
    return subgroups


def _partition_names(cells: Sequence[str]) -> dict[str, list[int]]:
    spellings: dict[str, str] = {}
    names = [spellings.setdefault(normalize_name(cell), cell) for cell in cells]
    frequent = dict(Counter(filter(None, names)).most_common(MAX_SUBGROUPS))
    subgroups: dict[str, list[int]] = {
        name: [] for name in [*natsorted(frequent, str.casefold), OTHER]
    }
    for index, name in enumerate(names):
        if name:
            subgroups[name if name in frequent else OTHER].append(index)
    return subgroups
