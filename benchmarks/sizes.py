"""Time FANL-CNN's training step at many image sizes, to find sizes that are slow for their work.

`run.py sizes` starts this script, with the number of rounds as its argument.
"""

import statistics
import sys

from keras_cases import make_size_timer

BATCH_SIZE = 32
# Both sides of each change in downsampling, and every final map from 2×2 to 4×4.
SIZES = [
    *((size, size) for size in (16, 20, 31, 39, 40, 64, 79, 80, 128, 160, 256)),
    *((16, 256), (85, 128), (128, 85)),
]


def main(round_count: int) -> None:
    """Print each step's time, and its largest ratio to that of a size with more multiply-adds."""
    timers, multiply_adds = {}, {}
    for size in SIZES:
        timers[size], multiply_adds[size] = make_size_timer((BATCH_SIZE, *size, 3))
    rounds = [{size: timer() for size, timer in timers.items()} for _ in range(round_count)]
    seconds = {size: statistics.median(results[size] for results in rounds) for size in SIZES}
    for size in sorted(SIZES, key=multiply_adds.get):
        fastest = min(seconds[key] for key in SIZES if multiply_adds[key] >= multiply_adds[size])
        print(
            f"  {size[0]:3} × {size[1]:3}{multiply_adds[size] / 1e6:8.1f} M multiply-adds"
            f"{1000 * seconds[size]:10.2f} ms {seconds[size] / fastest:6.2f}×"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
