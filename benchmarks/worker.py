"""Set up one benchmark case, then time it once for each line on standard input."""

import importlib
import json
import os
import resource
import sys
import time
from collections.abc import Callable

type Timer = Callable[[], float]  # Returns seconds per call.

MEASUREMENT_SECONDS = 0.5
read_clock = getattr(time, os.environ.get("BENCHMARK_CLOCK", "perf_counter"))


def make_timer(
    function: Callable[[], object], synchronize: Callable[[], None] = lambda: None
) -> Timer:
    """Return a timer for `function`. `synchronize` blocks until the device has finished."""

    def measure_seconds() -> float:
        start, call_count = read_clock(), 0
        deadline = time.perf_counter() + MEASUREMENT_SECONDS
        while time.perf_counter() < deadline:
            function()
            call_count += 1
        synchronize()
        return (read_clock() - start) / call_count

    return measure_seconds


if __name__ == "__main__":
    module, case, size, options = json.loads(sys.argv[1])
    result_stream, sys.stdout = sys.stdout, sys.stderr
    timer = getattr(importlib.import_module(module), f"make_{case}_timer")(size, **options)
    for _ in sys.stdin:
        result = [timer(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]
        print(json.dumps(result), file=result_stream, flush=True)
