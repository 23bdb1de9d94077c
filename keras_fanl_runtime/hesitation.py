"""The scale of the hesitation π, which measures the distance from the training data.

With d an image's squared Mahalanobis distance, in units of its `TYPICAL_QUANTILE` on held-out
images, the odds of π are (d / `REACH`) ** `STEEPNESS`. An image is out of distribution from
d = `OOD_DISTANCE`, where π is still small: most images of a shifted site are classified correctly,
so a π that rose earlier would rank them above the errors.
"""

import numpy as np

STEEPNESS = 10
TYPICAL_QUANTILE = 0.9
OOD_DISTANCE, REACH = 1.3, 6.0
OOD_HESITATION = 1 / (1 + (REACH / OOD_DISTANCE) ** STEEPNESS)
MAX_HESITATION = 0.5  # No calibration accepts an image with a higher hesitation.


def select_max_hesitation(hesitation: np.ndarray, minimum: float) -> float:
    """Return the π at `OOD_DISTANCE` for a site, between `minimum` and `MAX_HESITATION`.

    Args:
        hesitation: The hesitation of at least one image of that site, of shape (N,).
        minimum: The limit at the training site.
    """
    typical = float(np.quantile(hesitation, TYPICAL_QUANTILE, method="lower"))
    scaled = typical * OOD_DISTANCE**STEEPNESS
    return min(max(scaled / (scaled + 1 - typical), minimum), MAX_HESITATION)
