import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_fanl import InputError
from keras_fanl.datasets import Reading
from keras_fanl.datasets.manifest import read_manifest
from tests.datasets.helpers import touch_files, write_table

CLEAN = "path,label,split,patient\nimg/a.png,01,train,p1\nimg/b c.png,NA,test,p2\n"
ROW_COUNT = 30
INDICES = range(ROW_COUNT)


def read_text(content):
    touch_files(["img/a.png", "img/b c.png"])
    Path("list.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(Path("list.csv"))


def read_columns(header, make_row, task=None, **options):
    """Read a table whose first column names `k0.png` and so on, followed by `make_row(index)`."""
    touch_files(f"k{index}.png" for index in INDICES)
    path = write_table(header, [(f"k{index}.png", *make_row(index)) for index in INDICES])
    return read_manifest(path, Reading(**options), task)


def get_rows(listing):
    labels = [listing.class_names[label] for label in listing.labels]
    paths = map(os.path.relpath, listing.paths)
    return list(zip(paths, labels, listing.splits, listing.patients, strict=True))


def save_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save("labels.xlsx")
    return Path("labels.xlsx")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("/", "\\"),
        CLEAN.replace(",", "|").replace("\n", "\r"),
        CLEAN.replace(",", ", ").replace("train", "Training"),
        "My scans, 2026\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        "File:,labels,,\n" + CLEAN + CLEAN.partition("\n")[0],
        CLEAN.replace("path,label,split,patient", '"File Name",Class,SPLIT,Patient_ID'),
        CLEAN.replace("path,label,split,patient", "Aufnahme,dx,phase,patient no"),
        CLEAN.replace("img/", "").replace(".png", ""),
        CLEAN.replace("img/", "C:\\Users\\me\\img\\"),
        CLEAN.replace("a.png", "A.JPG"),
    ],
)
def test_saved_variants_give_the_same_rows(content):
    expected = [("img/a.png", "01", 0, "p1"), ("img/b c.png", "NA", 2, "p2")]
    assert get_rows(read_text(content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("NA", ""), "line 3: the label is empty"),
        (CLEAN.replace("NA", "nan"), "line 3: the label is a missing value"),
        (CLEAN.replace("NA", "#N/A"), "line 3: the cell is a spreadsheet error.*#N/A"),
        (CLEAN.replace("p2", "#REF!"), "line 3: the cell is a spreadsheet error"),
        (CLEAN.replace("p2", "1.2E+11"), "line 3: a spreadsheet has rounded"),
        (CLEAN.replace("test", "later"), "line 3: the split must be.*'later'"),
        (CLEAN.replace("NA", "a,b"), "line 3: the row has more cells"),
        (CLEAN.replace("b c", "d"), "line 3: no such image.*1 of 2 rows"),
        (CLEAN.replace("p1", '"p1'), "quotation mark"),
        (CLEAN + "img/a.png,NA,train,p1", "line 4: .* conflicting labels here and in line 2"),
        (CLEAN + "img/a.png,01,test,p1", "line 4: .* conflicting splits"),
        (CLEAN.partition("\n")[0], "lists no image"),
        ("", "lists no image"),
        ("name,label\nx,1\ny,2", "no column names an image.*--image-directory"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_invalid_manifest_error_names_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        read_text(content)


@pytest.mark.parametrize("separator", [",", " "])
def test_table_without_header_keeps_its_first_row(separator):
    touch_files(["img/c.png"])
    listing = read_text(f"img/a.png{separator}cyst\nimg/c.png{separator}scar\n")
    assert (len(listing.paths), listing.class_names) == (2, ("cyst", "scar"))


@given(
    st.permutations(range(6)),
    st.sampled_from(",;\t|"),
    st.sampled_from(["image_id", "Bild", "SOPInstanceUID", "File Name"]),
    st.sampled_from(["dx", "Befund", "Retinopathy grade", "TARGET"]),
    st.sampled_from(["PatientID", "lesion_id", "Subject No.", "hospital number", "xyz"]),
    st.sampled_from(["split", "phase", "Usage"]),
    st.sampled_from(["", "Study export\n\n", "Exported by{0}Jane\n"]),
)
def test_roles_are_recovered_in_any_column_order(
    order, separator, path_name, label_name, group_name, split_name, title
):
    header = [path_name, label_name, group_name, split_name, "Patient Age", "sex"]
    rows = [
        [
            f"1.2.{index}",
            "abc"[index % 3],
            f"q{index // 2}",
            "train" if index < 16 else "test",
            str(40 + index // 2),
            "MF"[index % 2],
        ]
        for index in range(20)
    ]
    lines = [separator.join(row[index] for index in order) for row in [header, *rows]]
    with tempfile.TemporaryDirectory() as root:
        paths = [f"{root}/scans/{row[0]}.png" for row in rows]
        touch_files(paths)
        Path(root, "a.csv").write_text(title.format(separator) + "\n".join(lines))
        listing = read_manifest(Path(root, "a.csv"))
    assert listing.paths == paths
    assert listing.labels.tolist() == [index % 3 for index in range(20)]
    assert listing.patients == [row[2] for row in rows]
    assert listing.splits.tolist() == [0] * 16 + [2] * 4


def test_workbook_matches_csv():
    expected = get_rows(read_text(CLEAN))
    rows = [["Title"], [], *(line.split(",") for line in CLEAN.splitlines())]
    assert get_rows(read_manifest(save_workbook(notes=[["Read me"]], data=rows))) == expected


def test_workbook_sheets_named_after_splits_are_concatenated():
    touch_files(["007.png", "008.png"])
    path = save_workbook(Train=[["id", "label"], [7, 1.0]], Test=[["id", "label"], [8, 2]])
    assert get_rows(read_manifest(path)) == [("007.png", "1", 0, None), ("008.png", "2", 2, None)]


def test_workbook_error_cell_is_named():
    touch_files(["a.png"])
    with pytest.raises(InputError, match=r"sheet 'data', row 2: .*#N/A"):
        read_manifest(save_workbook(data=[["file", "label"], ["a.png", "#N/A"]]))


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.xls"])
def test_corrupt_workbook_is_rejected(name):
    Path(name).write_text(CLEAN)
    with pytest.raises(InputError, match=f"{name} is not a readable workbook"):
        read_manifest(Path(name))


def test_identifier_prefers_images_over_masks_and_row_numbers():
    touch_files(f"{name}/{index}.png" for name in ("images", "masks") for index in INDICES)
    path = write_table(",id,label", [(index, 29 - index, index % 2) for index in INDICES])
    assert read_manifest(path).paths[0] == os.path.abspath("images/29.png")


def test_repeated_file_name_is_resolved_by_the_row():
    touch_files(f"{label}/{index}.png" for label in "ab" for index in range(3))
    rows = [(f"{index}.png", label) for label in "ab" for index in range(3)]
    paths = read_manifest(write_table("file,label", rows)).paths
    assert paths == [os.path.abspath(f"{label}/{name}") for name, label in rows]


def test_image_directory_settles_ambiguous_identifiers():
    touch_files(["small/k0.png", "large/k0.png"])
    Path("large/k0.png").write_text("other content")
    path = write_table("id,label", [("k0", 1)])
    with pytest.raises(InputError, match=r"several files.*--image-directory"):
        read_manifest(path)
    paths = read_manifest(path, Reading(image_directory="large")).paths
    assert paths == [os.path.abspath("large/k0.png")]


def test_images_are_found_beside_the_directory_of_the_table():
    touch_files(["images/k0.png"])
    path = write_table("id,label", [("k0", 1)], "labels/train.csv")
    assert read_manifest(path).paths == [os.path.abspath("images/k0.png")]


def test_missing_file_is_not_replaced_by_a_namesake():
    touch_files(["old/k30.png"])
    read_columns("file,label", lambda index: [index % 2])
    with open("labels.csv", "a") as file:
        file.write("k30.png,1")
    with pytest.raises(InputError, match="line 32: no such image"):
        read_manifest(Path("labels.csv"))


def test_value_that_is_also_a_header_name_does_not_hide_rows():
    touch_files(f"scans/k{index}.png" for index in INDICES)
    rows = [(f"k{index}", ("photo", "scan")[index % 2]) for index in INDICES]
    assert len(read_manifest(write_table("id,label", rows)).paths) == ROW_COUNT


def test_indicator_columns_exclude_only_metadata_flags():
    header = "image,is_male,Age-related degeneration,H,findings"
    listing = read_columns(header, lambda i: (i % 2, i // 2 % 2, i // 3 % 2, f"report {i}"))
    assert listing.class_names == ("Age-related degeneration", "H")


def test_one_hot_columns_are_classes():
    listing = read_columns("image,b,a,age", lambda index: (index % 2, 1.0 - index % 2, 50))
    assert listing.class_names == ("b", "a")
    assert listing.labels.tolist() == [1 - index % 2 for index in INDICES]


def test_nearly_one_hot_columns_need_the_task():
    def make_row(index):
        return index % 2, 1 if index == 3 else 1 - index % 2

    with pytest.raises(InputError, match=r"line 5: one-hot.*--task multi-label"):
        read_columns("image,a,b", make_row)
    assert read_columns("image,a,b", make_row, "multi-label").labels[3].tolist() == [1, 1]


def test_blank_and_uncertain_indicators_are_missing():
    cells = ["1.0", "0.0", "", "-1.0"]
    listing = read_columns("image,cyst,scar", lambda index: (cells[index % 4], cells[index % 3]))
    assert listing.labels[:4].tolist() == [[1, 1], [0, 0], [-1, -1], [-1, 1]]


@pytest.mark.parametrize("negative", ["", "-1"])
def test_indicators_without_zeros_have_another_negative(negative):
    cells = ["1", negative]
    listing = read_columns("image,a,b", lambda index: (cells[index % 2], cells[index // 2 % 2]))
    assert listing.labels[:4].tolist() == [[1, 1], [0, 1], [1, 0], [0, 0]]
    assert "read as negative" in listing.provenance.warnings[0]


def test_stray_indicator_value_is_named():
    with pytest.raises(InputError, match=r"line 9: an indicator must be.*b='2'"):
        read_columns("image,a,b", lambda index: (index % 2, 2 if index == 7 else index % 3 % 2))


@pytest.mark.parametrize("both", ["a|b", "b; a", "a, b", "A | b"])
def test_findings_in_one_cell_are_multi_label(both):
    cells = ["a", "b", both, "No Finding", "", "a"]
    listing = read_columns("image,labels", lambda index: [cells[index % 6]])
    assert listing.class_names == ("a", "b")
    assert listing.labels[:5].tolist() == [[1, 0], [0, 1], [1, 1], [0, 0], [-1, -1]]


@pytest.mark.parametrize(
    "cells",
    [
        ("carcinoma, ductal", "carcinoma, lobular", "normal"),
        ("0", "0,5", "5"),
        ("covid", "covid pneumonia", "pneumonia"),
    ],
)
def test_class_name_with_a_separator_is_not_split(cells):
    assert read_columns("image,label", lambda index: [cells[index % 3]]).class_names == cells


def test_multi_label_task_unites_the_rows_of_a_file():
    touch_files(["a.png", "b.png"])
    path = write_table("image,x,class", [("a.png", 1, "p"), ("a.png", 2, "q"), ("b.png", 1, "q")])
    assert read_manifest(path, task="multi-label").labels.tolist() == [[1, 1], [0, 1]]


def test_equivalent_label_columns_give_the_names():
    listing = read_columns("image,label,class_name", lambda index: (index % 2, "ab"[index % 2]))
    assert listing.class_names == ("a", "b")


@pytest.mark.parametrize("header", ["image,label,class", "image,tissue,stain"])
def test_different_label_columns_need_the_option(header):
    def make_row(index):
        return "ab"[index % 2], "cde"[index % 3]

    with pytest.raises(InputError, match=r"(?s)several columns.*--label-column"):
        read_columns(header, make_row)
    listing = read_columns(header, make_row, label_column=header.rpartition(",")[2].upper())
    assert listing.class_names == ("c", "d", "e")


def test_column_called_label_takes_precedence_over_dx():
    listing = read_columns("image,dx,label", lambda index: ("cde"[index % 3], "ab"[index % 2]))
    assert listing.class_names == ("a", "b")


def test_rows_of_archives_are_skipped():
    touch_files(f"training/patient_0_node_{index}.tif" for index in range(4))
    rows = [(f"patient_0_node_{index}.tif", ("negative", "macro")[index % 2]) for index in range(4)]
    listing = read_manifest(write_table("patient,stage", [("patient_0.zip", "pN1"), *rows]))
    assert (len(listing.paths), listing.class_names) == (4, ("macro", "negative"))
    assert [file.path for file in listing.provenance.skipped] == ["patient_0.zip"]


def test_unknown_column_option_lists_the_columns():
    with pytest.raises(InputError, match=r"image, label\. Received: group_column='id'"):
        read_columns("image,label", lambda index: [index % 2], group_column="id")


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("MRN", "{}"), ("StudyInstanceUID", "1.2.{}"), ("slide", "{}"), ("who", "{}")],
)
def test_identifier_column_groups_rows(name, pattern):
    listing = read_columns(f"image,label,{name}", lambda i: (i % 2, pattern.format(i // 3)))
    assert len(set(listing.patients)) == 10


@pytest.mark.parametrize(
    ("name", "values"),
    [("study", "123"), ("fold", "01234"), ("xyz", "3141592687"), ("case", ["yes", "no"])],
)
def test_doubtful_column_is_reported(name, values):
    listing = read_columns(f"image,label,{name}", lambda i: (i % 2, values[i % len(values)]))
    assert not any(listing.patients)
    assert f"The column '{name}'" in listing.provenance.warnings[0]


def test_lesions_group_the_rows_without_a_patient():
    def make_row(index):
        return index % 2, f"p{index // 4}" if index < 20 else "unknown", f"L{index // 2}"

    patients = read_columns("image,label,patient_id,lesion_id", make_row).patients
    assert len(set(patients)) == 5 + 5


def test_none_disables_split_and_group_columns():
    options = {"split_column": "none", "group_column": "none"}
    listing = read_columns("image,label,split,patient", lambda i: (i % 2, i % 3, i), **options)
    assert listing.splits is None
    assert not any(listing.patients)


@pytest.mark.parametrize(("name", "expected"), [("is_train", [2, 0]), ("is_valid", [0, 1])])
def test_boolean_column_is_a_split(name, expected):
    listing = read_columns(f"image,label,{name}", lambda index: (index % 3, bool(index % 2)))
    assert np.array_equal(listing.splits[:2], expected)


def test_cell_that_names_an_ancestor_directory_is_not_a_sample():
    touch_files(["data/a/1.png"])
    with pytest.raises(InputError, match="no such image"):
        read_manifest(write_table("path,label", [("a", 0), ("..", 1), (".", 1)], "data/a.csv"))


def test_na_is_missing_beside_numeric_classes():
    with pytest.raises(InputError, match="line 4: the label is a missing value"):
        read_columns("image,label", lambda index: [("0", "1", "NA")[index % 3]])


def test_file_name_in_every_directory_is_resolved_by_the_patient():
    paths = [os.path.abspath(f"p{index}/1.png") for index in INDICES]
    touch_files(paths)
    rows = [(f"p{index}", "1.png", "ab"[index % 2]) for index in INDICES]
    assert read_manifest(write_table("patient,file,label", rows)).paths == paths


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*'",;|\t \n\n\0[]01', "a.png", "a", "file", "label", "split"])))
def test_malformed_table_raises_only_input_error(tokens):
    with tempfile.TemporaryDirectory() as root, contextlib.suppress(InputError):
        touch_files([f"{root}/data/a.png"])
        Path(root, "data/a.csv").write_text("".join(tokens))
        listing = read_manifest(Path(root, "data/a.csv"))
        assert len(listing.paths) == len(listing.labels) == len(listing.patients) > 0
