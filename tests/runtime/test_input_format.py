import json

import numpy as np
import pytest

from keras_fanl_runtime.decoding import FORMAT_1_RULE
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import InputFormat

FORMAT = InputFormat(
    (4, 5, 1), "measured", (-9, 9), (-20, 20), dicom_modality="CT", min_16_bit_peak=0
)


def test_record_round_trips_through_json():
    assert InputFormat.from_record(json.loads(json.dumps(FORMAT.to_record()))) == FORMAT


def test_from_record_defaults_to_format_1_rule():
    keys = "input_shape", "units", "pixel_range", "seen_range"
    input_format = InputFormat.from_record({key: FORMAT.to_record()[key] for key in keys})
    assert (input_format.rule, input_format.dicom_modality) == (FORMAT_1_RULE, None)


def test_from_record_rejects_unknown_rule():
    with pytest.raises(InputError, match="reading_rule='format-99'"):
        InputFormat.from_record(FORMAT.to_record() | {"reading_rule": "format-99"})


def test_fit_range_ignores_outliers_and_keeps_other_fields():
    images = np.random.default_rng(0).normal(size=(100, 4, 5, 1))
    images[0, 0, 0] = 3000
    fitted = FORMAT.fit_range(images)
    assert fitted.pixel_range == pytest.approx(np.percentile(images, [0.5, 99.5]))
    assert fitted.seen_range == (images.min(), 3000)
    assert (fitted.dicom_modality, fitted.min_16_bit_peak) == ("CT", 0)


@pytest.mark.parametrize(
    ("value_range", "expected", "expected_format_1"),
    [
        ((10, 200), (0, 255), (0, 255)),
        ((0, 16), (0, 16), (0, 16)),
        ((239, 255), (239, 255), (0, 255)),
    ],
)
def test_fit_range_narrows_underused_display_range(value_range, expected, expected_format_1):
    images = np.linspace(*value_range, 20).reshape(1, 4, 5, 1)
    assert InputFormat.fit(images, "display").pixel_range == expected
    format_1 = InputFormat((4, 5, 1), rule=FORMAT_1_RULE)
    assert format_1.fit_range(images).pixel_range == expected_format_1
