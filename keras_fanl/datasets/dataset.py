"""The dataset container, and the options for reading one."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_fanl.datasets.concatenation import ConcatenatedRows
from keras_fanl.datasets.samples import Provenance, SampleMetadata, SampleTable
from keras_fanl.datasets.splitting import SPLITS, link_groups
from keras_fanl_runtime.arrays import Images, fingerprint_image, iter_chunks, select_rows
from keras_fanl_runtime.errors import InputError, check_choice, check_integer
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.tasks import Task

MAX_CLASSES = 1000
MAX_PIXEL_COUNT = 2**24
MANIFEST_OPTIONS = (
    "label_column",
    "path_column",
    "group_column",
    "split_column",
    "image_directory",
)


class Split(NamedTuple):
    """The samples of one split.

    Attributes:
        images: Raw pixel values of shape (N, *spatial, channels).
        labels: Class indices of shape (N,), or multi-label indicators of shape (N, classes).
    """

    images: Images
    labels: np.ndarray

    def take(self, index: np.ndarray) -> Split:
        """Return the samples at the integer array `index`, like `numpy.take`."""
        return Split(select_rows(self.images, index), self.labels[index])


@dataclass(frozen=True)
class Reading:
    """Options for reading and splitting a dataset.

    Attributes:
        image_size: One size for all spatial axes, or one for each. By default arrays keep
            their size, and files get their median size, at most 128 (64 for volumes).
        group_by: A regular expression that extracts the patient identifier from a file's
            path, or `"none"` to split by image.
        split_seed: The seed of the generated splits.
        fold: `(k, n)` pools all samples and uses the k-th of n folds as the test split.
        modality: `"mri"` standardises the measured values of each file.
        label_column: The manifest's label column, or its indicator columns joined by commas.
        path_column: The manifest's column of paths or image identifiers, or a template of
            columns such as `"{patient}/{image}.png"`.
        group_column: The manifest's patient column, or `"none"`.
        split_column: The manifest's split column, or `"none"`.
        image_directory: The directory of the manifest's images. A relative path is resolved
            against the working directory if it exists there, and otherwise against the manifest.
        layout: The role of each directory level, such as `"patient/class"` or
            `"class/*/patient"`. The roles are `split`, `class`, `patient` and `*` (ignored).
        class_order: All class names in label order, as a sequence or joined by commas.
        volumes: Whether a directory of DICOM slices is one volume.
        for_backbone: Whether 2D files of 64 px and more default to a square of at most 224 px.
    """

    image_size: tuple[int, ...] | None = None
    group_by: str | None = None
    split_seed: int = 0
    fold: tuple[int, int] | None = None
    modality: str | None = None
    label_column: str | None = None
    path_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    image_directory: str | None = None
    layout: str | None = None
    class_order: tuple[str, ...] | None = None
    volumes: bool = False
    for_backbone: bool = False

    def __post_init__(self) -> None:
        # Canonical values compare equal after a round trip through JSON or TOML.
        canonical: dict[str, object] = {}
        if self.image_size is not None:
            canonical["image_size"] = tuple(np.atleast_1d(self.image_size).tolist())
        if self.fold is not None:
            canonical["fold"] = tuple(self.fold)
        if (order := self.class_order) is not None:
            names = order.split(",") if isinstance(order, str) else order
            canonical["class_order"] = tuple(str(name).strip() for name in names)
        if self.image_directory is not None:
            path = os.path.expanduser(self.image_directory)
            canonical["image_directory"] = os.path.abspath(path) if os.path.isdir(path) else path
        for name, value in canonical.items():
            object.__setattr__(self, name, value)

    @property
    def reads_volumes(self) -> bool:
        """Whether `volumes` is set, or `image_size` has three axes."""
        return self.volumes or len(self.image_size or ()) == 3

    def check_unset(self, names: Iterable[str], scope: str) -> None:
        """Raise `InputError` if one of the fields `names`, which apply to `scope`, is set."""
        for name in names:
            if (value := getattr(self, name)) not in (None, "none"):
                raise InputError(f"`{name}` applies to {scope}. Received: {name}={value!r}")

    def resolve_image_size(self, rank: int, default: Iterable[float]) -> tuple[int, ...]:
        """Return one size for each of `rank` spatial axes.

        Args:
            rank: The number of spatial axes.
            default: The sizes to use when `image_size` is `None`.

        Raises:
            InputError: If `image_size` does not fit `rank`, or has too many pixels.
        """
        sizes = tuple(self.image_size or map(int, default))
        for size in sizes:
            check_integer("image_size", size)
        if len(sizes) == 1:
            sizes *= rank
        is_too_large = self.image_size and np.prod(sizes, dtype=float) > MAX_PIXEL_COUNT
        if len(sizes) != rank or is_too_large:
            raise InputError(
                f"`image_size` must have 1 or {rank} sizes, and at most {MAX_PIXEL_COUNT:,} "
                f"pixels in total. Received: image_size={self.image_size}"
            )
        return sizes


@dataclass(frozen=True)
class Dataset:
    """Validated splits and their metadata. Create one with `load` or `from_arrays`.

    Attributes:
        name: The name of the dataset in messages and reports.
        splits: The samples of each split, by name: `"train"`, `"val"` and `"test"`.
        class_names: The name of each class, in label order.
        task: The type of classification problem.
        modality: A key of `keras_fanl.augmentation.MODALITIES`, if it is known.
        source: The name or path from which `load` reads the dataset again.
        has_class_names: Whether `class_names` were given, and not defaulted to the indices.
        generated_splits: The splits that the library generated.
        file_format: The format to which files were decoded, or `None` for arrays.
        provenance: How files were interpreted, or `None` for arrays.
        metadata: The recorded metadata of each split. Read it with `get_metadata`.
    """

    name: str
    splits: dict[str, Split]
    class_names: tuple[str, ...]
    task: Task
    modality: str | None = None
    source: str | None = None
    has_class_names: bool = True
    generated_splits: tuple[str, ...] = ()
    file_format: InputFormat | None = None
    provenance: Provenance | None = None
    metadata: Mapping[str, SampleMetadata] = field(default_factory=dict, repr=False)

    def split(self, name: str) -> Split:
        """Return the split called `name`.

        Raises:
            InputError: If the dataset has no such split.
        """
        if name not in self.splits:
            raise InputError(
                f"{self.name} has no {name} split ({name}_images and {name}_labels). "
                f"Its splits are: {', '.join(self.splits)}."
            )
        return self.splits[name]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample, (*spatial, channels)."""
        return tuple(next(iter(self.splits.values())).images.shape[1:])

    @cached_property
    def format(self) -> InputFormat:
        """The input format of a model that is trained on this dataset."""
        images = self.split("train").images
        if self.file_format:
            return self.file_format.fit_range(images)
        return InputFormat.fit(images, "display" if images.dtype == np.uint8 else "raw")

    @property
    def pixel_range(self) -> tuple[float, float]:
        """The pixel values that a model maps to −1 and 1."""
        return self.format.pixel_range

    @property
    def from_files(self) -> bool:
        """Whether the samples were decoded from image files."""
        return self.file_format is not None

    @cached_property
    def has_patients(self) -> bool:
        """Whether any sample has a patient identifier."""
        return any(any(metadata.patients) for metadata in self.metadata.values())

    def get_metadata(self, split: str) -> SampleMetadata:
        """Return the fingerprint, patient and file of each sample in `split`."""
        if split in self.metadata:
            return self.metadata[split]
        if split not in self._computed_metadata:
            chunks = iter_chunks(self.split(split).images)
            fingerprints = [fingerprint_image(image) for chunk in chunks for image in chunk]
            self._computed_metadata[split] = SampleMetadata.from_sequences(fingerprints)
        return self._computed_metadata[split]

    @cached_property
    def _computed_metadata(self) -> dict[str, SampleMetadata]:
        return {}

    def get_group_ids(self, split: str) -> np.ndarray:
        """Return integers of shape (N,) that are equal for one patient's samples in `split`.

        A sample without a patient identifier is a group of its own.
        """
        if self.has_patients:
            return link_groups(self.get_metadata(split).patients)
        return np.arange(len(self.split(split).labels))

    def tabulate_samples(self) -> SampleTable:
        """Return the labels and metadata of all splits, concatenated in order."""
        counts = [len(split.labels) for split in self.splits.values()]
        indices = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
        return SampleTable(
            name=self.name,
            class_names=self.class_names,
            task=self.task,
            input_shape=self.input_shape,
            labels=np.concatenate([split.labels for split in self.splits.values()]),
            metadata=SampleMetadata.concatenate_parts(map(self.get_metadata, self.splits)),
            split_indices=dict(zip(self.splits, indices, strict=True)),
            generated_splits=self.generated_splits,
            provenance=self.provenance,
        )

    def resplit(self, indices: Mapping[str, np.ndarray]) -> Dataset:
        """Return a dataset with other splits of the same samples, and their metadata.

        Args:
            indices: For each split name, indices into the concatenation of all current splits
                in order. A split without indices is omitted. Large splits are not copied.

        Raises:
            InputError: If a name is not `"train"`, `"val"` or `"test"`.
        """
        for name in indices:
            check_choice("split", name, SPLITS)
        ordered = {name: np.asarray(indices[name]) for name in SPLITS if len(indices.get(name, ()))}
        table = self.tabulate_samples()
        pool = Split(
            ConcatenatedRows([split.images for split in self.splits.values()]), table.labels
        )
        return replace(
            self,
            splits={name: pool.take(index) for name, index in ordered.items()},
            metadata={name: table.metadata.take(index) for name, index in ordered.items()},
        )

    def count_classes(self, split: str) -> np.ndarray:
        """Return the number of samples of each class in `split`, of shape (classes,)."""
        labels = self.split(split).labels
        if self.task.is_multi_label:
            return (labels == 1).sum(axis=0)
        return np.bincount(labels, minlength=len(self.class_names))

    @cached_property
    def sha256(self) -> str:
        """The SHA-256 digest of the images and labels of all splits."""
        digest = hashlib.sha256()
        for name, split in self.splits.items():
            for array in split:
                digest.update(f"{name}{array.shape}{array.dtype}".encode())
                for chunk in iter_chunks(array):
                    digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()
