"""Time `keras-fanl predict` against a PyTorch script, from process start to exit.

    python benchmarks/predict_command.py RUN IMAGES [--counts 1 10000] [--rounds 3]

`IMAGES` is a directory of files like the run's, which are repeated up to each count. Their content
matters, because uncertain images get further passes. The script runs timm's ConvNeXt-Atto at
160 px if the run has a backbone, and FANL-CNN otherwise. The speedup is the median over
alternating rounds, then the range.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from keras_fanl_runtime.listing.inputs import list_inputs
from keras_fanl_runtime.run_files import find_run
from keras_fanl_runtime.run_layout import MODEL_FILE, RECORD_FILE


class Duration(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


def time_command(*arguments: object) -> Duration:
    """Run Python with `arguments`, and return the time of that process and its children."""
    start, cpu_start = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return Duration(time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start)


def get_reference_arguments(run: Path) -> list[object]:
    """Return the model name and the image size for `torch_predict.py`."""
    if b'"ConvBlock"' not in zipfile.ZipFile(run / MODEL_FILE).read("config.json"):
        return ["convnext_atto", 160, 160]
    return ["fanl_cnn", *json.loads((run / RECORD_FILE).read_bytes())["input_shape"][:2]]


def compare_commands(run: Path, directory: Path, round_count: int) -> None:
    """Print the times of both programs for the files in `directory`."""
    commands = {
        "PyTorch": [
            Path(__file__).with_name("torch_predict.py"),
            directory,
            *get_reference_arguments(run),
        ],
        "keras-fanl": ["-m", "keras_fanl_cli", "predict", run, directory],
    }
    rounds = [[time_command(*command) for command in commands.values()] for _ in range(round_count)]
    for name, durations in zip(commands, zip(*rounds, strict=True), strict=True):
        wall_seconds, cpu_seconds = map(statistics.median, zip(*durations, strict=True))
        print(f"  {name:12}{wall_seconds:8.2f} s, {cpu_seconds:.2f} s of CPU time")
    speedups = [reference.wall_seconds / ours.wall_seconds for reference, ours in rounds]
    print(f"  {statistics.median(speedups):.2f}× ({min(speedups):.2f}–{max(speedups):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("images", metavar="IMAGES")
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 10_000], metavar="N")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    paths = list(map(Path, list_inputs([arguments.images]).paths))
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary, "run")
        shutil.copytree(find_run(arguments.run), run, ignore=shutil.ignore_patterns("cache"))
        first_use = time_command("-m", "keras_fanl_cli", "predict", run, paths[0])
        print("First use, with the conversion: {:.1f} s, {:.1f} s of CPU time".format(*first_use))
        for count in arguments.counts:
            (directory := Path(temporary, f"files-{count}")).mkdir()
            for index, path in enumerate(itertools.islice(itertools.cycle(paths), count)):
                shutil.copyfile(path, directory / f"{index}{path.suffix}")
            print(f"{count:,} files", flush=True)
            compare_commands(run, directory, arguments.rounds)


if __name__ == "__main__":
    main()
