import base64
import csv
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

import keras_fanl
from keras_fanl import InputError, Target, datasets
from keras_fanl.runs import evaluation
from keras_fanl.uncertainty import baselines
from keras_fanl.workflows import evaluate as evaluate_module
from tests.helpers import CLASS_NAMES, make_split, write_image


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def read_rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def output_directory(trained_run, tmp_path_factory):
    """The outputs of one full evaluation, with small corrupted and OOD sets."""
    directory = tmp_path_factory.mktemp("evaluation")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(evaluation, "MAX_SUBSET_SIZE", 16)
        keras_fanl.evaluate(trained_run, ensemble=[trained_run], out=directory)
    return directory


@pytest.fixture(scope="module")
def results(output_directory):
    return json.loads((output_directory / "evaluation.json").read_bytes())


@pytest.fixture(scope="module")
def page(output_directory):
    return ParsedPage(output_directory / "report.html")


@pytest.fixture(scope="module")
def predictions(trained_run, data_file):
    images, labels = datasets.load(data_file).split("test")
    outputs = trained_run.predict(images)
    return outputs, labels, outputs["logits"].argmax(axis=1) != labels


@pytest.fixture
def metrics_only(monkeypatch, eager_execution):
    """Skip tracing and the report, which take most of the time of `evaluate`."""
    monkeypatch.setattr(evaluate_module, "render_report", lambda *_: "report")


def test_metrics_equal_those_of_training(results, trained_run):
    expected = json.loads((trained_run.path / "metrics.json").read_bytes())["test"]
    # Applying a temperature of 1 rounds the probabilities again.
    expected |= {key: pytest.approx(expected[key]) for key in ("ece", "brier", "nll")}
    assert results["metrics"] == expected


def test_error_aurocs_match_scikit_learn(results, predictions, trained_run, data_file):
    outputs, labels, is_error = predictions
    images = datasets.load(data_file).split("test").images
    logits = trained_run.model.predict_on_batch(images)["logits"]  # The baselines have no flips.
    confidence = special.softmax(logits.astype(float), axis=1).max(axis=1)
    expected = {
        "verdict": roc_auc_score(is_error, outputs["uncertainty"]),
        "ensemble": roc_auc_score(logits.argmax(axis=1) != labels, -confidence),
    }
    for name, auroc in expected.items():
        score = results["scores"][name]
        assert score["auroc"] == pytest.approx(auroc)
        low, high = score["intervals"]["auroc"]
        assert low < score["auroc"] < high


def test_scores_report_forward_passes(results, predictions):
    expected = {"verdict": round(float(predictions[0]["passes"].mean()), 2)}
    expected |= {"π, fanl5": 1, "MC dropout": 20, "flip averaging": 8, "ensemble": 2}
    assert {name: results["scores"][name]["passes"] for name in expected} == expected


def test_missed_errors_are_counted_by_class(results, predictions):
    outputs, labels, is_error = predictions
    expected = np.bincount(labels[is_error & ~outputs["refer"]], minlength=3).tolist()
    assert [row["missed"] for row in results["referral"]["per_class"].values()] == expected


def test_accuracy_has_one_value_and_one_interval(results):
    verdict = results["scores"]["verdict"]
    assert verdict["accuracy"] == results["metrics"]["accuracy"]
    assert verdict["intervals"]["accuracy"] == results["intervals"]["accuracy"]


def test_full_evaluation_includes_corrupted_and_ood_images(results):
    assert len(results["shifts"]) == 1 + 4 * 3
    assert results["foreign"]["referred"] >= 0.99 * results["foreign"]["images"]
    assert results["foreign"]["hesitation_auroc"] > 0.99


def test_report_contains_results_and_figures(page, results):
    assert f"right on {results['metrics']['accuracy']:.1%}" in page.text
    low, high = results["intervals"]["per_class"][CLASS_NAMES[1]]["sensitivity"]
    assert f"({low:.1%}–{high:.1%})" in page.text
    titles = {attrs["alt"] for tag, attrs in page.tags if tag == "img"}
    assert {"Confusion matrix", "ROC curves", "Reliability", "Attention maps"} <= titles


def test_report_keeps_internals_in_the_appendix(page):
    body, appendix = page.text.split("Appendix")
    assert not any(term in body for term in ("π", "γ", "AURC", "ECE", "MC dropout"))
    assert appendix.count("π is ") == 1
    assert "set coverage" not in page.text.lower()


def test_report_names_the_most_confident_error_beside_its_heatmap(page, predictions):
    outputs, _, is_error = predictions
    name = f"test[{np.where(is_error, outputs['uncertainty'], np.inf).argmin()}]"
    assert (
        page.text.partition("Most confident errors")[2].partition("Label:")[0].split()[-1] == name
    )
    assert f"Heatmap of {name}" in {attrs.get("alt") for _, attrs in page.tags}


def test_predictions_file_equals_predict_and_escapes_formulas(output_directory, predictions):
    outputs, labels, _ = predictions
    rows = read_rows(output_directory / "predictions.csv")
    class_columns = [f"probability:{name}" for name in CLASS_NAMES]
    first_columns = ["file", "group", "true_label", "label", "probability", "uncertainty", "refer"]
    assert list(rows[0]) == first_columns + class_columns
    assert [row["file"] for row in rows] == [f"test[{index}]" for index in range(len(labels))]
    cells = np.array(["'=1+1", *CLASS_NAMES[1:]])
    assert [row["true_label"] for row in rows] == cells[labels].tolist()
    assert [row["label"] for row in rows] == cells[outputs["logits"].argmax(axis=1)].tolist()
    assert [row["refer"] == "true" for row in rows] == outputs["refer"].tolist()
    probabilities = [[float(row[column]) for column in class_columns] for row in rows]
    np.testing.assert_allclose(probabilities, outputs["probabilities"], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "column", "sign"),
    [("label_errors", "label_probability", 1), ("outliers", "outlier_score", -1)],
)
def test_audit_files_rank_training_and_test_images(output_directory, results, name, column, sign):
    rows = read_rows(output_directory / f"{name}.csv")
    assert (sign * np.diff([float(row[column]) for row in rows]) >= 0).all()
    for split, count in ("train", 500), ("test", 300):
        flags = [row["flagged"] == "true" for row in rows if row["split"] == split]
        assert (len(flags), sum(flags)) == (count, results["audit"][split][name])


