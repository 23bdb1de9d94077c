"""Execute an ONNX classifier on the CPU."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from keras_fanl_runtime.arrays import Images
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.inference import concatenate_outputs

# The input values of one call: 4 RGB images of 224 px. Larger calls are no faster.
MAX_CALL_VALUE_COUNT = 620_000


class OnnxModel:
    """An ONNX Runtime session that gives each core its own images.

    That scales better than dividing each operator, of which most are too small for it.

    Args:
        path: An ONNX file whose input is `images`.

    Attributes:
        metadata: The file's metadata properties.

    Raises:
        InputError: If ONNX Runtime cannot load the file.
    """

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise InputError(f"Cannot load {path}: {error}") from error
        self._output_names = [output.name for output in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def compute_outputs(self, images: Images) -> dict[str, np.ndarray]:
        """Return the graph's outputs by name, for `images` of shape (N, *input_shape)."""
        thread_count = os.process_cpu_count() or 1
        max_size = max(MAX_CALL_VALUE_COUNT // math.prod(images.shape[1:]), 1)
        # Calls of equal size, and equally many for each thread, leave no thread idle.
        call_count = min(
            math.ceil(len(images) / max_size / thread_count) * thread_count, len(images)
        )
        if call_count == 1:
            return self.run_session(images[:])
        bounds = [len(images) * index // call_count for index in range(call_count + 1)]
        with ThreadPoolExecutor(thread_count) as executor:
            parts = executor.map(
                lambda start, stop: self.run_session(images[start:stop]), bounds[:-1], bounds[1:]
            )
            return concatenate_outputs(list(parts))

    def run_session(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Return the graph's outputs for `images`, from one call on the current thread."""
        outputs = self._session.run(None, {"images": np.ascontiguousarray(images, "float32")})
        return dict(zip(self._output_names, outputs, strict=True))
