import numpy as np
from numpy.testing import assert_allclose

from keras_fanl import report
from keras_fanl_runtime.tasks import MISSING_LABEL

LABELS = np.array([[1], [0], [MISSING_LABEL], [MISSING_LABEL]])
PROBABILITIES = np.array([[0.9], [0.1], [0.99], [0.6]])


def test_roc_curves_exclude_missing_labels():
    legend = report.roc_curves(LABELS, PROBABILITIES, ["finding"]).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["finding (1.000)"]


def test_reliability_diagram_excludes_missing_labels():
    markers = report.reliability_diagram(LABELS, PROBABILITIES).axes[0].collections[0]
    assert_allclose(markers.get_offsets(), [[0.9, 1]])
