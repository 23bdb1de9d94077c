"""No command replaces a file that it did not write."""

import shutil
from pathlib import Path

import pytest

from keras_fanl_cli.main import main
from keras_fanl_runtime import run_layout
from tests.helpers import make_split, write_image

OTHER_NAMES = [
    *("labels.csv", "scan.png", "logs/curve.png", "logs/events.out.tfevents.1", "cache/index"),
    *("unfinished/checkpoint.npz", "fold1/model.keras", "search.json", "results.json", "best.toml"),
    *("benchmark.json", "runs.csv", "tables.md", "tables.tex", "differences.png"),
    *("savedmodel/saved_model.pb", "model.onnx", "report.html", "evaluation.json"),
    "explanation.png",
]


pytestmark = pytest.mark.usefixtures("eager_execution")


def write_unrelated_files(directory, names):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text('{"tool": "other"}')


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.mark.parametrize("has_record", [True, False])
def test_every_command_refuses_unrelated_files(trained_run, data_file, has_record, capsys):
    for index, (image, label) in enumerate(zip(*make_split(30, 0), strict=True)):
        write_image(f"scans/{label}/{index}.png", image)
    run_files = [name for name in run_layout.RUN_FILES if has_record or name != "run.json"]
    write_unrelated_files("project", [*OTHER_NAMES, *run_files])
    expected, run = read_tree("project"), trained_run.path
    for command in [
        f"train {data_file} --out project",
        f"train {data_file} --out project --overwrite",
        f"train {data_file} --out project --resume",
        f"train {data_file} --out project --overwrite --folds 2",
        f"tune {data_file} --out project",
        f"benchmark {data_file} --out project",
        f"evaluate {run} --out project",
        f"calibrate {run} --out project",
        f"export {run} --out project",
        f"export {run} --format savedmodel --out project/savedmodel",
        f"predict {run} scans --out project/labels.csv",
        f"explain {run} scans/0 --out project/scan.png",
        "inspect scans --out project/labels.csv",
    ]:
        assert main(command.split()) == 1, command
        assert "project" in capsys.readouterr().err, command
        assert read_tree("project") == expected, command


def test_commands_refuse_unrelated_files_inside_a_run(run_directory):
    write_image("scan.png", make_split(1, 0)[0][0])
    shutil.rmtree(run_directory / "logs")
    write_unrelated_files(run_directory, OTHER_NAMES)
    expected = read_tree(run_directory)
    for command in [
        "evaluate run",
        "export run",
        "export run --format savedmodel",
        "explain run scan.png",
        "train digits --out run --overwrite",
    ]:
        assert main(command.split()) == 1, command
        assert read_tree(run_directory) == expected, command
