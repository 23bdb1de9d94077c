"""Writers of small image trees and tables."""

import csv
import zlib
from pathlib import Path

import numpy as np

from tests.helpers import make_split, write_dicom, write_image

CLASS_NAMES = ["01", "NA", "ö b"]


def write_samples(pattern, count=60, seed=0):
    """Write learnable images at `pattern`, with the fields `index`, `label` and `patient`."""
    images, labels = make_split(count, seed, (8, 8, 3))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = pattern.format(index=index, label=CLASS_NAMES[label], patient=index // 4)
        write_image(path, image)
    return images, labels


def write_images(paths):
    """Write a distinct 4×4 image at each path."""
    for path in paths:
        pixels = np.random.default_rng(zlib.crc32(path.encode())).integers(0, 256, (4, 4), "uint8")
        (write_dicom if path.endswith(".dcm") else write_image)(path, pixels)


def touch_files(paths):
    """Create empty files, which suffice for listing."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def write_table(header, rows, path="labels.csv"):
    """Write a CSV file. `header` is its first line as it is, or `None` for no header."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8", newline="") as file:
        if header is not None:
            file.write(f"{header}\n")
        csv.writer(file, lineterminator="\n").writerows(rows)
    return Path(path)


def get_records(table):
    """Return each file's label, split and patient in a `SampleTable`."""
    columns = table.labels.tolist(), table.split_names, table.metadata.patients
    return dict(zip(table.metadata.files, zip(*columns, strict=True), strict=True))


def count_patients(table):
    """Return the number of patients in a `SampleTable`, and assert that none spans splits."""
    pairs = {
        pair for pair in zip(table.metadata.patients, table.split_names, strict=True) if pair[0]
    }
    assert len(pairs) == len({patient for patient, _ in pairs})
    return len(pairs)
