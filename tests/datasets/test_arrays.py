import numpy as np
import pytest

from keras_fanl import InputError, datasets
from tests.helpers import make_split, write_npz


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"val_labels": np.full(6, 7)}, "val label 7 is out of range"),
        ({"train_labels": np.full(9, -1)}, "label -1 is out of range"),
        ({"train_labels": np.full(9, 0.5)}, "must be integers"),
        ({"train_labels": np.zeros(4, int)}, "9 images but labels of shape"),
        ({"train_images": np.full((9, 12, 12, 3), np.nan)}, "NaN"),
        ({"train_images": np.zeros((9, 3, 12, 12), np.uint8)}, "channels-first"),
        ({"test_images": np.zeros((3, 8, 8, 3), np.uint8)}, "images differ"),
        ({"test_images": np.zeros((3, 12, 12, 3))}, "pixel types differ"),
        ({"class_names": np.array([print], object)}, "allow_pickle"),
    ],
)
def test_invalid_array_error_names_the_file(overrides, message):
    with pytest.raises(InputError, match=message) as error:
        datasets.load(write_npz("bad.npz", (9, 6, 3), **overrides))
    assert "bad.npz" in str(error.value)


def test_from_arrays_infers_task_from_labels():
    images, labels = make_split(9, 0, (6, 6))
    for encoded_labels, task in [
        (labels, "multi-class"),
        (np.eye(3)[labels], "multi-class"),
        (labels > 0, "binary"),
        (1 - np.eye(3)[labels], "multi-label"),
    ]:
        dataset = datasets.from_arrays((images, encoded_labels))
        assert (dataset.task, dataset.input_shape) == (task, (6, 6, 1))


def test_from_arrays_adds_channel_axis_to_volumes():
    assert datasets.from_arrays(make_split(9, 0, (6, 6, 6))).input_shape == (6, 6, 6, 1)


def test_multi_label_split_with_one_positive_per_row_stays_multi_label():
    images, labels = make_split(9, 0, (6, 6))
    dataset = datasets.from_arrays((images, 1 - np.eye(3)[labels]), (images, np.eye(3)[labels]))
    assert dataset.task == "multi-label"
    assert np.array_equal(dataset.split("val").labels, np.eye(3)[labels])


def test_multi_label_task_prevents_one_hot_decoding():
    images, labels = make_split(9, 0, (6, 6))
    np.savez("sample.npz", images=images, labels=np.eye(3)[labels])
    assert datasets.load("sample.npz", "multi-label").split("test").labels.shape == (9, 3)


def test_missing_labels_are_not_counted():
    images, _ = make_split(3, 0, (6, 6))
    dataset = datasets.from_arrays((images, [[1, np.nan], [-1, 1], [1, 0]]))
    assert dataset.split("train").labels.tolist() == [[1, -1], [-1, 1], [1, 0]]
    assert dataset.count_classes("train").tolist() == [2, 1]


def test_has_class_names_distinguishes_given_from_default():
    split = make_split(9, 0, (6, 6))
    assert not datasets.from_arrays(split).has_class_names
    assert datasets.from_arrays(split, class_names=["0", "1", "2"]).has_class_names


def test_class_order_relabels_arrays():
    images, labels = make_split(9, 0, (6, 6))
    dataset = datasets.from_arrays((images, labels), class_names=["a", "b", "c"])
    ordered = datasets.load(dataset, reading=datasets.Reading(class_order="b,c,a"))
    assert ordered.class_names == ("b", "c", "a")
    assert np.array_equal(ordered.split("train").labels, (labels + 2) % 3)


def test_load_reports_duplicates_across_npz_splits(warnings_log):
    images, _ = make_split(9, 0)
    datasets.load(write_npz("leak.npz", (9, 6, 3), test_images=images[4:7]))
    assert "3 sets of duplicates, such as train[4] and test[0]) are in two" in warnings_log.text


def test_file_option_is_rejected_for_arrays():
    with pytest.raises(InputError, match="`label_column` applies to files"):
        datasets.load(write_npz("a.npz", (9, 6, 3)), reading=datasets.Reading(label_column="dx"))
