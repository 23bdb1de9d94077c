from pathlib import Path

import pytest

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import InputFormat
from keras_fanl_runtime.listing.input_groups import ListedGroup, list_groups, resolve_groups
from keras_fanl_runtime.listing.inputs import list_inputs
from keras_fanl_runtime.spec import ClassifierSpec
from keras_fanl_runtime.tasks import Task

FLAT_FILES = "A1_x.png A1_y.png B2_x.png"


def find_group_names(files, inputs=("new",), group_by=None, group_column=None, grouping=None):
    for name in files.split():
        Path("new", name).parent.mkdir(parents=True, exist_ok=True)
        Path("new", name).touch()
    spec = ClassifierSpec(
        InputFormat((8, 8, 1)), Task.BINARY, ["cyst", "stone"], None, grouping or {}
    )
    listing = list_inputs(inputs)
    groups = list_groups(listing.sources, spec, group_by, group_column)
    return resolve_groups([groups[path] for path in listing.paths], [None] * len(listing.paths))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("Ann/1.png Ann/2.png Bob/1.png", ["Ann", "Ann", "Bob"]),
        ("a_Patient7_1.png a_patient7_2.png b_patient8.png", ["Patient7", "Patient7", "patient8"]),
        ("cyst/s01/40X/1.png cyst/s01/90X/1.png stone/s02/40X/1.png", ["s01", "s01", "s02"]),
        ("test/north/K17/1.png test/south/K18/1.png", ["K17", "K18"]),
        ("S-1/images/1.png S-2/images/1.png loose.png", [None, "S-1", "S-2"]),
    ],
)
def test_groups_are_detected_in_paths(files, expected):
    assert sorted(find_group_names(files), key=lambda name: name or "") == expected


@pytest.mark.parametrize("inputs", [["new/Ann", "new/Bob"], ["new/Ann/1.png", "new/Bob/1.png"]])
def test_several_inputs_form_one_tree(inputs):
    assert find_group_names("Ann/1.png Bob/1.png", inputs) == ["Ann", "Bob"]


def test_one_patient_directory_is_one_group():
    files = "patient3/1.png patient3/2.png"
    assert find_group_names(files, ["new/patient3"]) == ["patient3"] * 2
    assert find_group_names(files, ["new/patient3"], r"new/(\w+)/") == ["patient3"] * 2


@pytest.mark.parametrize("files", [FLAT_FILES, "cyst/1.png stone/1.png", "val/1.png test/1.png"])
def test_classes_and_splits_are_not_groups(files):
    with pytest.raises(InputError, match="--group-by"):
        find_group_names(files)


def test_run_settings_apply_where_they_fit():
    grouping = {"group_by": r"^([A-Z]\d)_", "group_column": "absent"}
    assert find_group_names(FLAT_FILES, grouping=grouping) == ["A1", "A1", "B2"]
    Path("list.csv").write_text("file,patient\nnew/other.png,p5\n")
    assert find_group_names("other.png", ["list.csv"], grouping=grouping) == ["p5"]


def test_run_layout_applies_without_its_class_level():
    files = "h1/Ann/1.png h2/Bob/1.png"
    assert find_group_names(files, grouping={"layout": "class/*/patient"}) == ["Ann", "Bob"]


def test_manifest_groups_come_from_the_named_or_the_detected_column():
    rows = "file,patient_id,block\nnew/A1_x.png,P1,b1\nnew/A1_y.png,p1,b2\nnew/B2_x.png,,b2\n"
    Path("list.csv").write_text(rows)
    assert find_group_names(FLAT_FILES, ["list.csv"]) == ["P1", "P1", None]
    assert find_group_names(FLAT_FILES, ["list.csv"], None, "block") == ["b1", "b2", "b2"]


@pytest.mark.parametrize(
    ("group_by", "group_column", "message"),
    [("Z9", None, "does not match"), (None, "id", "needs a manifest"), ("none", None, "'none'")],
)
def test_settings_that_do_not_apply_are_rejected(group_by, group_column, message):
    with pytest.raises(InputError, match=message):
        find_group_names(FLAT_FILES, ["new"], group_by, group_column)


@pytest.mark.parametrize(
    ("names", "is_patient", "patient_ids", "expected"),
    [
        ([None] * 3, False, "xyx", ["dicom patient 1", "dicom patient 2", "dicom patient 1"]),
        (["s1", "s2", "s3"], False, "xxy", ["s1", "s1", "s3"]),
        (["p1", "p2", "p3"], True, "xxy", ["p1", "p2", "p3"]),
        (["s1", "s2", "s3"], False, "xxx", ["s1", "s2", "s3"]),
    ],
)
def test_dicom_headers_complete_the_listed_groups(names, is_patient, patient_ids, expected):
    listed = [ListedGroup(name, is_patient) for name in names]
    assert resolve_groups(listed, list(patient_ids)) == expected
