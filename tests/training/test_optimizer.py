import keras
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from keras_fanl.training.optimizer import FusedOptimizer, orthogonalize_matrix
from keras_fanl.training.schedules import WarmupDecay, compute_plateau_factor
from tests.helpers import draw_normal, to_numpy, to_tensor

pytestmark = pytest.mark.every_backend


def test_adamw_with_clipping_matches_pytorch():
    shapes = [(3, 3, 2, 4), (4,), (5, 2)]
    variables = [keras.Variable(draw_normal(*shape)) for shape in shapes]
    parameters = [torch.nn.Parameter(torch.tensor(draw_normal(*shape))) for shape in shapes]
    optimizer = FusedOptimizer(0.01, decay=0.1, decay_all=True, clip_norm=1.0)
    reference = torch.optim.AdamW(parameters, 0.01, weight_decay=0.1)
    for step in range(5):
        grads = [draw_normal(*shape, seed=step) * 0.1 * step for shape in shapes]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        reference.step()
        optimizer.apply([to_tensor(grad) for grad in grads], variables)
    for variable, parameter in zip(variables, parameters, strict=True):
        assert_allclose(variable.numpy(), parameter.detach().numpy(), atol=1e-6)


def test_muon_matches_pytorch_on_the_flattened_kernel():
    kernel, bias = keras.Variable(draw_normal(3, 3, 4, 8)), keras.Variable(np.ones(8, "float32"))
    parameter = torch.tensor(draw_normal(36, 8))
    optimizer = FusedOptimizer(0.01, decay=0.1, muon=True)
    reference = torch.optim.Muon([parameter], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for step in range(1, 6):
        parameter.grad = torch.tensor(draw_normal(36, 8, seed=step))
        reference.step()
        grads = [to_tensor(draw_normal(3, 3, 4, 8, seed=step)), to_tensor(np.zeros(8))]
        optimizer.apply(grads, [kernel, bias])
    assert_allclose(kernel.numpy().reshape(36, 8), parameter, atol=1e-3)  # PyTorch uses bfloat16.
    assert np.all(bias.numpy() == 1)  # Only kernels decay.


def test_muon_matches_pytorch_on_a_kernel_with_more_filters_than_inputs():
    kernel, parameter = keras.Variable(draw_normal(3, 2, 24)), torch.tensor(draw_normal(6, 24))
    parameter.grad = torch.tensor(draw_normal(6, 24, seed=1))
    torch.optim.Muon([parameter], 0.1, 0.0, 0.9, adjust_lr_fn="match_rms_adamw").step()
    FusedOptimizer(0.1, muon=True).apply([to_tensor(draw_normal(3, 2, 24, seed=1))], [kernel])
    assert_allclose(kernel.numpy().reshape(6, 24), parameter, atol=5e-3)


def test_missing_gradient_counts_as_zero():
    variables = [keras.Variable(np.ones(2, "float32")) for _ in range(2)]
    FusedOptimizer(0.1, clip_norm=1.0).apply([None, to_tensor([1, -1])], variables)
    assert_allclose([variable.numpy() for variable in variables], [[1, 1], [0.9, 1.1]], atol=1e-4)


def test_rate_multipliers_match_pytorch_parameter_groups():
    shapes, multipliers = [(4,), (128, 65), (5, 2)], [1.0, 0.1, 0.0]
    variables = [keras.Variable(draw_normal(*shape)) for shape in shapes]
    parameters = [torch.tensor(draw_normal(*shape)) for shape in shapes]
    optimizer = FusedOptimizer(0.1, decay=0.1, decay_all=True, rate_multipliers=multipliers)
    groups = [{"params": [p], "lr": 0.1 * m} for p, m in zip(parameters, multipliers, strict=True)]
    reference = torch.optim.AdamW(groups, weight_decay=0.1)
    for step in range(2):
        grads = [draw_normal(*shape, seed=step + 1) for shape in shapes]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = torch.tensor(grad)
        reference.step()
        optimizer.apply([to_tensor(grad) for grad in grads], variables)
    for variable, parameter in zip(variables, parameters, strict=True):
        assert_allclose(variable.numpy(), parameter, atol=1e-5)


def test_orthogonalization_is_bounded_for_a_low_rank_matrix():
    matrix = draw_normal(576, 4) @ draw_normal(4, 128, seed=1)  # TF32 gives norms above 20 here.
    singular_values = np.linalg.svdvals(to_numpy(orthogonalize_matrix(to_tensor(matrix))))
    assert 0.6 < singular_values[3] <= singular_values[0] < 1.25


def test_warmup_decay_is_piecewise_linear():
    rates = [float(to_numpy(WarmupDecay(1.0, 10, 0.2)(step))) for step in range(10)]
    assert_allclose(rates, [0.5, 1, *np.arange(8, 0, -1) / 8])


def test_plateau_factor_matches_pytorch():
    reference, val_losses = torch.optim.SGD([torch.zeros(1)], 1.0), []
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(reference, factor=0.5, patience=5)
    for loss in [3, 2, *np.linspace(2, 1.9999, 15), 1, *[1.5] * 7]:
        val_losses.append(loss)
        schedule.step(loss)
        assert compute_plateau_factor(val_losses) == reference.param_groups[0]["lr"]
    assert reference.param_groups[0]["lr"] == 0.125
