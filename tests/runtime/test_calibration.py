import json

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from keras_fanl.datasets.splitting import split_validation_indices
from keras_fanl_runtime.calibration import Calibration, fit_default_calibration
from keras_fanl_runtime.conformal import compute_conformal_threshold
from keras_fanl_runtime.drift import compute_fisher_tail
from keras_fanl_runtime.flips import Flips
from keras_fanl_runtime.hesitation import MAX_HESITATION, OOD_HESITATION, STEEPNESS
from keras_fanl_runtime.scaling import apply_temperature
from tests.helpers import to_numpy, to_tensor
from tests.simulation import MIN_COVERAGE, SITES, Site, make_outputs

FORMAT_1_RECORD = {
    "source": "site val",
    "images": 624,
    "temperature": 1.2,
    "target": {"kind": "refer", "value": 0.1, "class_name": None},
    "threshold": 0.97,
    "bound": 0.121,
    "coverage": 0.95,
    "set_floor": 0.3,
    "usual_hesitation": 0.9,
    "fingerprints": [],
}


def make_sample(count, seed, temperature=1.0):
    """Return outputs over five classes that are calibrated at `temperature`, and labels."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (count, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return make_outputs(logits * temperature, rng.random(count) * 1e-3), labels


def fit_site(site, patient_count, seed=0, **arguments):
    outputs, labels, groups, _ = site.draw_sample(patient_count, seed)
    return Calibration.fit(outputs, labels, site.class_names, groups=groups, **arguments)


def measure_set_coverage(calibration, outputs, labels, class_names):
    prediction_sets = calibration.compute_decisions(outputs, class_names)["prediction_set"]
    return prediction_sets[np.arange(len(labels)), labels].mean()


def test_fit_recovers_temperature_and_coverage_at_new_site():
    test_sample = make_sample(2000, 999, temperature=2)
    calibrations = [
        Calibration.fit(*make_sample(500, seed, 2), "abcde", refit_temperature=True)
        for seed in range(60)
    ]
    coverages = [measure_set_coverage(item, *test_sample, "abcde") for item in calibrations]
    assert 0.945 < np.mean(coverages) < 0.96
    assert np.median([item.temperature for item in calibrations]) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("patient_count", [5, 20, 200])
@pytest.mark.parametrize("site_name", SITES)
def test_prediction_sets_cover_new_patients(site_name, patient_count):
    site, coverages = SITES[site_name], []
    for seed in range(40):
        calibration = fit_site(site, patient_count, seed, target=None, refit_temperature=True)
        outputs, labels, *_ = site.draw_sample(201, seed)
        coverages.append(measure_set_coverage(calibration, outputs, labels, site.class_names))
    assert np.mean(coverages) >= MIN_COVERAGE
    assert patient_count < 200 or np.mean(coverages) < 0.98


@pytest.mark.parametrize(("count", "expected"), [(18, 0), (19, 1), (38, 1), (39, 2), (200, 10)])
@pytest.mark.parametrize("patient_size", [1, 30])
def test_conformal_threshold_is_order_statistic_of_patients(count, expected, patient_size):
    scores = np.arange(1.0, count + 1).repeat(patient_size)
    assert compute_conformal_threshold(scores, 0.95, groups=scores) == expected


def test_decisions_give_reason_for_each_referral():
    calibration = Calibration.fit(*make_sample(500, 0), "abcde")
    probabilities = [[0.96, *[0.01] * 4], [0.3, 0.1, 0.1, 0.28, 0.22], [0.2] * 5, [0.2] * 5]
    outputs = make_outputs(np.log(probabilities), np.array([0, 0, 0.99, np.nan]))
    decisions = calibration.compute_decisions(outputs, "abcde")
    assert decisions["refer"].tolist() == [False, True, True, True]
    expected = ["", "ambiguous between a and d", "unlike the training data"]
    assert decisions["reason"][:3].tolist() == expected


def make_sample_at_distance(count, seed, scale):
    """Return a sample whose typical distance is `scale` times the training site's."""
    outputs, labels = make_sample(count, seed)
    odds = (scale * np.linspace(0.1, 1.1, count) / 6) ** STEEPNESS
    return make_outputs(outputs["logits"], odds / (1 + odds)), labels


def test_confident_ood_images_are_referred_with_a_limited_probability():
    sample = make_sample_at_distance(500, 0, scale=1)
    calibration = Calibration.fit(*sample, "abcde", max_hesitation=OOD_HESITATION)
    assert calibration.max_hesitation == OOD_HESITATION
    hesitation = OOD_HESITATION * np.array([1e-4, 0.25, 1.01, 1e3])
    outputs = make_outputs(np.tile([20.0, 0, 1, 0, 0], (4, 1)), hesitation)
    decisions = calibration.compute_decisions(outputs, "abcde")
    assert decisions["reason"].tolist() == ["", "", *["unlike the training data"] * 2]
    assert_allclose(decisions["probabilities"][:, 0], [1, 0.94, 0.85, 0.7], atol=0.01)
    assert_allclose(decisions["probabilities"].sum(axis=1), 1)
    again = calibration.compute_decisions(decisions, "abcde")
    assert_allclose(again["probabilities"], decisions["probabilities"])


