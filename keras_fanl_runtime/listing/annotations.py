"""Tell segmentation masks and other annotations from the images that they describe."""

import os
from collections import defaultdict
from collections.abc import Sequence

from keras_fanl_runtime.decoding import SUFFIXES
from keras_fanl_runtime.discovery import SkippedFile
from keras_fanl_runtime.listing.names import SPLIT_WORDS, tokenize

IMAGE_DIRECTORY_NAMES = frozenset(
    {"image", "images", "img", "imgs", "scans", "pictures", "photos", "files", "data", "frames"}
    | {"png", "pngs", "jpg", "jpgs", "jpeg", "tif", "tiff", "dicom", "dicoms", "dcm", "nifti"}
)
# These directory names always denote annotations.
ANNOTATION_DIRECTORY_WORDS = frozenset(
    {"masks", "annotations", "annotation", "segmentations", "segmentation", "groundtruth"}
    | {"truth", "overlays", "contours", "thumbnails"}
)
# These words mark a file as an annotation if its directory also has files without them.
ANNOTATION_FILE_WORDS = frozenset(
    {"mask", "masks", "segmentation", "annotation", "superpixels", "groundtruth"}
)
# These can also be class names, so they need a corresponding image.
AMBIGUOUS_WORDS = ANNOTATION_FILE_WORDS | frozenset(
    {"seg", "segs", "gt", "label", "labels", "anno", "roi", "rois", "overlay", "contour", "lesion"}
)
REASON = "mask or annotation"


def drop_annotations(paths: Sequence[str]) -> tuple[list[str], list[SkippedFile]]:
    """Return the `paths` that are images, in order, and those that are annotations."""
    names_by_directory = defaultdict(list)
    for path in paths:
        directory, name = os.path.split(path)
        names_by_directory[directory].append(name)
    annotation_directories = _find_annotation_directories(names_by_directory)
    annotations: set[str] = set()
    for directory, names in names_by_directory.items():
        dropped = (
            names if directory in annotation_directories else _find_mask_files(directory, names)
        )
        annotations.update(os.path.join(directory, name) for name in dropped)
    images = [path for path in paths if path not in annotations]
    return images, [SkippedFile(path, REASON) for path in paths if path in annotations]


def remove_image_suffix(name: str) -> str:
    """Return `name` without its suffix if that denotes an image, so that UIDs stay whole."""
    lower = name.lower()
    if not lower.endswith(SUFFIXES):
        return name
    return name[: -len(".nii.gz")] if lower.endswith(".nii.gz") else name.rpartition(".")[0]


def _find_annotation_directories(names_by_directory: dict[str, list[str]]) -> set[str]:
    """Return the keys that are in or below a directory of annotations."""
    # For each directory, the keys below each of its subdirectories.
    tree: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for directory in names_by_directory:
        parent, child = os.path.split(directory)
        while child:
            tree[parent][child].append(directory)
            parent, child = os.path.split(parent)

    def get_stems(directories: list[str]) -> set[str]:
        return {
            remove_image_suffix(name) for key in directories for name in names_by_directory[key]
        }

    annotations: set[str] = set()
    for parent, children in tree.items():
        words = {child: tuple(tokenize(child)) for child in children}
        all_words = set(words.values())
        image_children = [child for child in children if child.lower() in IMAGE_DIRECTORY_NAMES]
        has_images = bool(image_children) or parent in names_by_directory
        image_stems = get_stems([key for child in image_children for key in children[child]])
        matches = []
        for child, tokens in words.items():
            if not tokens or child in image_children or child.lower() in SPLIT_WORDS:
                continue
            is_ambiguous = tokens[-1] in AMBIGUOUS_WORDS - {"lesion"}
            counterparts = {tokens[:-1], (*tokens[:-1], "images")}
            has_counterpart = has_images or not all_words.isdisjoint(counterparts)
            if (
                tokens[-1] in ANNOTATION_DIRECTORY_WORDS
                or tokens == ("gt",)
                or (is_ambiguous and has_counterpart)
                or (image_stems and get_stems(children[child]) <= image_stems)
            ):
                matches.append(child)
        if len(matches) < len(children) or has_images:
            annotations.update(key for child in matches for key in children[child])
    return annotations


def _find_mask_files(directory: str, names: list[str]) -> list[str]:
    """Return the `names` such as `1_mask.png` that annotate another file of `directory`."""
    class_words = set(tokenize(os.path.basename(directory)))
    words = AMBIGUOUS_WORDS - class_words
    tokens = {name: tuple(tokenize(remove_image_suffix(name))) for name in names}
    candidates = [name for name in names if not words.isdisjoint(tokens[name])]
    if not candidates:
        return []
    # A word in every name, as in `lesion_1.png`, does not mark annotations.
    words -= set.intersection(*map(set, tokens.values()))
    stems = {stem for stem in tokens.values() if words.isdisjoint(stem)}
    prefixes = stems | {stem[:-1] for stem in stems if not stem[-1:] or not stem[-1].isdigit()}
    masks = []
    for name in candidates:
        stem = tokens[name]
        position = next((index for index, token in enumerate(stem) if token in words), None)
        if position is None or not stems:
            continue
        has_image = stem[:position] in prefixes if position else stem[1:] in stems
        if has_image or not (words & ANNOTATION_FILE_WORDS).isdisjoint(stem):
            masks.append(name)
    return masks
