import csv
import shutil
from pathlib import Path

import pytest

from keras_fanl import datasets
from keras_fanl.datasets import Reading
from keras_fanl.datasets.export import write_manifest
from tests.datasets.helpers import get_records, write_images, write_table
from tests.helpers import make_split, write_dicom

INDICES = range(24)


def export_and_compare(source, **options):
    """Assert that the export of `source` loads as the same dataset, and return its rows."""
    reading = Reading(**options)
    write_manifest(datasets.inspect(source, reading=reading), Path("samples.csv"))
    Path("moved").mkdir()
    expected = datasets.load(source, reading=reading)
    reloaded = datasets.load(shutil.move("samples.csv", "moved"))
    assert reloaded.sha256 == expected.sha256
    assert (reloaded.class_names, reloaded.task) == (expected.class_names, expected.task)
    assert get_records(reloaded.tabulate_samples()) == get_records(expected.tabulate_samples())
    with open("moved/samples.csv", encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_export_has_the_documented_columns():
    write_images(f"data/{'ab'[index % 2]}/p{index // 2}/{index}.png" for index in INDICES)
    assert export_and_compare("data")[0] == ["file", "label", "split", "group"]


def test_export_keeps_the_class_order():
    write_images(f"data/{'abc'[index % 3]}/{index}.png" for index in INDICES)
    assert export_and_compare("data", class_order="c,a,b")[0][-1] == "label_index"


@pytest.mark.parametrize("names", [("=1+1", "'@x", "-2"), ("a", "b", "a|b"), ("nan", "é", "1 2")])
def test_export_keeps_unusual_names_as_text(names):
    write_images(f"data/{names[index % 3]}/+{index // 2}/{index}.png" for index in INDICES)
    rows = export_and_compare("data", layout="class/patient")
    assert not [cell for row in rows for cell in row[:2] if cell.startswith(("=", "@"))]


def test_export_keeps_missing_labels_and_unused_findings():
    write_images(f"{index}.png" for index in INDICES)
    rows = [(f"{index}.png", index % 2, ("", 0, 0)[index % 3], 0) for index in INDICES]
    export_and_compare(write_table("file,=a,b|c,d", rows))


@pytest.mark.parametrize("group_by", [None, "none"])
def test_export_restores_dicom_patients_without_disclosing_them(group_by):
    for index, (image, label) in enumerate(zip(*make_split(24, 0, (4, 4)), strict=True)):
        write_dicom(f"data/{label}/{index}.dcm", image, PatientID=f"secret{index // 2}")
    assert "secret" not in str(export_and_compare("data", group_by=group_by))
