"""Benchmark keras-fanl against a reference implementation in PyTorch.

    python benchmarks/run.py [GROUP ...] [--only TEXT ...] [--rounds N] [--cpu-time]

Each implementation runs in its own process, on a GPU if there is one. Measurements are interleaved,
so that fluctuating load affects all implementations equally. The speedup is the first
implementation's time divided by the row's, per round: the median, then the range.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

type Implementations = dict[str, dict[str, object]]  # The options of each, by display name

BACKENDS = [name for name in ("tensorflow", "jax", "torch") if find_spec(name)]
ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
LAYER_SHAPES = [(32, 512, 64), (64, 28, 28, 16), (8, 224, 224, 16), (8, 28, 28, 28, 16)]


class Group(NamedTuple):
    """A comparison. `case` selects `make_CASE_timer` in `keras_cases.py` and `torch_cases.py`."""

    case: str
    sizes: list
    implementations: Implementations


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float


def expand_backends(suffix: str = "", **options: object) -> Implementations:
    """Return keras-fanl with `options` on each installed backend."""
    return {f"keras-fanl, {name}{suffix}": {"backend": name, **options} for name in BACKENDS}


TORCH_EAGER: Implementations = {"PyTorch eager": {}}
TORCH_COMPILED: Implementations = {"PyTorch compiled": {"compiled": True}}
ONNX_OPTIONS = {"backend": "tensorflow", "onnx": True}
ONNX_VARIANTS = {
    "keras-fanl, ONNX": ONNX_OPTIONS,
    "keras-fanl, ONNX, logits only": {**ONNX_OPTIONS, "uncertainty_head": False},
}
KERAS = expand_backends()
GROUPS = {
    "layer": Group("layer", LAYER_SHAPES, TORCH_EAGER | KERAS),
    "layer-compiled": Group(
        "layer",
        LAYER_SHAPES,
        TORCH_EAGER | {"keras-fanl, torch, compiled": {"backend": "torch", "compiled": True}},
    ),
    "step": Group("step", [32, 256], TORCH_COMPILED | TORCH_EAGER | KERAS),
    "bfloat16": Group(
        "step",
        [32, 256],
        {"PyTorch compiled, bfloat16": {"compiled": True, "bfloat16": True}}
        | expand_backends(", bfloat16", precision="mixed_bfloat16"),
    ),
    "cuda-graphs": Group(
        "step", [32, 256], {"PyTorch CUDA graph": {"cuda_graph": True}} | TORCH_EAGER | KERAS
    ),
    "overhead": Group("step", [256], expand_backends(", plain CNN", attention=False) | KERAS),
    "epoch": Group(
        "epoch",
        [4096],
        TORCH_EAGER
        | expand_backends(", paper recipe", recipe="paper")
        | expand_backends(", default recipe", recipe="default"),
    ),
    "predict": Group("predict", [1, 32, 256], TORCH_EAGER | ONNX_VARIANTS | KERAS),
}
GROUP_NAMES = [*GROUPS, "sizes"]


class Worker:
    """The process that runs one case for one implementation."""

    def __init__(self, case: str, size: object, options: dict[str, object]) -> None:
        options = dict(options)
        backend = options.pop("backend", None)
        self.job = json.dumps(["keras_cases" if backend else "torch_cases", case, size, options])
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("worker.py")), self.job],
            env={**os.environ, **ENVIRONMENT, "KERAS_BACKEND": str(backend)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def measure_case(self) -> Measurement:
        time.sleep(0.05)  # The previous worker's threads busy-wait briefly after it finishes.
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"A benchmark worker exited without a result. Job: {self.job}")
        return Measurement(*json.loads(line))


def compare_implementations(
    case: str, size: object, implementations: Implementations, round_count: int
) -> None:
    """Print the time, speedup and peak memory of each implementation."""
    workers = {name: Worker(case, size, options) for name, options in implementations.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(Worker.measure_case, workers.values()))  # Warm-up, including compilation
    rounds = [
        {name: worker.measure_case() for name, worker in workers.items()}
        for _ in range(round_count)
    ]
    baseline = next(iter(workers))
    for name, worker in workers.items():
        worker.process.communicate()
        speedups = [results[baseline].seconds / results[name].seconds for results in rounds]
        milliseconds = 1000 * statistics.median(results[name].seconds for results in rounds)
        print(
            f"  {name:40}{milliseconds:10.2f} ms {statistics.median(speedups):6.2f}× "
            f"({min(speedups):.2f}–{max(speedups):.2f}) {rounds[-1][name].peak_megabytes:6.0f} MB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUP_NAMES))
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="filter implementations by name"
    )
    parser.add_argument("--rounds", type=int, default=5, help="measurements per implementation")
    parser.add_argument(
        "--cpu-time", action="store_true", help="measure CPU time, for one core of a busy machine"
    )
    arguments = parser.parse_args()
    os.environ["BENCHMARK_CLOCK"] = "process_time" if arguments.cpu_time else "perf_counter"
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for group_name in arguments.groups or [name for name in GROUP_NAMES if name != "cuda-graphs"]:
        if group_name == "sizes":
            command = [sys.executable, Path(__file__).with_name("sizes.py"), str(arguments.rounds)]
            subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)
            continue
        group = GROUPS[group_name]
        selected = {
            name: options
            for name, options in group.implementations.items()
            if any(text in name for text in arguments.only)
        }
        for size in group.sizes:
            print(f"{group_name} {size}", flush=True)
            compare_implementations(group.case, size, selected, arguments.rounds)


if __name__ == "__main__":
    main()
