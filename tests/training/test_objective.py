import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.metrics import log_loss

from keras_fanl.training.objective import make_accuracy_metric, make_loss
from keras_fanl_runtime.tasks import MISSING_LABEL, Task
from tests.helpers import draw_normal, to_numpy, to_tensor


def test_ordinal_targets_are_smoothed_towards_adjacent_grades():
    targets = Task.ORDINAL.make_targets(np.array([0, 1]), 3, 0.1)
    assert_allclose(targets, [[0.9, 0.1, 0], [0.05, 0.9, 0.05]])


@pytest.mark.every_backend
def test_multi_label_loss_and_accuracy_ignore_missing_labels():
    logits, labels = draw_normal(20, 4), np.random.default_rng(1).integers(-1, 2, (20, 4))
    is_known, targets = labels != MISSING_LABEL, Task.MULTI_LABEL.make_targets(labels, 4, 0.1)
    loss = make_loss(Task.MULTI_LABEL)(targets, logits)
    expected = log_loss(labels[is_known], special.expit(logits[is_known])) * is_known.mean()
    assert to_numpy(loss) == pytest.approx(expected, abs=1e-6)
    accuracy = make_accuracy_metric(Task.MULTI_LABEL)(to_tensor(targets), to_tensor(logits))
    assert to_numpy(accuracy) == pytest.approx(np.mean(((logits > 0) == labels)[is_known]))
