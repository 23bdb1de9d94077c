from pathlib import Path

import pytest

from keras_fanl_cli.main import main
from tests.datasets.helpers import write_images


@pytest.fixture(autouse=True)
def _write_dataset():
    stems = [f"data/{'ab'[index % 2]}/p{index // 2}/{index}" for index in range(20)]
    write_images(f"{stem}{suffix}.png" for stem in stems for suffix in ("", "_mask"))


def test_inspect_prints_roles_counts_and_every_skipped_file(capsys):
    assert main(["inspect", "data", "--class-order", "b,a"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "data: 20 images of 4×4×1, binary, split by patient"
    assert lines[1:3] == ["level 1 (a, b) class", "level 2 (p0, p1, p2, p3, ...) patient"]
    assert [line.split()[0] for line in lines[5:9]] == ["b", "a", "all", "patients"]
    assert sum(line.endswith("_mask.png") for line in lines) == 20


def test_inspect_replaces_only_its_own_output(capsys):
    for _ in range(2):
        assert main(["inspect", "data", "--out", "samples.csv"]) == 0
    assert len(Path("samples.csv").read_text().splitlines()) == 21
    Path("labels.csv").write_text("file,label,split,group")
    assert main(["inspect", "data", "--out", "labels.csv"]) == 1
    assert "labels.csv exists" in capsys.readouterr().err
    assert Path("labels.csv").read_text() == "file,label,split,group"