@pytest.mark.usefixtures("metrics_only")
def test_quick_evaluation_skips_mc_dropout_and_samples_the_training_split(trained_run, monkeypatch):
    monkeypatch.delattr(baselines, "make_mc_dropout_model")
    monkeypatch.setattr(evaluate_module, "MAX_QUICK_AUDIT_SIZE", 50)
    results = keras_fanl.evaluate(trained_run, quick=True, out="out")
    assert "MC dropout" not in results["scores"]
    assert results["audit"]["train"]["images"] == 50


def test_report_escapes_class_names(page):
    assert all(name in page.text for name in CLASS_NAMES)
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = {attrs["alt"]: attrs["src"] for tag, attrs in page.tags if tag == "img"}
    svg = base64.b64decode(sources["ROC curves"].partition(",")[2]).decode()
    assert "_costs $5 to $^" in svg
    assert "<script" not in svg


@pytest.mark.usefixtures("metrics_only")
def test_evaluate_excludes_calibration_images_of_new_site(run_directory, trained_run):
    images, labels = make_split(260, 9)
    # The class order differs from the run's, so classes must be matched by name.
    np.savez("site.npz", images=images, labels=2 - labels, class_names=CLASS_NAMES[::-1])
    keras_fanl.calibrate(run_directory, "site.npz", images=200, target=Target("refer", 0.3))
    run = keras_fanl.load(run_directory)
    assert run.calibrations[0] == trained_run.calibration
    assert 0.25 < run.predict(images)["refer"].mean() < 0.35

    results = keras_fanl.evaluate(run, "site.npz", quick=True)
    assert (results["metrics"]["images"], results["data"]["left_out"]) == (60, 200)
    assert results["metrics"]["accuracy"] > 0.7


@pytest.mark.usefixtures("metrics_only")
def test_evaluate_reports_patients_and_subgroups_of_a_manifest(trained_run):
    images, labels = make_split(6, 4)
    rows = ["file,finding,owner,split,Site"]
    for patient, copy in np.ndindex(6, 5):
        image = images[patient].copy()
        image[0, 0, 0] += copy  # Distinct files with the same prediction
        write_image(f"{patient}-{copy}.png", image)
        label, site = CLASS_NAMES[labels[patient]], "AB"[patient // 4]
        rows.append(f"{patient}-{copy}.png,{label},P{patient},test,{site}")
    Path("site.csv").write_text("\n".join(rows), encoding="utf-8")
    settings = {"label_column": "finding", "group_column": "owner", "by": "site"}
    results = keras_fanl.evaluate(trained_run, "site.csv", quick=True, out="out", **settings)
    assert (results["data"]["patients"], results["metrics"]["images"]) == (6, 30)
    expected = stats.binomtest(round(6 * results["metrics"]["accuracy"]), 6).proportion_ci()
    assert results["intervals"]["accuracy"] == pytest.approx(expected)
    assert results["by_patient"]["metrics"]["images"] == 6
    assert results["by_patient"]["intervals"]["accuracy"] == pytest.approx(expected)

    rows = read_rows("out/predictions.csv")
    assert [(Path(x["file"]).name, x["group"]) for x in rows[4:6]] == [
        ("0-4.png", "P0"),
        ("1-0.png", "P1"),
    ]
    is_correct = np.array([row["label"] == row["true_label"] for row in rows])
    for site, patient_count, part in ("A", 4, is_correct[:20]), ("B", 2, is_correct[20:]):
        subgroup = results["by"]["site"][site]
        assert (subgroup["patients"], subgroup["metrics"]["accuracy"]) == (
            patient_count,
            part.mean(),
        )


def test_evaluate_rejects_subgroups_without_a_manifest(trained_run):
    with pytest.raises(InputError, match="by='site'"):
        keras_fanl.evaluate(trained_run, by="site", out="out")


@pytest.mark.parametrize("name", ["evaluation.json", "report.html", "predictions.csv"])
def test_evaluate_rejects_unrelated_output_before_reading_data(trained_run, name):
    Path(name).write_text("unrelated")
    with pytest.raises(InputError, match=name):
        keras_fanl.evaluate(trained_run, "absent.npz", out=".")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "unrelated")]


def test_evaluate_rejects_training_split(trained_run):
    with pytest.raises(InputError, match="split='train'"):
        keras_fanl.evaluate(trained_run, split="train", out="out")


def test_rejected_calibration_leaves_run_unchanged(run_directory):
    run, expected = keras_fanl.load(run_directory), (run_directory / "calibration.json").read_text()
    with pytest.raises(InputError, match="test split"):
        keras_fanl.calibrate(run, split="test")
    with pytest.raises(InputError, match="needs at least"):
        keras_fanl.calibrate(run, target=Target("error", 0.001))
    assert (run_directory / "calibration.json").read_text() == expected
    assert keras_fanl.calibrate(run).calibration.images == 400  # The validation split
