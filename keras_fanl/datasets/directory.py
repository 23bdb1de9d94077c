"""List the images of a directory tree, with their classes, splits and patients."""

import os
from pathlib import Path

import numpy as np

from keras_fanl.datasets.classes import encode_labels
from keras_fanl.datasets.dataset import Reading
from keras_fanl.datasets.listing import HeaderPolicy, Listing
from keras_fanl.datasets.samples import Provenance
from keras_fanl_runtime.discovery import SkippedFile, iter_image_files
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.annotations import drop_annotations
from keras_fanl_runtime.listing.layout import (
    STUDY_PREFIX,
    Level,
    Levels,
    Role,
    get_levels,
    infer_roles,
    parse_layout,
    simplify_levels,
)
from keras_fanl_runtime.listing.names import format_examples, parse_split
from keras_fanl_runtime.listing.rows import is_manifest


def list_directory(directory: Path, reading: Reading, task: str | None = None) -> Listing:
    """List the labelled images under `directory`.

    Args:
        directory: The root of the tree.
        reading: `layout` overrides the inferred role of each directory level.
        task: The requested task, which affects the class order.

    Raises:
        InputError: If there is no labelled image, or the layout is ambiguous.
    """
    skipped: list[SkippedFile] = []
    all_paths = list(iter_image_files(str(directory), skipped.append, reading.reads_volumes))
    paths, annotations = drop_annotations(all_paths)
    skipped += annotations
    if not paths:
        raise InputError(
            f"{directory} contains no image. Expected one subdirectory for each class."
        )
    file_levels, levels, roles = _resolve_layout(directory, paths, reading, skipped)

    class_depth = max(index for index, role in enumerate(roles) if role is Role.CLASS) + 1
    rows = []
    for path, names in zip(paths, file_levels, strict=True):
        if len(names) >= class_depth:
            rows.append((path, names))
        elif _is_unlabelled_position(names, roles):
            skipped.append(SkippedFile(path, "in no class directory"))
        else:
            raise InputError(
                f"{path} is above the level of the classes, so its label is unknown. Move it, "
                "or set `layout` (--layout) to the role of each directory level."
            )
    if file_levels.count(()) > len(rows):
        raise InputError(
            f"Most images of {directory} are in no class directory, so their labels are unknown. "
            "Pass a manifest as DATA, or set `layout` (--layout)."
        )

    def select_names(*selected_roles: Role) -> list[str]:
        indices = [index for index, role in enumerate(roles) if role in selected_roles]
        return ["/".join(names[i] for i in indices if i < len(names)) for _, names in rows]

    class_names = [STUDY_PREFIX.sub("", name) for name in select_names(Role.CLASS)]
    labels, classes = encode_labels(class_names, reading.class_order, task)
    paths = [path for path, _ in rows]
    padded_roles = roles + [Role.IGNORED] * (len(levels) - len(roles))
    return Listing(
        paths=paths,
        labels=labels,
        class_names=classes,
        splits=_parse_splits(select_names(Role.SPLIT), paths) if Role.SPLIT in roles else None,
        patients=[name or None for name in select_names(Role.PATIENT, Role.GROUP)],
        header_policy=HeaderPolicy.MERGE if Role.GROUP in roles else HeaderPolicy.FALLBACK,
        provenance=Provenance(
            roles={
                f"level {level.index + 1} ({level.examples})": role.value
                for level, role in zip(levels, padded_roles, strict=True)
            },
            skipped=skipped,
        ),
    )


def _resolve_layout(
    directory: Path, paths: list[str], reading: Reading, skipped: list[SkippedFile]
) -> tuple[list[Levels], list[Level], list[Role]]:
    """Return the directory names of each path, the levels that they form, and their roles."""
    prefix = os.path.join(directory, "")
    parts = [tuple(path.removeprefix(prefix).split(os.sep)) for path in paths]
    alternatives = [[names[:-1] for names in parts]]
    if reading.reads_volumes:  # A volume's own directory may name its class or its patient.
        pairs = zip(paths, parts, strict=True)
        alternatives.insert(
            0, [names if os.path.isdir(path) else names[:-1] for path, names in pairs]
        )
    if reading.layout:
        levels = get_levels(list(dict.fromkeys(alternatives[0])))
        stated_roles = parse_layout(reading.layout)
        if len(stated_roles) > len(levels):
            raise InputError(
                f"`layout` has more levels than {directory}.{_describe_levels(levels)}\n"
                f"Received: layout={reading.layout!r}"
            )
        return alternatives[0], levels, stated_roles

    for file_levels in alternatives:
        simplified = {names: simplify_levels(names) for names in dict.fromkeys(file_levels)}
        levels = get_levels(list(dict.fromkeys(simplified.values())))
        try:
            roles = infer_roles(levels)
        except InputError as error:
            raise InputError(f"{directory}: {error}") from error
        if roles is not None:
            return [simplified[names] for names in file_levels], levels, roles
    # `layout` counts every level, so the message describes them all.
    levels = get_levels(list(dict.fromkeys(alternatives[0])))
    tables = [file.path for file in skipped if is_manifest(file.path)]
    hint = f"\nIf the labels are in a table, pass that as DATA: {format_examples(tables)}"
    raise InputError(
        f"{directory}: the directory names do not determine the classes and patients."
        f"{_describe_levels(levels)}\nSet `layout` (--layout) to the role of each level, as in "
        "class/patient, patient/class or */class, where * is a level to ignore."
        f"{hint if tables else ''}"
    )


def _is_unlabelled_position(names: Levels, roles: list[Role]) -> bool:
    """Return whether a file is at the root or directly in a split, as unlabelled tests are."""
    return not names or roles[len(names) - 1] is Role.SPLIT


def _parse_splits(names: list[str], paths: list[str]) -> np.ndarray:
    splits = {name: parse_split(name) for name in set(names)}
    for name, path in zip(names, paths, strict=True):
        if splits[name] is None:
            raise InputError(f"{path}: the split must be train, val or test. Received: '{name}'")
    return np.array([splits[name] for name in names])


def _describe_levels(levels: list[Level]) -> str:
    return "".join(
        f"\n  level {level.index + 1}: {len(level.names):,} names ({level.examples})"
        for level in levels
    )
