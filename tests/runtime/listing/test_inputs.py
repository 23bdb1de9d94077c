import os
from pathlib import Path

from keras_fanl_runtime.listing.inputs import list_inputs


def test_manifest_needs_no_labels_and_keeps_missing_files():
    for name in "ab":
        Path(f"{name} (1).png").touch()
    Path("files.txt").write_text("a (1).png\nb (1).png\nc (1).png\na (1).png")
    expected = [os.path.abspath(f"{name} (1).png") for name in "abc"]
    assert list_inputs(["files.txt"]).paths == expected


def test_masks_are_skipped_in_a_directory_but_not_when_named():
    Path("scans").mkdir()
    for name in "1.png", "1_mask.png":
        Path("scans", name).touch()
    listing = list_inputs(["scans", "scans/1_mask.png"])
    assert listing.paths == ["scans/1.png", "scans/1_mask.png"]
    assert [file.path for file in listing.skipped] == ["scans/1_mask.png"]
