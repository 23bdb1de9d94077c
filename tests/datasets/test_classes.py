import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_fanl import InputError
from keras_fanl.datasets.classes import encode_labels

GRADES = [
    ("-2", "-1", "0", "0.25", "0.5", "10"),
    ("0,25", "0,5", "1"),
    ("normal", "mild", "moderate", "severe"),
    ("No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR"),
    ("NonDemented", "VeryMildDemented", "MildDemented", "ModerateDemented"),
    ("low grade", "intermediate grade", "high grade"),
    ("normal", "grade 2", "grade 2.25", "grade 2.5", "grade 10"),
    ("Stage I", "Stage II", "Stage IV", "Stage V"),
    ("1_worst", "2_bad", "10_good"),
]


@pytest.mark.parametrize("task", [None, "ordinal"])
@given(st.sampled_from(GRADES), st.randoms())
def test_grades_are_ordered_by_value(task, grades, random):
    names = random.sample(grades, len(grades))
    labels, class_names = encode_labels(names, None, task)
    assert class_names == grades
    assert [class_names[label] for label in labels] == names


def test_ordinal_task_rejects_names_without_an_order():
    with pytest.raises(InputError, match="--class-order"):
        encode_labels(["adenoma", "carcinoma", "polyp"], None, "ordinal")


def test_class_order_matches_names_and_numbers_in_any_spelling():
    labels, class_names = encode_labels(["b", "1.0", "A"], ["B", "unused", "a", "1"], "ordinal")
    assert (labels.tolist(), class_names) == ([0, 2, 1], ("b", "A", "1.0"))


@pytest.mark.parametrize("class_order", [["a"], ["a", "b", "A"]])
def test_class_order_must_list_each_class_once(class_order):
    with pytest.raises(InputError, match="each class once"):
        encode_labels(["a", "b"], class_order, None)


def test_spellings_merge_into_the_most_frequent():
    assert encode_labels(["cyst ", "Cyst", "Cyst", "x"], None, None)[1] == ("Cyst", "x")


def test_equal_numbers_are_rejected():
    with pytest.raises(InputError, match="may be one class"):
        encode_labels(["01", "1"], None, None)
