from pathlib import Path

import numpy as np
import pytest

from keras_fanl import InputError, datasets
from keras_fanl_runtime import filesystem
from tests.helpers import write_npz


def test_load_rejects_truncated_archive():
    Path("truncated.npz").write_bytes(write_npz(Path("full.npz"), (30, 6, 3)).read_bytes()[:5000])
    with pytest.raises(InputError, match=r"truncated\.npz is (damaged|corrupt)"):
        datasets.load("truncated.npz")


def test_load_names_missing_keys():
    np.savez("keys.npz", train_images=np.zeros((2, 4, 4)))
    with pytest.raises(InputError, match="lacks train_labels"):
        datasets.load("keys.npz")


def test_load_suggests_closest_name():
    with pytest.raises(InputError, match="Did you mean 'pathmnist'"):
        datasets.load("pathmist")


def test_load_rejects_archive_over_size_limit(monkeypatch):
    monkeypatch.setattr(filesystem, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match=r"large\.npz.*GiB"):
        datasets.load(write_npz("large.npz", (9, 6, 3)))


def test_digits_splits_cover_all_images():
    sample_counts = [len(split.labels) for split in datasets.load("digits").splits.values()]
    assert sample_counts == [1077, 360, 360]
