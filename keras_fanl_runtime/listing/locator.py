"""Find the file that a manifest's path or image identifier denotes."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path

from keras_fanl_runtime.discovery import iter_image_files
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.annotations import (
    IMAGE_DIRECTORY_NAMES,
    drop_annotations,
    remove_image_suffix,
)
from keras_fanl_runtime.listing.names import normalize_name, parse_split, tokenize

MAX_STRIPPED_LEVELS = 12
MAX_SCORED_PATHS = 16

type Lookup = Callable[[str], list[str]]  # From a cell to the paths that it may denote


class ImageLocator:
    """Resolves cells against the directory of a manifest, or against `image_directory`.

    Raises:
        InputError: If `image_directory` does not exist.
    """

    def __init__(self, manifest_path: Path, image_directory: str | None) -> None:
        self.manifest_path = manifest_path
        self.is_explicit = image_directory is not None
        self.root = str(manifest_path.absolute().parent / (image_directory or ""))
        if not os.path.isdir(self.root):
            raise InputError(
                "`image_directory` must be an existing directory. "
                f"Received: image_directory={image_directory!r}"
            )
        self._indices: dict[tuple[int, bool], dict[str, list[str]]] = {}
        self._matches: dict[tuple[str, bool], list[str]] = {}
        self._paths_by_level: dict[str, dict[str, list[str]]] = {}

    def is_image(self, cell: str) -> bool:
        """Return whether `cell` is the path or the identifier of an image."""
        return bool(cell) and (os.path.isfile(self.join_path(cell)) or bool(self.search(cell)))

    def is_sample_directory(self, path: str) -> bool:
        """Return whether `path` is a directory other than the root and its ancestors, like `.`."""
        return os.path.isdir(path) and not Path(self.root).resolve().is_relative_to(
            Path(path).resolve()
        )

    def join_path(self, cell: str, stripped_levels: int = 0) -> str:
        """Return `cell` as a path below the root, without its first `stripped_levels` parts."""
        if stripped_levels:
            return os.path.join(self.root, *_split_path(cell)[stripped_levels:])
        path = os.path.join(self.root, cell)
        if "\\" in cell and not os.path.exists(path):
            path = os.path.join(self.root, cell.replace("\\", "/"))
        return path

    def search(self, cell: str, directories: bool = False) -> list[str]:
        """Return the images, or their `directories`, whose paths end in `cell`.

        Letter case, the suffix, and leading zeros that a spreadsheet removed are ignored, unless
        a path matches without that.
        """
        if (cell, directories) not in self._matches:
            self._matches[cell, directories] = self._search_index(_split_path(cell), directories)
        return self._matches[cell, directories]

    def make_direct_lookup(self, samples: Sequence[str], directories: bool = False) -> Lookup:
        """Return the lookup that reads cells as paths, without searching.

        Paths often begin with the dataset's own name or with a directory of another machine. All
        cells lose the same number of leading parts: the fewest that locate the most `samples`.
        """
        exists = self.is_sample_directory if directories else os.path.isfile
        depth = min(max(len(_split_path(cell)) for cell in samples), MAX_STRIPPED_LEVELS)
        stripped_levels = max(
            range(max(depth, 1)),
            key=lambda count: len(set(filter(exists, (self.join_path(c, count) for c in samples)))),
        )

        def look_up_path(cell: str) -> list[str]:
            path = self.join_path(cell, stripped_levels)
            return [path] if cell and exists(path) else []

        return look_up_path

    def narrow_matches(self, cell: str, paths: list[str], row_cells: Collection[str]) -> list[str]:
        """Return those `paths` of `cell` whose directories best match the row and the manifest."""
        names = set(map(normalize_name, row_cells))
        split = parse_split(self.manifest_path.stem)
        if len(paths) > MAX_SCORED_PATHS:  # As for a `1.png` in every patient's directory
            if cell not in self._paths_by_level:
                self._paths_by_level[cell] = defaultdict(list)
                for path in paths:
                    for level in self._get_levels(path):
                        self._paths_by_level[cell][level].append(path)
            groups = (self._paths_by_level[cell].get(name, []) for name in sorted(names))
            selected = [
                path for group in groups if len(group) <= MAX_SCORED_PATHS for path in group
            ]
            paths = list(dict.fromkeys(selected)) or paths

        def score_path(path: str) -> tuple[int, bool]:
            levels = self._get_levels(path)
            is_same_split = split is not None and split in map(parse_split, levels)
            return len(names.intersection(levels)), is_same_split

        scores = list(map(score_path, paths))
        best_score = max(scores)
        best = [path for path, score in zip(paths, scores, strict=True) if score == best_score]
        are_copies = all(filecmp.cmp(best[0], path, shallow=False) for path in best[1:])
        return best[:1] if are_copies else best

    def _get_levels(self, path: str) -> list[str]:
        return list(map(normalize_name, path.removeprefix(self.root).split(os.sep)[:-1]))

    def _search_index(self, parts: list[str], directories: bool) -> list[str]:
        if not parts:
            return []
        if (key := (len(parts), directories)) not in self._indices:
            self._indices[key] = defaultdict(list)
            for path in self._directory_paths if directories else self._image_paths:
                self._indices[key][_get_search_key(path.split(os.sep)[-len(parts) :])].append(path)
        matches = self._indices[key].get(_get_search_key(parts), [])
        ending = os.sep + os.sep.join(parts)
        return (
            [path for path in matches if path.endswith(ending)]
            or [path for path in matches if remove_image_suffix(path).endswith(ending)]
            or matches
        )

    @cached_property
    def _image_paths(self) -> list[str]:
        paths = list(iter_image_files(self.root))
        if not paths and not self.is_explicit:  # As for `labels/train.csv` beside `images/`
            for sibling in sorted(Path(self.root).parent.iterdir()):
                words = set(tokenize(sibling.name))
                if sibling.is_dir() and words & (IMAGE_DIRECTORY_NAMES - {"data"} | {"input"}):
                    paths += iter_image_files(str(sibling))
        return drop_annotations(paths)[0]

    @cached_property
    def _directory_paths(self) -> list[str]:
        directories: dict[str, None] = {}
        for path in self._image_paths:
            while (path := os.path.dirname(path)) not in directories and len(path) > len(self.root):
                directories[path] = None
        return list(directories)


def _split_path(cell: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", cell) if part not in ("", ".")]


def _get_search_key(parts: list[str]) -> str:
    stem = remove_image_suffix(parts[-1])
    if match := re.fullmatch(r"0*(\d+)(\.0)?", stem):
        stem = match[1]
    return normalize_name("/".join([*parts[:-1], stem]))
