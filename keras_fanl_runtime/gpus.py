"""List the machine's GPUs, independently of what any backend can use."""

import os
import shutil
import subprocess


def list_nvidia_gpus() -> list[str]:
    """Return the names of the NVIDIA GPUs, or none if `CUDA_VISIBLE_DEVICES` hides them all."""
    executable = shutil.which("nvidia-smi")
    if executable is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    command = [executable, "--query-gpu=name", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return [] if result.returncode else result.stdout.strip().splitlines()
