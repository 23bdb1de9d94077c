import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_fanl.augmentation import MODALITIES
from keras_fanl_cli.main import build_parser, main
from tests.helpers import CLASS_NAMES, make_split, run_python, write_image, write_npz


def run_command(*arguments):
    return main(list(map(str, arguments)))


def write_images(directory, images):
    for index, image in enumerate(images):
        write_image(f"{directory}/{index:03}.png", image)


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("eager_execution")
def test_train_calibrate_and_evaluate_print_their_results(capsys, monkeypatch):
    write_npz("own.npz", (70, 40, 30))
    assert run_command("train", "own.npz", "--epochs", 1, "--attention", "SE") == 0
    output = capsys.readouterr()
    assert "--modality" in output.err
    assert "in float32" in output.err
    assert "test: accuracy" in output.out
    assert run_command("calibrate", "runs/own", "--refer", "25%") == 0
    assert "95% confidence" in capsys.readouterr().out
    assert run_command("evaluate", "runs/own", "--quick") == 0
    assert "Specificity" in capsys.readouterr().out


@pytest.mark.usefixtures("eager_execution")
def test_evaluate_prints_json_to_a_cp1252_stream(run_directory, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert run_command("evaluate", run_directory, "--quick", "--json") == 0
    results = json.loads(sys.stdout.buffer.getvalue())
    assert results["metrics"]["images"] == 300
    assert "π, mean" in results["scores"]


def test_predict_classifies_readable_files_and_names_the_others(trained_run, capsys):
    images, _ = make_split(300, 6)
    write_images("=slides", images)
    Path("=slides/broken.png").write_text("not an image")
    Path("=slides/scan.xyz").write_text("an unknown format")
    assert run_command("predict", trained_run.path, "=slides", "--out", "out.csv") == 1
    errors = capsys.readouterr().err
    assert "=slides/broken.png" in errors
    assert "Skipped =slides/scan.xyz" in errors
    assert "1 unreadable, 1 skipped" in errors
    assert "drifted" not in errors

    rows, expected = read_rows("out.csv"), trained_run.predict(images)
    assert list(rows[0]) == ["file", "label", "probability", "uncertainty", "refer", "reason"]
    assert rows[0]["file"] == "'=slides/000.png"
    assert {row["label"] for row in rows} == {"'=1+1", *CLASS_NAMES[1:]}
    assert [row["refer"] for row in rows] == np.where(expected["refer"], "true", "false").tolist()
    probabilities = [float(row["probability"]) for row in rows]
    assert probabilities == pytest.approx(expected["probability"], 1e-4)


def test_predict_reports_drift_and_quotes_file_names(trained_run, capsys):
    write_images(
        "other", np.random.default_rng(0).integers(256, size=(20, 30, 30, 3), dtype="uint8")
    )
    Path("other/000.png").rename('other/a,"b"\r=c.png')
    assert run_command("predict", trained_run.path, "other", "--details", "--out", "out.csv") == 0
    assert "have drifted" in capsys.readouterr().err
    assert read_rows("out.csv")[-1]["file"] == 'other/a,"b"\r=c.png'
    assert float(read_rows("out.csv")[0]["hesitation"]) > 0.5


def test_predict_reads_a_manifest_and_replaces_its_own_output(trained_run):
    write_images("images", make_split(4, 0)[0])
    Path("cases.csv").write_text("scan;age\n003;61\n001;54\n")
    options = ["--path-column", "scan", "--image-directory", "images", "--out", "out.csv"]
    for _ in range(2):
        assert run_command("predict", trained_run.path, "cases.csv", *options) == 0
    assert [Path(row["file"]).name for row in read_rows("out.csv")] == ["003.png", "001.png"]


def test_explain_writes_an_image(run_directory):
    write_images("scans", make_split(2, 0)[0])
    assert run_command("explain", run_directory, "scans") == 0
    with Image.open(run_directory / "explanation.png") as image:
        assert image.width > image.height > 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "pathmist"], "Did you mean 'pathmnist'"),
        (["train", "digits", "--modality", "x-ray"], "modality='x-ray'"),
        (["train", "digits", "--epochs", "0"], "epochs=0"),
        (["train", "digits", "--out", "."], "contains other files: kept.csv"),
        (["evaluate", "nowhere"], "run='nowhere'"),
        (["evaluate", "RUN", "digits"], "(8, 8, 1)"),
        (["predict", "RUN", "absent.png", "--out", "new.csv"], "No image could be read"),
        (["predict", "RUN", "absent.png", "--out", "kept.csv"], "kept.csv exists"),
        (["predict", "RUN", "b.png", "--out", "a.png"], "must be a .csv file"),
        (["calibrate", "RUN", "--sensitivity", "=1+1=99.9%"], "at least 2,995"),
    ],
)
def test_invalid_input_prints_an_error_and_changes_no_file(trained_run, capsys, arguments, message):
    Path("kept.csv").write_text("earlier results")
    assert run_command(*(trained_run.path if x == "RUN" else x for x in arguments)) == 1
    assert message in capsys.readouterr().err
    assert [(p.name, p.read_text()) for p in Path().iterdir()] == [("kept.csv", "earlier results")]


def test_help_imports_neither_keras_nor_numpy():
    imports = run_python("-X", "importtime", "-m", "keras_fanl_cli", "train", "--help").stderr
    assert not {"keras", "numpy"} & {line.split()[-1] for line in imports.splitlines()}


def test_help_lists_every_modality(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["train", "--help"])
    text = capsys.readouterr().out
    assert all(name in text for name in MODALITIES)


def test_missing_extra_prints_the_install_command():
    code = "import sys; sys.modules['sklearn'] = None; import keras_fanl_cli.__main__"
    process = run_python("-c", code, "train", "digits", check=False)
    assert process.returncode == 1
    assert process.stderr == "keras-fanl: the command line needs: pip install 'keras-fanl[train]'\n"
