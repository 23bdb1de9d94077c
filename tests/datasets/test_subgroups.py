from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_fanl import InputError
from keras_fanl.datasets import subgroups
from keras_fanl.datasets.manifest import read_manifest
from keras_fanl.datasets.subgroups import find_subgroups, partition_cells
from tests.helpers import write_image


def to_lists(partition):
    return [(name, indices.tolist()) for name, indices in partition.items()]


@given(
    st.lists(st.integers(0, 60).map(str) | st.just(""), max_size=90) | st.lists(st.text("aAb 1"))
)
def test_each_sample_is_in_one_subgroup(cells):
    indices = [index for part in partition_cells(cells).values() for index in part]
    assert sorted(indices) == list(range(len(cells)))


def test_names_are_merged_by_case_and_sorted_naturally():
    expected = [("site 2", [1]), ("Site 10", [0, 3]), ("(missing)", [2])]
    assert to_lists(partition_cells(["Site 10", "site 2", "", "SITE 10"])) == expected


def test_continuous_values_are_divided_at_the_quartiles():
    partition = partition_cells([str(age) for age in range(60, 20, -1)])
    expected = {"21 to 30": 10, "31 to 40": 10, "41 to 50": 10, "51 to 60": 10}
    assert {name: len(indices) for name, indices in partition.items()} == expected


def test_rare_values_are_pooled_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(subgroups, "MAX_SUBGROUPS", 1)
    assert to_lists(partition_cells(["a", "b", "b", "c"])) == [("b", [1, 2]), ("(other)", [0, 3])]


def test_columns_are_matched_by_file_also_with_repeated_rows():
    for name in "abc":
        write_image(f"{name}.png", np.zeros((4, 4), np.uint8))
    rows = "file,label,reader\na.png,x,R1\nb.png,y,N/A\na.png,x,R2\nc.png,y,R1"
    Path("list.csv").write_text(rows)
    listing = read_manifest(Path("list.csv"))
    partition = find_subgroups(listing.provenance, listing.paths[::-1], "Reader")
    assert to_lists(partition) == [("R1", [0]), ("R1; R2", [2]), ("(missing)", [1])]
    with pytest.raises(InputError, match=r"file, label, reader\. Received: by='site'"):
        find_subgroups(listing.provenance, listing.paths, "site")
