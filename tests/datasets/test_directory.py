import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_fanl import InputError
from keras_fanl.datasets import Reading
from keras_fanl.datasets.directory import list_directory
from keras_fanl.datasets.splitting import SPLITS
from tests.datasets.helpers import touch_files

NAMES = ("anna", "ben", "cleo", "dora")


def list_pattern(pattern, count=24, **options):
    """List files whose paths are `pattern` formatted with attributes of each index."""
    touch_files(
        "data/"
        + pattern.format(
            index=index,
            animal=("cat", "dog")[index % 2],
            outcome=("benign", "malignant")[index % 2],
            binary=index % 2,
            pair=index // 2,
            third=index // 2 % 3,
            long=1000 + index // 2,
            name=NAMES[index % 4],
            crossed_name=NAMES[index // 2 % 4],
            zoom=(40, 100, 200, 400)[index // 2 % 4],
            split=("Train", "valid", "test_set")[index // 2 % 3],
        )
        + ".png"
        for index in range(count)
    )
    return list_directory(Path("data"), Reading(**options))


def get_roles(listing):
    return "/".join(listing.provenance.roles.values())


@pytest.mark.parametrize(
    ("pattern", "expected_roles"),
    [
        ("{animal}/{index}", "class"),
        ("{animal}/images/{index}", "class"),
        ("{animal}/{animal}/{index}", "class"),
        ("archive/{split}/{animal}/{index}", "ignored/split/class"),
        ("{animal}/{split}/{index}", "class/split"),
        ("{animal}/p{pair}/{index}", "class/patient"),
        ("{animal}/{pair}/{index}", "class/group"),
        ("{animal}/A{index}F/{index}", "class/group"),
        ("{binary}/{pair}/{index}", "class/group"),
        ("{animal}/Case {pair}/series{third}/{index}", "class/patient/ignored"),
        ("{animal}/{zoom}X/{index}", "class/ignored"),
        ("{animal}/{zoom}X/p{pair}/{index}", "class/ignored/patient"),
        ("{animal}/batch_{pair}/{index}", "class/ignored"),
        ("fold_{third}/{animal}/{index}", "ignored/class"),
        ("{long}/{binary}/{index}", "group/class"),
        ("{pair}/{animal}/{index}", "group/class"),
        ("patient{third}/{animal}/{index}", "patient/class"),
        ("{crossed_name}/{outcome}/{index}", "ignored/class"),
        ("{outcome}/{name}/p{index}/{index}", "class/ignored/patient"),
        ("{animal}_set/{animal}_{name}/{index}", "ignored/class"),
        ("benign/p{pair}/{index}", "class/patient"),
        ("grade {pair}/p{index}/{index}", "class/patient"),
    ],
)
def test_layout_is_inferred(pattern, expected_roles):
    assert get_roles(list_pattern(pattern)) == expected_roles


@pytest.mark.parametrize(
    "pattern",
    [
        "{animal}/{name}/{index}",
        "{outcome}/{name}/{index}",
        "{crossed_name}/{animal}/{index}",
        "{animal}/{zoom}/{index}",
        "{third}/{animal}/{index}",
        "{crossed_name}/p{pair}/{binary}/{index}",
        "patient{pair}/{index}",
        "{split}/{index}",
        "scans_part_{third}/images/{index}",
        "{index}",
    ],
)
def test_ambiguous_layout_error_names_the_option(pattern):
    with pytest.raises(InputError, match="--layout"):
        list_pattern(pattern)


@given(
    st.permutations(["split", "class", "patient", "ignored"]),
    st.sampled_from([("0", "1"), ("cyst", "scar", "é"), ("normal", "Tumor"), ("G1", "G2", "G3")]),
    st.sampled_from(["p{}", "Subject_{:03}", "{}917", "S-14-{}AB"]),
    st.sampled_from([("40X", "100X"), ("axial", "coronal"), ("site_a", "site_b")]),
)
def test_roles_are_recovered_in_any_order(order, class_names, patient_pattern, views):
    expected = {}
    with tempfile.TemporaryDirectory() as root:
        for patient, label, view in itertools.product(range(6), class_names, views):
            names = {"split": SPLITS[patient % 3], "class": label, "ignored": view}
            names["patient"] = patient_pattern.format(patient)
            path = os.path.join(root, *map(names.get, order), "1.png")
            expected[path] = label, patient % 3, names["patient"]
        touch_files(expected)
        listing = list_directory(Path(root), Reading())
    labels = [listing.class_names[label] for label in listing.labels]
    rows = zip(labels, listing.splits, listing.patients, strict=True)
    assert dict(zip(listing.paths, rows, strict=True)) == expected


@pytest.mark.parametrize(
    ("layout", "class_count", "patient_count"),
    [("class/patient", 2, 4), ("*/CLASS/image", 4, 0), ("class", 2, 0), ("class/class", 4, 0)],
)
def test_layout_option_overrides_inference(layout, class_count, patient_count):
    listing = list_pattern("{animal}/{name}/{index}", layout=layout)
    assert len(listing.class_names) == class_count
    assert len(set(listing.patients) - {None}) == patient_count


@pytest.mark.parametrize("layout", ["patient", "class/organ", "*/*/class", "split/class"])
def test_invalid_layout_is_rejected(layout):
    with pytest.raises(InputError, match=r"layout=|split must be"):
        list_pattern("{animal}/{name}/{index}", layout=layout)


@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ("{}/scan ({}).png", "{}/scan ({})_mask_1.png"),
        ("{}/img_{}.png", "{}/mask_{}.png"),
        ("{}/lesion{}.jpg", "{}/lesion{}_Segmentation.png"),
        ("{}/{}_flair.nii.gz", "{}/{}_seg.nii.gz"),
        ("{}/{}.png", "{}/labels/{}.png"),
        ("{}/{}.png", "{}_mask/{}.png"),
        ("{}/images/{}.png", "{}/Lung Masks/m{}.png"),
        ("{}/images/{}.jpg", "{}/lungs/{}.png"),
        ("images/{}/{}.png", "Ground Truth/{}/{}.png"),
    ],
)
def test_annotations_are_skipped_by_name(image, annotation):
    keys = list(itertools.product("ab", range(3)))
    images, annotations = (
        sorted(f"data/{pattern.format(*key)}" for key in keys) for pattern in (image, annotation)
    )
    touch_files(images + annotations)
    listing = list_directory(Path("data"), Reading())
    assert (listing.paths, listing.class_names) == (images, ("a", "b"))
    assert [file.path for file in listing.provenance.skipped] == annotations


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("band", "seg"), ("lesion", "normal")])
def test_class_named_like_an_annotation_is_kept(classes):
    touch_files(f"data/{name}/{stem}.png" for name in classes for stem in ("1", f"1_{name}"))
    listing = list_directory(Path("data"), Reading())
    assert (listing.class_names, len(listing.paths)) == (classes, 4)


def test_unlabelled_and_unsupported_files_are_reported():
    unlabelled = ["data/figure.png", "data/notes.pdf", "data/test/1.png"]
    touch_files(unlabelled)
    listing = list_pattern("train/{animal}/{index}")
    assert len(listing.paths) == 24
    assert sorted(file.path for file in listing.provenance.skipped) == unlabelled


def test_patient_level_may_be_missing_in_one_class():
    touch_files(["data/normal/1.png"])
    listing = list_pattern("{animal}/p{pair}/{index}")
    assert (len(listing.class_names), listing.patients[-1]) == (3, None)


def test_splits_beside_other_directories_are_rejected():
    touch_files(["data/extra/cat/1.png"])
    with pytest.raises(InputError, match="mixes split directories with others: extra"):
        list_pattern("{split}/{animal}/{index}")


def test_error_for_unlabelled_directory_names_its_tables():
    touch_files(["data/train.csv"])
    with pytest.raises(InputError, match=r"pass that as DATA: data/train\.csv"):
        list_pattern("train_images/{index}")
