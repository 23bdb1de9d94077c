"""Generate random images for the benchmarks."""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np


def make_samples(count: int, shape: tuple[int, ...] = (28, 28, 3)) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images of shape (count, *shape), and labels of 9 classes."""
    rng = np.random.default_rng(0)
    return rng.integers(256, size=(count, *shape), dtype=np.uint8), np.arange(count) % 9


def make_temporary_directory() -> Path:
    """Create a directory that is removed when the process exits."""
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    return directory
