import logging
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from sklearn import metrics

import keras_fanl
from keras_fanl import InputError, benchmarking, datasets
from keras_fanl.benchmarking import runner
from keras_fanl.benchmarking.costs import count_multiply_adds, measure_costs
from keras_fanl.benchmarking.records import REQUIRED_COLUMNS, read_records, write_records
from keras_fanl.benchmarking.trial import run_trial
from keras_fanl.benchmarking.variants import VARIANTS, configure_variant
from keras_fanl.datasets.subset import make_subset
from keras_fanl.layers import FANL
from keras_fanl.models import FANLCNN
from keras_fanl.training import Config
from keras_fanl.training.model_factory import build_network
from tests.helpers import CLASS_NAMES, make_dataset, make_split

MINIMAL_SETTINGS = {"epochs": 1, "widths": (4, 4, 8, 8, 8), "variants": ["cnn"], "seeds": [1]}


@pytest.fixture(scope="module")
def finished_benchmark(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmark")
    dataset = make_dataset(name="bloodmnist")
    keras_fanl.benchmark(dataset, directory, predictions=True, **MINIMAL_SETTINGS)
    return directory


def test_benchmark_resumes_reproducibly_and_rejects_changed_settings(
    finished_benchmark, monkeypatch, caplog
):
    def interrupt_first_trial(config, *arguments):
        started_runs.append((config.attention, config.seed))
        if len(started_runs) == 1:
            raise KeyboardInterrupt
        return run_trial(config, *arguments)

    started_runs, dataset = [], make_dataset(name="bloodmnist")
    shutil.copytree(finished_benchmark, "out")
    monkeypatch.setattr(runner, "run_trial", interrupt_first_trial)
    settings = {**MINIMAL_SETTINGS, "variants": ["cnn", "se"]}
    with caplog.at_level(logging.INFO, "keras_fanl"), pytest.raises(KeyboardInterrupt):
        keras_fanl.benchmark(dataset, "out", **settings)
    assert "Run 1 of 1: se, seed 1. Estimated time remaining: 0:0" in caplog.text
    summary = keras_fanl.benchmark(dataset, "out", **settings)
    assert started_runs == [("se", 1), ("se", 1)]
    config = configure_variant(Config.resolve(None, epochs=1, widths=settings["widths"]), "se", 1)
    expected = run_trial(config, dataset, "test").row["ece"]
    assert summary.runs["se"][0]["ece"] == float(f"{expected:.6g}")
    file_names = {path.name for path in Path("out").iterdir()}
    assert {"tables.md", "tables.tex", "differences.png"} <= file_names

    records = Path("out/runs.csv").read_bytes()
    for data, overrides in (
        (dataset, {"epochs": 2}),
        (dataset, {"split": "val"}),
        (make_dataset((9, 9)), {}),
    ):
        with pytest.raises(InputError, match="data or settings"):
            keras_fanl.benchmark(data, "out", **{**settings, **overrides})
    assert Path("out/runs.csv").read_bytes() == records


@pytest.mark.parametrize(
    "name",
    ["runs.csv", "tables.md", "tables.tex", "differences.png", "heatmaps.png", "models/se.keras"],
)
def test_benchmark_keeps_foreign_file_in_its_own_directory(finished_benchmark, name):
    path = shutil.copytree(finished_benchmark, Path("out")) / name
    # A valid `runs.csv` that a user has edited
    content = Path("out/runs.csv").read_bytes().replace(b"\n", b"\r\n")
    path.write_bytes(content)
    settings = {**MINIMAL_SETTINGS, "variants": ["cnn", "se"]}
    with pytest.raises(InputError, match=path.name):
        keras_fanl.benchmark(make_dataset(name="bloodmnist"), "out", **settings)
    assert path.read_bytes() == content
    assert len(read_records(Path("out/runs.csv"))) == 1


def test_row_scores_match_written_predictions(finished_benchmark):
    data = make_dataset()
    (row,) = read_records(finished_benchmark / "runs.csv")
    (file,) = finished_benchmark.glob("predictions/*.csv")
    probabilities, labels = np.loadtxt(file, delimiter=",")[:, 1:], data.split("test").labels
    predicted = probabilities.argmax(axis=1)
    assert row["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    expected = metrics.roc_auc_score(predicted != labels, -probabilities.max(axis=1))
    assert row["error_auroc"] == pytest.approx(expected)

    np.savez("bloodmnist.npz", test_labels=labels[:, None])
    evaluator = pytest.importorskip("medmnist").Evaluator("bloodmnist", "test", root=".")
    assert (row["auc"], row["accuracy"]) == pytest.approx(tuple(evaluator.evaluate(probabilities)))
    assert file.name == evaluator.get_standard_evaluation_filename(
        evaluator.evaluate(probabilities), "cnn-1"
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"variants": ["fanl", "vit"]}, "vit"), ({"seeds": []}, "seeds"), ({"split": "train"}, "val")],
)
def test_benchmark_rejects_invalid_argument_without_writing(overrides, message):
    with pytest.raises(InputError, match=message):
        keras_fanl.benchmark(make_dataset(), "out", **{**MINIMAL_SETTINGS, **overrides})
    assert not Path("out").exists()


