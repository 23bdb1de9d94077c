import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_fanl import datasets
from keras_fanl.training import RECIPES
from keras_fanl.training.recipes import resolve_plan
from keras_fanl.training.sampler import BatchSampler
from tests.helpers import BACKEND, make_dataset


@given(st.integers(2, 300), st.integers(0, 9), st.sampled_from(list(RECIPES)))
def test_batches_are_full_and_depend_only_on_seed_and_step(count, first_step, recipe):
    dataset = datasets.from_arrays((np.arange(count * 5.0).reshape(count, 5), np.arange(count) % 2))
    plan = resolve_plan(replace(RECIPES[recipe], epochs=10), (count, 5, 1), "mri")

    def read_inputs(**options):
        sampler = BatchSampler(dataset, plan, 7, **options)
        return [sampler[index][0] for index in range(len(sampler))]

    batches = read_inputs()
    assert {len(batch["images"]) for batch in batches} == {plan.batch_size}
    epoch = np.concatenate([batch["images"][:, 0] for batch in batches[: plan.steps_per_epoch]])
    assert len(np.unique(epoch)) == len(epoch) > count - plan.batch_size
    np.testing.assert_equal(read_inputs(first_step=first_step), batches[first_step:])
    size = plan.batch_size // 2
    expected = {name: values[size : 2 * size] for name, values in batches[0].items()}
    np.testing.assert_equal(read_inputs(shard=(1, 2))[0], expected)


def test_plan_gives_smaller_datasets_more_epochs_and_smaller_batches():
    plans = [resolve_plan(RECIPES["default"], (n, 28, 28, 3), "ct") for n in (500, 12_000, 100_000)]
    for smaller, larger in itertools.pairwise(plans):
        assert smaller.epochs > larger.epochs
        assert smaller.batch_size < larger.batch_size


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tf.data is used only on TensorFlow")
def test_tensorflow_input_has_the_same_batches_and_no_autotuner():
    plan = resolve_plan(RECIPES["default"], (65, 8, 8, 1), "xray")
    sampler = BatchSampler(make_dataset(), plan, 0)
    fit_input = sampler.to_fit_input()
    assert fit_input.options().autotune.enabled is False
    np.testing.assert_equal(list(fit_input.as_numpy_iterator()), list(sampler))
