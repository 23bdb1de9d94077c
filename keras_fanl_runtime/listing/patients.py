"""Extract, normalise and merge patient identifiers."""

import os
import re
from collections.abc import Iterable, Sequence

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.names import normalize_name
from keras_fanl_runtime.listing.splits import link_groups

type Identifiers = list[str | None]
PATIENT_IN_PATH = re.compile(r"(?<![a-z])((?:patient|subject)[-_ ]?\d+|sub-\d+)", re.IGNORECASE)


def match_patients(paths: Sequence[str], pattern: str, root: str) -> Identifiers:
    """Return the first group of `pattern`, or its whole match, in each path relative to `root`.

    Raises:
        InputError: If `pattern` is invalid or does not match every path.
    """
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"`group_by` must be a regular expression: {error}. Received: group_by={pattern!r}"
        ) from error
    patients: Identifiers = []
    for path in paths:
        if not (match := regex.search(_get_relative_path(path, root))):
            raise InputError(f"`group_by` does not match {path}. Received: group_by={pattern!r}")
        patients.append(match[min(regex.groups, 1)])
    return patients


def find_patients_in_paths(paths: Sequence[str], root: str) -> Identifiers | None:
    """Return identifiers such as `patient017` if every path under `root` contains one."""
    patients: Identifiers = []
    for path in paths:
        if not (matches := PATIENT_IN_PATH.findall(_get_relative_path(path, root))):
            return None
        patients.append(matches[-1])
    return patients if len(set(patients)) > 1 else None


def normalize_identifiers(identifiers: Sequence[str | None]) -> Identifiers:
    """Normalise each identifier, and replace an empty one with `None`."""
    return [normalize_name(identifier or "") or None for identifier in identifiers]


def index_spellings(identifiers: Iterable[str | None]) -> dict[str, str]:
    """Map each normalised identifier to its first spelling."""
    return {normalize_name(name): name for name in reversed(list(identifiers)) if name}


def merge_identifiers(primary: Identifiers, secondary: Identifiers) -> Identifiers:
    """Give samples that either list links one identifier, from `primary` where possible."""
    components = link_groups(primary, secondary).tolist()
    names: dict[int, str] = {}
    for identifiers in primary, secondary:
        pairs = zip(components, identifiers, strict=True)
        for component, identifier in sorted((index, name) for index, name in pairs if name):
            names.setdefault(component, identifier)
    return [names.get(component) for component in components]


def _get_relative_path(path: str, root: str) -> str:
    prefix = os.path.join(root, "")
    relative = path.removeprefix(prefix) if path.startswith(prefix) else os.path.relpath(path, root)
    return relative.replace(os.sep, "/")
