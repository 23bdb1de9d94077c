"""Default the environment variables that the backends read once, as they start."""

import os
import platform

if platform.machine() in ("x86_64", "AMD64"):
    # TensorFlow disables oneDNN on processors with only AVX2, where it halves the step time.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Both backends would otherwise reserve most of a GPU's memory, and leave none to a second process.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
