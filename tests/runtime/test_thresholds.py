import re

import numpy as np
import pytest

from keras_fanl_runtime import thresholds
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.thresholds import Target, select_threshold, should_refer
from tests.simulation import MIN_COVERAGE, SITES, Site

CLASS_NAMES = ["well", "ill"]


def make_uniform_sample(count, seed):
    """Return outputs and labels with uniform uncertainty u and error probability 0.4·u."""
    rng = np.random.default_rng(seed)
    uncertainty, labels = rng.random(count), rng.integers(2, size=count)
    logits = np.eye(2)[labels ^ (rng.random(count) < 0.4 * uncertainty)]
    return {"uncertainty": uncertainty, "hesitation": np.zeros(count), "logits": logits}, labels


def check_bound(target, site, threshold, bound):
    """Return whether `bound` holds for the population of `site`."""
    population = site.get_population()
    is_accepted = ~should_refer(population.outputs, threshold)
    is_missed = is_accepted & population.is_error
    if target.kind == "refer":
        return 1 - is_accepted.mean() <= bound
    if target.kind == "error":
        return is_missed.sum() <= bound * is_accepted.sum()
    in_class = population.labels == site.class_names.index(target.class_name)
    return 1 - (is_missed & in_class).sum() / in_class.sum() >= bound


@pytest.mark.parametrize("kind", ["refer", "error", "sensitivity"])
@pytest.mark.parametrize(("patient_count", "max_rate"), [(5, 0.8), (20, 0.4), (200, 0.15)])
@pytest.mark.parametrize("site_name", SITES)
def test_bound_holds_or_target_is_refused(site_name, patient_count, max_rate, kind, monkeypatch):
    monkeypatch.setattr(thresholds, "_estimate_sample_size", lambda *_: 0)  # Only for messages
    site, failure_count = SITES[site_name], 0
    target = {
        "refer": Target("refer", 0.1),
        "error": Target("error", max_rate),
        "sensitivity": Target("sensitivity", 1 - max_rate, site.class_names[-1]),
    }[kind]
    trial_count = 200 if kind == "refer" else 100
    for seed in range(trial_count):
        outputs, labels, groups, _ = site.draw_sample(patient_count, seed)
        try:
            threshold, bound = select_threshold(target, outputs, labels, site.class_names, groups)
        except InputError:
            continue
        failure_count += not check_bound(target, site, threshold, bound)
    assert 1 - failure_count / trial_count >= MIN_COVERAGE


@pytest.mark.parametrize(
    ("target", "is_valid"),
    [
        (Target("refer", 0.1), lambda t, bound: 1 - t <= bound < 0.12),
        (Target("error", 0.12), lambda t, bound: 0.2 * t <= bound <= 0.12),
        (Target("sensitivity", 0.9, "ill"), lambda t, bound: 1 - 0.2 * t**2 >= bound >= 0.9),
    ],
    ids=["refer", "error", "sensitivity"],
)
def test_bound_is_valid_and_tight_for_independent_images(target, is_valid):
    results = [
        select_threshold(target, *make_uniform_sample(2000, seed), CLASS_NAMES)
        for seed in range(400)
    ]
    assert np.mean([is_valid(*result) for result in results]) >= MIN_COVERAGE
    assert np.median([threshold for threshold, _ in results]) > 0.35


def test_referral_bound_holds_with_ties():
    is_valid = []
    for seed in range(400):
        outputs, labels = make_uniform_sample(200, seed)
        outputs["uncertainty"] = np.ceil(outputs["uncertainty"] * 30) / 30
        threshold, bound = select_threshold(Target(), outputs, labels, CLASS_NAMES)
        is_valid.append(1 - threshold <= bound)
    assert np.mean(is_valid) >= MIN_COVERAGE


@pytest.mark.parametrize(
    ("key", "value"), [("hesitation", 0.6), ("hesitation", np.nan), ("uncertainty", np.nan)]
)
def test_referral_bound_includes_unconditional_referrals(key, value):
    outputs, labels = make_uniform_sample(1000, 0)
    outputs[key][:460] = value
    threshold, bound = select_threshold(Target(), outputs, labels, CLASS_NAMES)
    assert should_refer(outputs, threshold).mean() == 0.46 < bound < 0.5


def test_error_bound_excludes_unconditional_referrals():
    outputs, labels = make_uniform_sample(1000, 0)
    outputs["hesitation"][outputs["logits"].argmax(axis=1) == labels] = 0.6
    with pytest.raises(InputError, match=r"at least 100\.00% at every"):
        select_threshold(Target("error", 0.3), outputs, labels, CLASS_NAMES)


def test_error_target_rejects_sample_without_accepted_images():
    outputs, labels = make_uniform_sample(100, 0)
    outputs["hesitation"] += 0.6
    with pytest.raises(InputError, match="all 100 images are referred"):
        select_threshold(Target("error", 0.3), outputs, labels, CLASS_NAMES)


@pytest.mark.parametrize(
    ("target", "count", "message"),
    [
        (Target("sensitivity", 0.99, "ill"), 100, "at least 299 images of class 'ill'"),
        (Target("sensitivity", 0.99, "ill"), 0, "at least 299 images of class 'ill'"),
        (Target("sensitivity", 0.9, "other"), 100, "class_name='other'"),
        (Target("error", 0.001), 500, "at least 5,296"),
        (Target("error", 0.05), 1000, "needs about"),
        (Target("error", 0.005), 5000, "unattainable"),
        (Target("refer", 0.01), 50, "at least 100 images"),
    ],
)
def test_unsupported_target_is_refused(target, count, message):
    with pytest.raises(InputError, match=message):
        select_threshold(target, *make_uniform_sample(count, 0), CLASS_NAMES)


def test_refusal_counts_patients_not_images():
    outputs, _ = make_uniform_sample(400, 0)
    labels, groups = outputs["logits"].argmax(axis=1), np.arange(400) // 40
    with pytest.raises(InputError, match=r"at least 263 patients.*Received: 10 patients"):
        select_threshold(Target("error", 0.02), outputs, labels, CLASS_NAMES, groups)


def test_required_patient_count_is_sufficient():
    site, target = Site(margin=10), Target("error", 0.05)
    outputs, labels, groups, _ = site.draw_sample(20, 0)
    with pytest.raises(InputError) as refusal:
        select_threshold(target, outputs, labels, CLASS_NAMES, groups)
    copy_count = -(-int(re.search(r"at least (\d+)", str(refusal.value))[1]) // 20)
    indices = np.tile(np.arange(len(labels)), copy_count)
    groups = groups[indices] + 20 * np.repeat(np.arange(copy_count), len(labels))
    outputs = {key: values[indices] for key, values in outputs.items()}
    assert select_threshold(target, outputs, labels[indices], CLASS_NAMES, groups)[1] <= 0.05


@pytest.mark.parametrize(
    ("target", "bound", "expected"),
    [
        (Target("refer", 0.1), 0.1211, "at most 12.2%"),
        (Target("error", 0.02), 0.01841, "at most 1.85%"),
        (Target("sensitivity", 0.9, "ill"), 0.91239, "at least 91.23%"),
    ],
)
def test_format_bound_rounds_conservatively(target, bound, expected):
    assert expected in target.format_bound(bound)
