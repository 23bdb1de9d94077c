"""No sample or patient that has influenced a run is scored as new."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_fanl
from keras_fanl import InputError, datasets
from keras_fanl.datasets.samples import SampleMetadata
from keras_fanl.runs.holdout import load_evaluation_set
from keras_fanl.runs.labels import match_labels
from keras_fanl.runs.leakage import remove_leaks
from keras_fanl.runs.sample_index import HashedSamples
from tests.helpers import (
    CLASS_NAMES,
    make_dataset,
    make_split,
    train_minimal,
    write_dicom,
    write_image,
)

pytestmark = pytest.mark.usefixtures("eager_execution")


def write_files(pattern, indices, write=write_image, scale=1):
    """Write one distinct image for each index. Four consecutive indices are one patient."""
    for index in indices:
        pixels = np.random.default_rng(index).integers(1, 256, (8, 8)) * scale
        path = pattern.format(index=index, label=index // 4 % 2, patient=index // 4)
        write(path, pixels.astype("uint8" if scale == 1 else "uint16"))


def list_indices(metadata):
    return {int(Path(file).stem) for file in metadata.files}


def list_scored_indices(run, data=None, **reading_settings):
    return list_indices(load_evaluation_set(run, data, None, reading_settings)[0].metadata)


def write_mr_file(path, pixels):
    write_dicom(path, pixels, 12, Modality="MR")


@pytest.mark.parametrize(
    ("suffix", "write", "scale"),
    [("png", write_image, 256), ("png", write_image, 15), ("dcm", write_mr_file, 4)],
    ids=["16-bit", "12-bit", "MR"],
)
def test_copies_of_training_files_are_excluded(suffix, write, scale):
    write_files("data/{label}/{index}." + suffix, range(40), write, scale)
    run = train_minimal("data", image_size=6)
    test_indices = list_indices(datasets.load("data").get_metadata("test"))
    shutil.copytree("data", "copy")
    assert list_scored_indices(run) == list_scored_indices(run, "copy") == test_indices
    write_files("copy/{label}/{index}." + suffix, range(40, 48), write, scale)
    assert list_scored_indices(run, "copy") == test_indices | set(range(40, 48))

    images = np.asarray(np.random.default_rng(0).integers(1, 256, (4, 6, 6, 1)), "float32")
    images = images * scale if suffix == "dcm" else images * run.pixel_range[1] / 256
    logits = run.network.predict_on_batch(images.round())
    np.testing.assert_allclose(logits, run.predict(images.round())["logits"], atol=1e-3)


def test_stored_split_survives_new_files_but_not_deleted_ones():
    write_files("data/{label}/{index}.png", range(40))
    run = train_minimal("data")
    test_indices = list_scored_indices(run)
    write_files("data/{label}/{index}.png", range(40, 60))
    assert list_scored_indices(run) == test_indices
    next(Path("data").glob(f"*/{min(test_indices)}.png")).unlink()
    with pytest.raises(InputError, match="has changed"):
        list_scored_indices(run)


def test_samples_of_an_ensemble_member_are_excluded():
    write_files("data/{label}/{index}.png", range(40))
    first, second = (train_minimal("data", f"fold{k}", fold=(k, 2)) for k in (1, 2))
    assert load_evaluation_set(first, None, None, ensemble=[first])[1] == 0
    with pytest.raises(InputError, match="none is left"):
        load_evaluation_set(first, None, None, ensemble=[second])


def test_descendants_never_test_on_the_samples_of_an_ancestor():
    write_files("data/{label}/{index}.png", range(60))
    parent = train_minimal("data", "parent")
    parent_used = set(range(60)) - list_scored_indices(parent)
    write_files("data/{label}/{index}.png", range(60, 80))
    child = train_minimal("data", "child", from_run="parent", attention="fanl")
    assert len(list_scored_indices(child)) == 12
    assert not list_scored_indices(child) & parent_used

    write_files("other/train/{label}/{index}.png", range(100, 140))
    write_files("other/test/{label}/{index}.png", [*range(60), *range(140, 148)])
    shutil.rmtree("parent")
    grandchild = train_minimal("other", "grandchild", from_run="child", attention="fanl")
    expected = list_scored_indices(child) & set(range(60)) | set(range(140, 148))
    assert list_scored_indices(grandchild) == expected
    assert json.loads(Path("grandchild/metrics.json").read_text())["test"]["images"] == len(
        expected
    )


def test_other_images_of_used_patients_are_excluded_and_no_identifier_is_stored():
    write_files("data/{label}/secret{patient}/{index}.png", range(80))
    run = train_minimal("data")
    test_patients = {index // 4 for index in list_scored_indices(run)}
    for patient in range(20):
        write_files(f"later/{patient % 2}/secret{patient}/{{index}}.png", [1000 + patient])
    assert list_scored_indices(run, "later", layout="class/patient") == {
        1000 + patient for patient in test_patients
    }
    assert len(list_scored_indices(run, "later", group_by="none")) == 20

    write_files("site/{label}/secret{patient}/{index}.png", range(200, 360))
    run = keras_fanl.calibrate(run, "site", images=50, target=keras_fanl.Target("refer", 0.3))
    run = keras_fanl.calibrate(run, target=keras_fanl.Target("refer", 0.5))
    assert len(list_scored_indices(run, "site")) == 160 - 52
    files = (path for path in run.path.rglob("*") if path.is_file())
    assert not any(b"secret" in path.read_bytes() for path in files)


@given(st.lists(st.none() | st.text(min_size=1), min_size=1, max_size=6))
def test_hashed_samples_round_trip_and_differ_by_salt(patients):
    metadata = SampleMetadata.from_sequences(list(map(str, range(len(patients)))), patients)
    first, second = (HashedSamples.from_metadata(metadata) for _ in range(2))
    assert HashedSamples.from_dict(json.loads(json.dumps(first.to_dict()))) == first
    assert not set(first.samples) & set(second.samples)
    assert first.match_samples(metadata).all()
    assert first.match_patients(metadata).tolist() == [p is not None for p in patients]


def test_remove_leaks_drops_duplicates_of_earlier_splits_except_blank_images(caplog):
    train, val, test = (make_split(count, count, (6, 6)) for count in (20, 10, 12))
    val[0][0], test[0][0], test[0][1] = train[0][0], train[0][1], val[0][1]
    train[0][-1] = test[0][-2:] = 0
    dataset = remove_leaks(datasets.from_arrays(train, val, test))
    assert np.array_equal(dataset.split("val").images[..., 0], val[0][1:])
    assert np.array_equal(dataset.split("test").images[..., 0], test[0][2:])
    assert "2 of the 12 test images" in caplog.text


@pytest.mark.parametrize(
    ("class_names", "labels", "expected"),
    [
        (["1", "2", "3"], [1, 2, 3], [0, 1, 2]),
        (["1", "2", "3"], [0, 1, 2], [0, 1, 2]),
        (["1", "2", "3"], [1, 2, 2], "ambiguous"),
        (["2", "1", "0"], [0, 1, 2], "ambiguous"),
        (["a", "b", "c"], [2, 0, 0], [2, 0, 0]),
        (["a", "b", "c"], [1, 2, 3], "do not match"),
    ],
)
def test_match_labels_reads_numbers_as_names_or_indices(trained_run, class_names, labels, expected):
    record = trained_run.record | {"class_names": class_names}
    run = keras_fanl.Run(trained_run.path, record, trained_run.model, [])
    dataset = datasets.from_arrays(test=(make_split(3, 0)[0], np.array(labels)))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            match_labels(run, dataset, np.array(labels))
    else:
        assert match_labels(run, dataset, np.array(labels)).tolist() == expected


def test_multi_label_run_accepts_a_split_with_one_positive_in_each_row():
    dataset = make_dataset(transform_labels=lambda labels: 1 - np.eye(3)[labels])
    run, (images, labels) = train_minimal(dataset), make_split(12, 7, (8, 8))
    np.savez("site.npz", images=images, labels=np.eye(3)[labels])
    assert np.array_equal(load_evaluation_set(run, "site.npz", None)[0].labels, np.eye(3)[labels])


def test_evaluation_rejects_a_run_without_its_sample_index(run_directory):
    (run_directory / "samples.json").unlink()
    images, labels = make_split(9, 9)
    np.savez("site.npz", images=images, labels=labels, class_names=CLASS_NAMES)
    with pytest.raises(InputError, match=r"samples\.json is missing"):
        load_evaluation_set(keras_fanl.load(run_directory), "site.npz", None)
