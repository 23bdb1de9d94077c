"""Read the weights in a TorchScript file, a format that PyTorch 2.16 no longer loads.

The file is a zip archive: `data.pkl` holds the module tree, and `data/` the storage of each tensor.
The archive's code is not read, and no name in the pickle is imported.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

STORAGE_DTYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8"}


def read_state_dict(content: bytes) -> dict[str, np.ndarray]:
    """Return the tensors in the TorchScript archive `content`, keyed by dotted attribute path."""
    (root,) = zipfile.Path(io.BytesIO(content)).iterdir()

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "_rebuild_tensor_v2":
                return _rebuild_tensor
            return STORAGE_DTYPES.get(name, _Placeholder)

        def persistent_load(self, storage_id: Any) -> np.ndarray:
            _, dtype, key, *_ = storage_id
            return np.frombuffer((root / "data" / key).read_bytes(), dtype)

    module_tree = RestrictedUnpickler(io.BytesIO((root / "data.pkl").read_bytes())).load()
    return dict(_iter_arrays(module_tree))


class _Placeholder:
    """Replaces every other class and function that the pickle references."""

    def __init__(self, *_: Any) -> None:
        pass


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any
) -> np.ndarray:
    indices = np.tensordot(np.array(strides, int), np.indices(shape), 1)
    return np.asarray(storage[offset + indices])


def _iter_arrays(module: _Placeholder, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, value in vars(module).items():
        if isinstance(value, _Placeholder):
            yield from _iter_arrays(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray):
            yield prefix + name, value
