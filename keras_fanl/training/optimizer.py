"""AdamW and Muon, fused into one update over all weights."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fanl.backend import all_reduce, matmul_full_precision
from keras_fanl.types import Tensor

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
NEWTON_SCHULZ_STEPS = 5
MAX_FUSED_SIZE = 2**13  # Copying a larger weight costs more than its own operations.


class FusedOptimizer(keras.optimizers.Optimizer):
    """AdamW with the small weights in one flat vector, and optionally Muon on the kernels.

    FANL-CNN has about 140 weights, most of them tiny, and updating them one by one takes as many
    operations as the rest of the step. `keras.optimizers.Muon` is no substitute, because it falls
    back to AdamW for convolution kernels.

    Args:
        learning_rate: A number or a schedule.
        decay: The decoupled weight decay.
        decay_all: Whether to decay every weight, as PyTorch does, instead of only the kernels.
        clip_norm: The maximum global norm of the gradients, or 0 for no clipping.
        muon: Whether to orthogonalize the momentum of the convolution kernels. The update is scaled
            to the RMS of an AdamW update, so that both use one learning rate.
        exclude_from_muon: Variables that use AdamW whatever their shape.
        rate_multipliers: One factor for each trainable variable, which scales its learning rate
            and therefore its decay. Defaults to ones.
    """

    def __init__(
        self,
        learning_rate: Any,
        decay: float = 0.0,
        decay_all: bool = False,
        clip_norm: float = 0.0,
        muon: bool = False,
        exclude_from_muon: Iterable[keras.Variable] = (),
        rate_multipliers: Sequence[float] | None = None,
    ) -> None:
        super().__init__(learning_rate=learning_rate, name="fused")
        self.decay, self.decay_all, self.clip_norm = decay, decay_all, clip_norm
        self.muon, self.rate_multipliers = muon, rate_multipliers
        self._excluded_ids = frozenset(map(id, exclude_from_muon))

    def _uses_muon(self, variable: keras.Variable) -> bool:
        is_kernel = len(variable.shape) > 2 and variable.shape[-1] > 1
        return self.muon and is_kernel and id(variable) not in self._excluded_ids

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        if self.rate_multipliers is None:
            self.rate_multipliers = [1.0] * len(variables)
        sizes = [math.prod(variable.shape) for variable in variables]
        self._muon_indices = [i for i, v in enumerate(variables) if self._uses_muon(v)]
        adam_indices = [i for i in range(len(variables)) if i not in self._muon_indices]
        small_indices = [i for i in adam_indices if sizes[i] <= MAX_FUSED_SIZE]
        self._adam_groups = [[i] for i in adam_indices if sizes[i] > MAX_FUSED_SIZE]
        self._adam_groups += [small_indices] if small_indices else []
        shapes = [(sum(sizes[i] for i in group),) for group in self._adam_groups]
        self.first_moments = [self.add_variable(shape, name="first_moment") for shape in shapes]
        self.second_moments = [self.add_variable(shape, name="second_moment") for shape in shapes]
        self.muon_momenta = [self.add_variable(variables[i].shape) for i in self._muon_indices]

    def apply(self, grads: list[Tensor], trainable_variables: Any = None) -> None:
        if not self.built:
            self.build(trainable_variables)
        variables = trainable_variables or self._trainable_variables
        learning_rate = ops.cast(self.learning_rate, "float32")
        grads = [  # The loss may not depend on a weight, such as DINOv2's mask token.
            ops.zeros(variable.shape, variable.dtype) if grad is None else grad
            for grad, variable in zip(grads, variables, strict=True)
        ]
        grads = all_reduce("sum", grads)  # Keras would clip each replica before the sum.
        if self.clip_norm:
            norm = ops.sqrt(ops.sum(ops.square(_concatenate_flat(grads))))
            scale = self.clip_norm / ops.maximum(norm, self.clip_norm)
            grads = [grad * scale for grad in grads]
        updates = self._compute_adam_updates(grads, learning_rate)
        for index, momentum in zip(self._muon_indices, self.muon_momenta, strict=True):
            updates[index] = _compute_muon_update(grads[index], momentum, learning_rate)
        decay_rate = learning_rate * self.decay
        pairs = zip(variables, self.rate_multipliers or (), strict=True)
        for index, (variable, multiplier) in enumerate(pairs):
            update = updates[index]
            if self.decay and (self.decay_all or len(variable.shape) > 1):
                update = update + decay_rate * variable
            variable.assign_sub(update if multiplier == 1 else update * multiplier)
        self.iterations.assign_add(1)

    def _compute_adam_updates(
        self, grads: list[Tensor], learning_rate: Tensor
    ) -> dict[int, Tensor]:
        """Update the moments, and return the update of each AdamW variable by its index."""
        # The moments are unnormalized sums. Their factors 1 − β are in the bias corrections.
        step = ops.cast(self.iterations + 1, "float32")
        correction = ops.sqrt((1 - ops.power(BETA_2, step)) / (1 - BETA_2))
        step_size = learning_rate * correction * (1 - BETA_1) / (1 - ops.power(BETA_1, step))
        epsilon, updates = EPSILON * correction, {}
        groups = zip(self._adam_groups, self.first_moments, self.second_moments, strict=True)
        for indices, first_variable, second_variable in groups:
            flat_grad = _concatenate_flat([grads[index] for index in indices])
            first_moment = BETA_1 * first_variable + flat_grad
            second_moment = BETA_2 * second_variable + ops.square(flat_grad)
            first_variable.assign(first_moment)
            second_variable.assign(second_moment)
            flat_update = step_size * first_moment / (ops.sqrt(second_moment) + epsilon)
            offsets = np.cumsum([math.prod(grads[index].shape) for index in indices])[:-1].tolist()
            parts = ops.split(flat_update, offsets) if offsets else [flat_update]
            for index, part in zip(indices, parts, strict=True):
                updates[index] = ops.reshape(part, grads[index].shape)
        return updates


def _concatenate_flat(tensors: list[Tensor]) -> Tensor:
    return ops.concatenate([ops.reshape(tensor, (-1,)) for tensor in tensors])


def _compute_muon_update(grad: Tensor, momentum: keras.Variable, learning_rate: Tensor) -> Tensor:
    velocity = BETA_1 * momentum + grad
    momentum.assign(velocity)
    matrix = ops.reshape(grad + BETA_1 * velocity, (-1, grad.shape[-1]))
    scale = learning_rate * 0.2 * max(matrix.shape) ** 0.5
    return ops.reshape(orthogonalize_matrix(matrix, scale), grad.shape)


def orthogonalize_matrix(matrix: Tensor, scale: Tensor = 1.0) -> Tensor:
    """Return `matrix` (rows, columns) with its singular values moved close to `scale`.

    The Newton–Schulz iteration runs on the Gram matrix of the smaller side, so `matrix` itself is
    multiplied only twice. The iteration multiplies a negative eigenvalue by about 12 in each step,
    and therefore diverges on the rounding errors of TF32.
    """
    matmul, is_tall = matmul_full_precision, matrix.shape[0] >= matrix.shape[1]
    transposed = ops.transpose(matrix)
    gram = matmul(transposed, matrix) if is_tall else matmul(matrix, transposed)
    identity = ops.convert_to_tensor(np.eye(min(matrix.shape), dtype="float32"))
    inverse_norm = ops.rsqrt(ops.sum(gram * identity) + 1e-20)
    gram = gram * ops.square(inverse_norm)
    product = None
    for remaining_steps in reversed(range(NEWTON_SCHULZ_STEPS)):
        factor = matmul(gram, 2.0315 * gram - 4.7750 * identity) + 3.4445 * identity
        product = factor if product is None else matmul(product, factor)
        if remaining_steps:
            gram = matmul(matmul(factor, gram), factor)
    product = product * (inverse_norm * scale)
    return matmul(matrix, product) if is_tall else matmul(product, matrix)
