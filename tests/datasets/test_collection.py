import itertools
from pathlib import Path

import numpy as np
import pytest

from keras_fanl import InputError, datasets
from keras_fanl.datasets import Reading
from keras_fanl.datasets.export import write_manifest
from keras_fanl.datasets.summary import format_dataset_summary
from keras_fanl_runtime.arrays import compute_fingerprints
from tests.datasets.helpers import (
    CLASS_NAMES,
    count_patients,
    get_records,
    write_images,
    write_samples,
    write_table,
)
from tests.helpers import make_split, write_dicom, write_image


def write_dicom_samples(pattern, get_patient_id):
    for index, (image, label) in enumerate(zip(*make_split(36, 0, (4, 4)), strict=True)):
        path = pattern.format(index=index, label=label)
        write_dicom(path, image, PatientID=get_patient_id(index))


def test_directory_and_manifest_give_the_same_dataset():
    images, labels = write_samples("data/Train/{label}/{index:03}.PNG")
    write_samples("data/TEST/{label}/{index:03}.png", 12, seed=1)
    for stray in "data/.DS_Store", "data/Train/NA/Thumbs.db", "data/Train/NA/._001.png":
        Path(stray).write_text("not an image")
    paths = sorted(Path().glob("data/*/*/0*"))
    write_table("file,label,split", [(path, path.parts[2], path.parts[1]) for path in paths])
    dataset = datasets.load("data")
    assert dataset.sha256 == datasets.load("labels.csv").sha256
    assert dataset.class_names == tuple(CLASS_NAMES)
    assert [len(split.labels) for split in dataset.splits.values()] == [48, 12, 12]
    assert dataset.generated_splits == ("train", "val")
    expected = dict(zip(compute_fingerprints(images), labels, strict=True))
    val = dataset.split("val")
    assert [expected[key] for key in compute_fingerprints(val.images)] == list(val.labels)


@pytest.mark.parametrize(
    ("pattern", "group_by"),
    [
        ("data/{label}/p{patient}/{index}.png", None),
        ("data/{label}/p{patient}_{index}.png", r"p(\d+)_"),
        ("data/{label}/patient{patient}_{index}.png", None),
    ],
)
def test_generated_splits_keep_patients_whole(pattern, group_by):
    images, _ = write_samples(pattern)
    patients = {key: index // 4 for index, key in enumerate(compute_fingerprints(images))}
    splits = datasets.load("data", reading=Reading(group_by=group_by)).splits.values()
    members = [{patients[key] for key in compute_fingerprints(split.images)} for split in splits]
    assert sum(map(len, members)) == 15
    assert all(members)


def test_given_splits_must_not_share_a_patient():
    for seed, split in enumerate(["train", "test"]):
        write_samples(f"data/{split}/{{label}}/p{{patient}}/{{index}}.png", 24, seed)
    with pytest.raises(InputError, match="6 patients are in two splits"):
        datasets.load("data")
    assert not datasets.load("data", reading=Reading(group_by="none")).has_patients


def test_too_few_patients_error_names_the_option():
    write_samples("data/{label}/p{patient}/{index}.png", 8)
    with pytest.raises(InputError, match=r"too few patient groups \(2\).*--group-by none"):
        datasets.load("data")


def test_generated_splits_keep_identical_images_together():
    for copy in "abc":
        write_samples("data/{label}/{index}" + copy + ".png", 30)
    splits = datasets.load("data").splits.values()
    assert sum(len(set(compute_fingerprints(split.images))) for split in splits) == 30


def test_duplicates_across_given_splits_are_reported(warnings_log):
    for split in "train", "test":
        write_samples(f"data/{split}/{{label}}/{{index}}.png", 30)
    summary = format_dataset_summary(datasets.load("data"))
    assert "30 sets" in warnings_log.text
    assert "60 images in 30 sets of identical images, 30 of which span splits" in summary


def test_blank_slice_does_not_link_patients_but_a_copied_series_does():
    for patient in range(12):
        directory = f"data/{'ab'[patient % 2]}/p{patient}"
        write_image(f"{directory}/blank.png", np.zeros((4, 4), "uint8"))
        for index, image in enumerate(make_split(2, max(patient, 2), (4, 4))[0]):
            write_image(f"{directory}/{index}.png", image)
    for seed in range(3):
        table = datasets.inspect("data", reading=Reading(split_seed=seed))
        is_copy = np.isin(table.metadata.patients, ["p0", "p1", "p2"])
        assert len(table.split_indices) == 3
        assert len(set(table.split_names[is_copy])) == 1


@pytest.mark.parametrize(
    ("get_patient_id", "patient_count"),
    [
        (lambda index: "Anonymous", 0),
        (lambda index: "A17", 0),
        (lambda index: "0" if index < 16 else str(index), 20),
        (lambda index: str(index // 3), 12),
    ],
)
def test_placeholder_patient_id_is_not_a_patient(get_patient_id, patient_count):
    write_dicom_samples("data/{label}/{index}.dcm", get_patient_id)
    table = datasets.inspect("data")
    assert (count_patients(table), len(table.split_indices)) == (patient_count, 3)


def test_dicom_patient_id_links_series_directories():
    write_dicom_samples("data/{label}/1.2.{index}/1.dcm", lambda index: f"p{index // 3}")
    assert count_patients(datasets.inspect("data")) == 12


@pytest.mark.parametrize("series_name", ["p{}", "scan {}", "{}/Chest"])
def test_volumes_option_makes_each_series_one_sample(series_name):
    for series, z in itertools.product(range(6), range(5)):
        write_dicom(
            f"data/{'ab'[series % 2]}/{series_name.format(series)}/{z}.dcm",
            make_split(1, 5 * series + z, (6, 6))[0][0],
            SeriesInstanceUID=f"1.2.{series}",
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[0, 0, z],
        )
    table = datasets.inspect("data", reading=Reading(volumes=True))
    assert (len(table.labels), table.class_names, len(table.input_shape)) == (6, ("a", "b"), 4)
    write_manifest(table, Path("samples.csv"))
    assert get_records(datasets.inspect("samples.csv")) == get_records(table)


def test_model_format_generates_no_splits():
    write_samples("data/{label}/{index}.png", 12)
    write_images(["new/NA/1.png"])
    dataset = datasets.load("new", format=datasets.load("data").format)
    assert (list(dataset.splits), dataset.class_names) == (["test"], ("NA",))


def test_multi_label_splits_each_get_a_rare_finding():
    write_images(f"{index}.png" for index in range(60))
    rows = [(f"{index}.png", index % 2, int(index < 3)) for index in range(60)]
    dataset = datasets.load(write_table("file,common,rare", rows))
    assert [dataset.count_classes(split)[1] for split in dataset.splits] == [1, 1, 1]


def test_local_directory_takes_precedence_over_a_built_in_name():
    write_samples("digits/{label}/{index}.png", 12)
    assert datasets.load("digits").class_names == tuple(CLASS_NAMES)
    assert datasets.load("builtin:digits").source == "digits"


def test_run_directory_does_not_shadow_a_built_in_name():
    write_images(["digits/plots/1.png"])
    Path("digits/config.toml").touch()
    assert datasets.load("digits").source == "digits"


@pytest.mark.parametrize(
    ("source", "options"), [("data", {"label_column": "dx"}), ("labels.csv", {"layout": "class"})]
)
def test_option_for_another_kind_of_source_is_rejected(source, options):
    write_table("file,label", [])
    Path("data").mkdir()
    with pytest.raises(InputError, match=f"`{min(options)}` applies to"):
        datasets.load(source, reading=Reading(**options))
