import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_fanl import InputError, datasets
from keras_fanl.datasets import Reading
from keras_fanl.datasets.concatenation import ConcatenatedRows
from keras_fanl_runtime import arrays
from tests.helpers import make_dataset, make_split, write_image


@pytest.fixture
def file_dataset():
    for index, (image, label) in enumerate(zip(*make_split(30, 0, (6, 6)), strict=True)):
        write_image(f"data/{label}/P{index // 3}/{index}.png", image)
    return datasets.load("data")


def test_reading_survives_json_round_trip():
    reading = Reading(image_size=8, fold=(1, 3), class_order="b, a", image_directory=".")
    assert Reading(**json.loads(json.dumps(asdict(reading)))) == reading
    assert (reading.image_size, reading.class_order) == ((8,), ("b", "a"))


def test_get_metadata_is_parallel_to_samples(file_dataset):
    for name, (images, _) in file_dataset.splits.items():
        fingerprints, patients, files = file_dataset.get_metadata(name)
        assert list(fingerprints) == [arrays.fingerprint_image(image) for image in images]
        assert all(f"/{p.upper()}/" in file for p, file in zip(patients, files, strict=True))
        group_ids = file_dataset.get_group_ids(name)
        assert np.array_equal(group_ids[:, None] == group_ids, patients[:, None] == patients)


def test_array_fingerprints_precede_resizing():
    dataset = make_dataset()
    resized = datasets.load(dataset, reading=Reading(image_size=4, fold=(1, 2)))
    expected = dataset.tabulate_samples().metadata.fingerprints
    assert sorted(resized.tabulate_samples().metadata.fingerprints) == sorted(expected)
    assert resized.generated_splits == ("train", "val", "test")
    assert not resized.has_patients


def test_resplit_keeps_images_labels_and_metadata_aligned(file_dataset):
    table = file_dataset.tabulate_samples()
    images = np.concatenate([split.images for split in file_dataset.splits.values()])
    index = np.array([29, 0, 22])
    dataset = file_dataset.resplit({"test": index, "val": [], "train": [1]})
    assert list(dataset.splits) == ["train", "test"]
    assert np.array_equal(dataset.split("test").images, images[index])
    assert np.array_equal(dataset.split("test").labels, table.labels[index])
    assert np.array_equal(dataset.get_metadata("test").files, table.metadata.files[index])


def test_resplit_does_not_copy_large_data(monkeypatch):
    dataset = make_dataset()
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 100)
    images = dataset.resplit({"train": np.arange(60, 70)}).split("train").images
    assert isinstance(images, arrays.LazyRows)
    assert np.array_equal(images[5], dataset.split("val").images[0])


def test_resplit_rejects_unknown_split():
    with pytest.raises(InputError, match="split='dev'"):
        make_dataset().resplit({"dev": [0]})


@given(st.lists(st.integers(0, 8)))
def test_concatenated_rows_match_numpy(index):
    values = np.arange(36).reshape(9, 2, 2)
    rows = ConcatenatedRows(np.split(values, [2, 6]))
    assert np.array_equal(rows[np.array(index, int)], values[index])