@pytest.mark.parametrize(("predictions", "expected_count"), [(False, 20), (True, 25)])
def test_benchmark_scores_training_copies_only_for_medmnist(
    monkeypatch, predictions, expected_count
):
    def check_test_split(config, dataset, *_):
        assert len(dataset.split("test").labels) == expected_count
        raise KeyboardInterrupt

    train, val, test = (make_split(count, count, (8, 8)) for count in (40, 30, 25))
    test[0][:5], test[1][:5] = train[0][:5], train[1][:5]
    monkeypatch.setattr(runner, "estimate_run_seconds", lambda *_: 0)
    monkeypatch.setattr(runner, "run_trial", check_test_split)
    dataset = datasets.from_arrays(train, val, test)
    with pytest.raises(KeyboardInterrupt):
        keras_fanl.benchmark(dataset, "out", predictions=predictions, **MINIMAL_SETTINGS)


def test_variants_build_distinct_networks():
    dataset, layer_configs = make_dataset(), set()
    base = Config.resolve(None, widths=MINIMAL_SETTINGS["widths"])
    for variant in VARIANTS:
        network = build_network(configure_variant(base, variant, 0), dataset)
        configs = [layer.get_config() for layer in network.layers]
        layer_configs.add(str([config for config in configs if "units" not in config]))
    assert len(layer_configs) == len(VARIANTS)
    assert set().union(*benchmarking.STUDIES.values()) == set(VARIANTS)


def test_only_the_normalized_variant_departs_from_the_paper_form():
    base = Config(model={"normalize": True})
    configs = {variant: configure_variant(base, variant, 0) for variant in VARIANTS}
    fanl_configs = {name: config for name, config in configs.items() if config.attention == "fanl"}
    normalized = [name for name, config in fanl_configs.items() if config.model["normalize"]]
    assert normalized == ["fanl-normalized"]


def test_measure_costs_matches_closed_form():
    blocks = zip((28, 14, 7, 3, 3), (3, 16, 32, 64, 128), (16, 32, 64, 128, 256), strict=True)
    expected = sum(size**2 * 9 * in_channels * filters for size, in_channels, filters in blocks)
    expected += 256 * 512 + 512 * 256 + 256 * 128 + 128 * 9
    costs = measure_costs(FANLCNN((28, 28, 3), 9, "se"))
    assert (costs["parameters"], costs["multiply_adds"]) == (692_361 + 7040, expected + 7040)
    assert costs["latency_ms"] > 0


@pytest.mark.parametrize(
    ("make_layer", "expected"),
    [
        (lambda: keras.layers.DepthwiseConv2D(3, depth_multiplier=2), 4 * 9 * 8 * 2),
        (lambda: keras.layers.EinsumDense("bhwc,cnk->bhwnk", (4, 4, 2, 3)), 16 * 8 * 6),
        (lambda: keras.Sequential([keras.layers.ReLU(), keras.layers.Dense(5)]), 16 * 8 * 5),
        # σ for two descriptors, the channel gate, and the 7×7 convolution of two maps
        (lambda: FANL(membership_only=True), 2 * (8 * 2 + 2) + 2 * 8 * 2 + 16 * 49 * 2),
    ],
    ids=["depthwise", "einsum", "nested model", "sublayers"],
)
def test_count_multiply_adds_matches_closed_form(make_layer, expected):
    inputs, layer = keras.Input(batch_shape=(1, 4, 4, 8)), make_layer()
    layer(inputs)
    assert count_multiply_adds(layer, inputs) == expected


def test_records_round_trip():
    row = {**dict.fromkeys(REQUIRED_COLUMNS, 0.25), "variant": "cnn", "split": "val"}
    row |= {f"f1: {name}": 0.5 for name in [*CLASS_NAMES, 'a,"b"\nc']}
    write_records(Path("runs.csv"), [row])
    assert read_records(Path("runs.csv")) == [row]


def test_read_records_rejects_duplicate_run():
    write_records(Path("runs.csv"), [dict.fromkeys(REQUIRED_COLUMNS, 1)] * 2)
    with pytest.raises(InputError, match="two rows"):
        read_records(Path("runs.csv"))


@pytest.fixture
def full_dataset():
    images = np.arange(40_000, dtype="float32").reshape(-1, 1, 1, 1)
    labels = np.arange(40_000) % 10 % 9
    return datasets.from_arrays((images, labels), test=(-images[:9], labels[:9]))


def test_subset_is_balanced_and_keeps_test_split(full_dataset):
    data = make_subset(full_dataset, None, 0)
    train, val = (np.ravel(data.split(name).images[:]) for name in ("train", "val"))
    assert (len(train), len(val), len({*train, *val})) == (21_000, 4_500, 25_500)
    assert np.ptp(data.count_classes("train")) <= 1
    assert data.split("test") is full_dataset.split("test")
    assert (
        data.sha256
        == make_subset(full_dataset, None, 0).sha256
        != make_subset(full_dataset, None, 1).sha256
    )


def test_subset_reads_and_validates_index_file(full_dataset):
    np.savez("valid", **{"pathmnist_30k.train": [5, 7], "pathmnist_30k.val": [1]})
    selected = make_subset(full_dataset, Path("valid.npz"), 0).split("train").images[:]
    assert np.ravel(selected).tolist() == [5, 7]
    for val, message in ([5], "in both"), ([40_000], "from 0 to 39999"):
        np.savez("invalid", train=[5, 7], val=val)
        with pytest.raises(InputError, match=message):
            make_subset(full_dataset, Path("invalid.npz"), 0)
