"""Timing on a noisy machine: rivals take turns, and only ratios within one run are quoted."""

import random
import statistics
import time
from collections.abc import Callable, Mapping


def interleaved(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    before: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Median seconds of each rival, after one call to warm up. Each must wait for its result."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for run in rivals.values():
        run()
    order = random.Random(0)  # A rival pays for the memory that the one before it frees.
    for _ in range(rounds):
        for name, run in order.sample(list(rivals.items()), len(rivals)):
            before()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def print_ratios(title: str, seconds: Mapping[str, float], baseline: str) -> None:
    """One row for each rival: its time, and how many times faster than `baseline` it is."""
    print(f"\n{title}")
    width = max(map(len, seconds))
    for name, median in seconds.items():
        ratio = seconds[baseline] / median
        print(f"  {name:{width}} {median * 1e3:11.3f} ms {ratio:8.2f}x", flush=True)
