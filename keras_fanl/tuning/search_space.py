"""Declare FANL's hyperparameters in a KerasTuner search space."""

from collections.abc import Sequence

import keras_tuner

from keras_fanl_runtime.errors import InputError, check_integer

MIN_CLUSTERS, DEFAULT_CLUSTERS, MAX_CLUSTERS = 2, 3, 6
REDUCTION_RATIOS = (2, 4, 8, 16, 32)
DEFAULT_REDUCTION_RATIO = 4


def declare_hyperparameters(
    hp: keras_tuner.HyperParameters,
    prefix: str = "",
    *,
    max_clusters: int = MAX_CLUSTERS,
    reduction_ratios: Sequence[int] = REDUCTION_RATIOS,
) -> dict[str, int]:
    """Declare K and the reduction ratio as hyperparameters, inside a KerasTuner `build` function.

    The defaults are the paper's K = 3 and ratio 4, where the search space contains them.

    Args:
        hp: The argument of the `build` function.
        prefix: Prepended to the names `num_clusters` and `reduction_ratio`. Calls with the same
            prefix share their values, so give each layer its own to tune them separately.
        max_clusters: The largest K. The smallest is 2.
        reduction_ratios: The candidate ratios.

    Returns:
        The current trial's `num_clusters` and `reduction_ratio`, as keyword arguments for `FANL`
        or `insert_attention`.

    Raises:
        InputError: If `max_clusters` is below 2, or `reduction_ratios` is empty or not positive.

    Example:
        ```python
        def build_model(hp):
            attention = FANL(**keras_fanl.tuning.declare_hyperparameters(hp))
            ...
        ```
    """
    check_integer("max_clusters", max_clusters, minimum=MIN_CLUSTERS)
    if not reduction_ratios:
        raise InputError(
            f"`reduction_ratios` must not be empty. Received: reduction_ratios={reduction_ratios}"
        )
    for ratio in reduction_ratios:
        check_integer("reduction_ratios", ratio)
    default_clusters = min(DEFAULT_CLUSTERS, max_clusters)
    default_ratio = DEFAULT_REDUCTION_RATIO if DEFAULT_REDUCTION_RATIO in reduction_ratios else None
    return {
        "num_clusters": hp.Int(
            f"{prefix}num_clusters", MIN_CLUSTERS, max_clusters, default=default_clusters
        ),
        "reduction_ratio": hp.Choice(
            f"{prefix}reduction_ratio", list(reduction_ratios), default=default_ratio
        ),
    }
