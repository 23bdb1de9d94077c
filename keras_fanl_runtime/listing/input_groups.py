"""Identify the patient or slide of each unlabelled image."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.annotations import IMAGE_DIRECTORY_NAMES
from keras_fanl_runtime.listing.inputs import Source
from keras_fanl_runtime.listing.layout import Level, Role, get_levels, parse_layout
from keras_fanl_runtime.listing.names import SPLIT_WORDS, normalize_name
from keras_fanl_runtime.listing.patients import (
    PATIENT_IN_PATH,
    Identifiers,
    index_spellings,
    match_patients,
    merge_identifiers,
    normalize_identifiers,
)
from keras_fanl_runtime.listing.rows import Rows, find_groups
from keras_fanl_runtime.spec import ClassifierSpec

NO_GROUPS_HINT = (
    "Set `group_by` (--group-by), or list the files in a manifest with a patient column."
)


class ListedGroup(NamedTuple):
    """A file's group according to its path or its manifest.

    Attributes:
        name: The identifier as the user wrote it, or `None`.
        is_patient: Whether it overrides the DICOM header. Otherwise it may be that of a study or
            a slide, and the header links the groups of one patient.
    """

    name: str | None
    is_patient: bool


def list_groups(
    sources: Sequence[Source], spec: ClassifierSpec, group_by: str | None, group_column: str | None
) -> dict[str, ListedGroup]:
    """Return the group of each file of `sources`.

    The first rule that applies decides: `group_by` or `group_column`, the run's own settings, a
    manifest's column with a name such as `patient_id`, a path with a part such as `patient017`,
    and a directory level whose names are neither classes nor splits.

    Raises:
        InputError: If `group_by` or `group_column` does not apply to the inputs.
    """
    if "none" in (group_by, group_column):
        raise InputError(
            "`by_group` needs groups. Received: 'none' as `group_by` or `group_column`"
        )
    if group_column and not any(source.rows for source in sources):
        raise InputError(
            f"`group_column` needs a manifest. Received: group_column={group_column!r}"
        )
    groups: dict[str, ListedGroup] = {}
    # Inputs such as `scans/*` are the levels of one tree.
    merged = [source for source in sources if source.rows]
    if others := [source for source in sources if not source.rows]:
        roots = (
            os.path.abspath(x.path if os.path.isdir(x.path) else Path(x.path).parent)
            for x in others
        )
        merged.append(Source(os.path.commonpath(roots), [path for x in others for path in x.paths]))
    for source in merged:
        names, is_patient = _find_names(source, spec, group_by, group_column)
        groups |= {
            path: ListedGroup(name, is_patient)
            for path, name in zip(source.paths, names, strict=True)
        }
    return groups


def resolve_groups(listed: Sequence[ListedGroup], patient_ids: Identifiers) -> Identifiers:
    """Combine the `listed` groups with each file's DICOM PatientID, and name the results.

    A PatientID is replaced with a number, because outputs must not contain it.

    Raises:
        InputError: If no file has a group.
    """
    names, headers = (
        normalize_identifiers([x.name for x in listed]),
        normalize_identifiers(patient_ids),
    )
    numbers = {
        header: f"dicom patient {n}"
        for n, header in enumerate(dict.fromkeys(filter(None, headers)), 1)
    }
    # One PatientID for several listed groups and for all files is probably a placeholder.
    can_link = len(numbers) > 1
    aliases = [
        numbers[header] if header and (not name or (can_link and not group.is_patient)) else None
        for header, name, group in zip(headers, names, listed, strict=True)
    ]
    if any(aliases):
        names = merge_identifiers(names, aliases)
    if not any(names):
        raise InputError(f"No patient or slide was found in the inputs. {NO_GROUPS_HINT}")
    spellings = index_spellings(group.name for group in listed)
    return [name and spellings.get(name, name) for name in names]


def _find_names(
    source: Source, spec: ClassifierSpec, group_by: str | None, group_column: str | None
) -> tuple[Identifiers, bool]:
    """Return each file's identifier, and whether they are those of patients."""
    paths, rows = list(map(os.path.abspath, source.paths)), source.rows
    root = Path(os.path.abspath(source.path))
    root = root.parent if rows else root
    if group_by:
        return _match_paths(paths, group_by, [root, *root.parents]), True
    if rows and group_column:
        return _read_columns(rows, group_column) or ([], True)
    if pattern := spec.grouping.get("group_by"):
        with suppress(InputError):
            return _match_paths(paths, pattern, [root, root.parent]), True
    if rows:
        column = spec.grouping.get("group_column")
        if result := _read_columns(
            rows, column if column and rows.table.find_column(column) else None
        ):
            return result
    # The root's own name counts, because it can be one patient's directory.
    matches = [PATIENT_IN_PATH.findall(os.path.relpath(path, root.parent)) for path in paths]
    if all(matches):
        return [found[-1] for found in matches], True
    if rows:
        return rows.directories, False
    return _find_directory_names(paths, root, spec)


def _match_paths(paths: list[str], pattern: str, roots: list[Path]) -> Identifiers:
    """Match `pattern` against the paths relative to the first of `roots` for which it succeeds."""
    for root in roots[:-1]:
        with suppress(InputError):
            return match_patients(paths, pattern, str(root))
    return match_patients(paths, pattern, str(roots[-1]))


def _read_columns(rows: Rows, group_column: str | None) -> tuple[Identifiers, bool] | None:
    columns = [column for column in rows.table.columns if column is not rows.path_column]
    if not (groups := find_groups(rows.table, columns, group_column)):
        return None
    spellings = index_spellings(cell for column in groups.columns for cell in column.cells)
    return [name and spellings.get(name, name) for name in groups.identifiers], groups.are_patients


def _find_directory_names(
    paths: list[str], root: Path, spec: ClassifierSpec
) -> tuple[Identifiers, bool]:
    """Return each file's directory at the level that identifies groups, if there is one."""
    directories = [
        Path(path if os.path.isdir(path) else os.path.dirname(path)).relative_to(root).parts
        for path in paths
    ]
    levels = get_levels(list(dict.fromkeys(directories)))
    indices = _find_layout_indices(spec.grouping.get("layout"), len(levels))
    is_patient = bool(indices)
    if not indices:
        excluded = {*map(normalize_name, spec.class_names), *SPLIT_WORDS, *IMAGE_DIRECTORY_NAMES}
        candidates = [level for level in levels if _can_identify_groups(level, excluded)]
        candidates.sort(
            key=lambda x: (not x.has_patient_names, len(x.names) == 1, not x.has_identifiers)
        )
        indices = [level.index for level in candidates[:1]]
    names = (
        "/".join(parts[index] for index in indices if index < len(parts)) for parts in directories
    )
    return [name or None for name in names], is_patient


def _find_layout_indices(layout: str | None, depth: int) -> list[int]:
    """Return the patient levels of the training `layout`, of which new data may lack some."""
    roles = parse_layout(layout) if layout else []
    for absent in (), (Role.SPLIT,), (Role.CLASS,), (Role.SPLIT, Role.CLASS):
        if len(remaining := [role for role in roles if role not in absent]) == depth:
            return [index for index, role in enumerate(remaining) if role is Role.PATIENT]
    return []


def _can_identify_groups(level: Level, excluded_names: set[str]) -> bool:
    return not (
        level.names <= excluded_names
        or level.has_outcomes
        or level.is_packaging
        or level.is_acquisition
    )