@pytest.mark.parametrize(("scale", "is_capped"), [(3, False), (8, True)])
def test_hesitation_limit_rises_at_a_distant_site_up_to_a_cap(scale, is_capped):
    sample = make_sample_at_distance(500, 0, scale)
    calibration = Calibration.fit(*sample, "abcde", max_hesitation=OOD_HESITATION)
    assert (calibration.max_hesitation == MAX_HESITATION) == is_capped
    assert (calibration.referred_fraction > 0.1) == is_capped


def test_fit_stores_finite_values_for_nan_outputs():
    outputs, labels = make_sample(200, 0)
    for values in outputs.values():
        values[:60] = np.nan
    calibration = Calibration.fit(
        outputs, labels, "abcde", refit_temperature=True, flips=Flips(2, 0.1)
    )
    record = json.loads(json.dumps(calibration.to_dict(), allow_nan=False))
    assert Calibration.from_dict(record) == calibration
    assert calibration.referred_fraction == 0.3 < calibration.bound
    assert calibration.compute_decisions(outputs, "abcde")["prediction_set"][:60].all()


@pytest.mark.every_backend
def test_temperature_and_referral_accept_tensors():
    outputs, labels = make_sample(50, 0)
    calibration = Calibration.fit(outputs, labels, "abcde")
    outputs["uncertainty"] *= 1.001  # No score equals the threshold after rounding.
    tensors = {key: to_tensor(values) for key, values in outputs.items()}
    scaled = to_numpy(apply_temperature(tensors["probabilities"], 2.0, keras.ops))
    assert_allclose(scaled, special.softmax(outputs["logits"] / 2, axis=1), atol=1e-6)
    assert_allclose(to_numpy(calibration.should_refer(tensors)), calibration.should_refer(outputs))


@pytest.mark.parametrize("count", [0, 1, 9, 10, 100])
def test_default_calibration_accepts_any_sample_size(count):
    outputs, labels = make_sample(count, 0)
    calibration = fit_default_calibration(outputs, labels, "abcde", "val", np.zeros(count, int))
    assert (calibration.target is None) == (count < 10)
    fraction = calibration.should_refer(outputs).sum() / max(count, 1)
    assert f"referred: {fraction:.1%} of the calibration set" in calibration.format_summary()


def test_summary_reports_referrals_above_target():
    summary = fit_site(Site(ood_rate=0.5), 200).format_summary()
    assert "of 200 patients" in summary
    assert "More images than the target" in summary


def test_format_1_record_keeps_decisions_and_omits_bound():
    calibration = Calibration.from_dict(FORMAT_1_RECORD)
    assert calibration.to_dict().items() >= FORMAT_1_RECORD.items()
    outputs = {"uncertainty": np.array([0.97, 0.98, 0.6]), "hesitation": np.array([0.5, 0, 0.6])}
    assert calibration.should_refer(outputs).tolist() == [False, True, True]
    assert "%" not in calibration.format_summary()


def test_drift_requires_large_and_significant_excess():
    calibration = Calibration.fit(*make_sample(1000, 0), "abcde")
    assert calibration.has_drifted(40, 100)
    assert not calibration.has_drifted(1, 2)
    assert not calibration.has_drifted(700, 10_000)


@given(st.lists(st.integers(0, 300), min_size=4, max_size=4))
def test_fisher_tail_equals_scipy(counts):
    expected = stats.fisher_exact(np.reshape(counts, (2, 2)), alternative="greater").pvalue
    assert compute_fisher_tail(*counts) == pytest.approx(expected, rel=1e-6)


def test_drift_counts_patients_not_images():
    calibration = Calibration.fit(*make_sample(1000, 0), "abcde")
    sizes = np.full(100, 40)
    assert not calibration.has_drifted(np.array([40, 0]), sizes[:2])
    assert calibration.has_drifted(40 * (np.arange(100) < 50), sizes)


@pytest.mark.parametrize("patient_count", [5, 20, 200])
def test_drift_is_rarely_reported_for_same_site(patient_count):
    site, alarm_count = Site(mean_size=20), 0
    for seed in range(100):
        calibration = fit_site(site, patient_count, seed, target=None)
        outputs, _, groups, _ = site.draw_sample(21, seed)
        is_outlier = outputs["hesitation"] > calibration.usual_hesitation
        counts = np.bincount(groups, is_outlier), np.bincount(groups)
        alarm_count += calibration.has_drifted(*counts)
        alarm_count += calibration.has_drifted(is_outlier.sum(), len(groups))
    assert alarm_count <= 2


def test_calibration_half_of_validation_split_is_stable():
    head_indices, calibration_indices = split_validation_indices(np.arange(9))
    assert head_indices.tolist() == [0, 2, 5, 7]
    assert calibration_indices.tolist() == [1, 3, 4, 6, 8]


def test_calibration_half_of_validation_split_has_distinct_patients():
    patients = np.arange(20) % 7
    first, second = (set(patients[indices]) for indices in split_validation_indices(patients))
    assert first | second == set(range(7))
    assert not first & second
