import os
from pathlib import Path

import numpy as np
import pytest

from keras_fanl_runtime.decoding import FORMAT_1_RULE
from keras_fanl_runtime.discovery import find_image_files, iter_image_files
from keras_fanl_runtime.errors import InputError
from tests.helpers import write_dicom
from tests.runtime.decoding.writers import write_report, write_series


def create_files(*names):
    for name in names:
        Path("top", name).parent.mkdir(parents=True, exist_ok=True)
        Path("top", name).touch()


def test_find_image_files_ignores_hidden_and_other_files():
    create_files("b/2.PNG", "a/1.png", "a/._1.png", "Thumbs.db", ".ipynb_checkpoints/1.png")
    assert list(find_image_files(["top"])) == ["top/a/1.png", "top/b/2.PNG"]


def test_find_image_files_rejects_directory_without_images():
    Path("empty").mkdir()
    with pytest.raises(InputError, match="empty contains no image"):
        list(find_image_files(["empty"]))


def test_iter_image_files_reports_each_skipped_file():
    create_files("a.png", "b.heic", "notes", ".hidden")
    os.mkfifo("top/pipe.png")
    os.symlink("absent", "top/link")
    os.symlink(".", "top/cycle")
    skipped = []
    assert list(iter_image_files("top", skipped.append)) == ["top/a.png"]
    assert dict(skipped) == {
        "top/b.heic": ".heic is not a supported image format",
        "top/link": "a broken symbolic link",
        "top/notes": "no suffix, not DICOM",
        "top/pipe.png": "not a regular file",
    }


def test_iter_image_files_lists_only_original_suffixes_under_format_1_rule():
    create_files("a.png", "b.gif", "c.JFIF", "d.jp2")
    assert len(list(iter_image_files("top"))) == 4
    assert list(iter_image_files("top", rule=FORMAT_1_RULE)) == ["top/a.png"]


def test_iter_image_files_yields_series_directory_only_for_volumes():
    write_series("top/a")
    create_files("a/preview.png", "b/volume.nii")
    write_dicom("top/b/enhanced.dcm", np.zeros((2, 4, 4), np.uint8))
    write_report("top/b/report.dcm")
    skipped = []
    paths = list(iter_image_files("top", skipped.append, volumes=True))
    assert paths == ["top/a", "top/b/enhanced.dcm", "top/b/report.dcm", "top/b/volume.nii"]
    assert [file.path for file in skipped] == ["top/a/preview.png"]
    assert len(list(iter_image_files("top"))) == 7
