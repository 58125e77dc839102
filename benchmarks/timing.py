"""Timing on a noisy machine: rivals take turns, and only ratios within one run are quoted."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

Run = Callable[[], object]


def shuffled_rounds(
    rivals: Mapping[str, Run], rounds: int, before: Callable[[Run], object]
) -> dict[str, list[float]]:
    """Each round's seconds. `before` gets the rival that is next, and is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    order = random.Random(0)  # A rival pays for the memory that the one before it frees.
    for _ in range(rounds):
        for name, run in order.sample(list(rivals.items()), len(rivals)):
            before(run)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def interleaved(
    rivals: Mapping[str, Run], rounds: int = 9, before: Run = lambda: None
) -> dict[str, float]:
    """Median seconds of each rival, after one call to warm up. Each must wait for its result."""
    for run in rivals.values():
        run()
    seconds = shuffled_rounds(rivals, rounds, lambda _: before())
    return {name: statistics.median(times) for name, times in seconds.items()}


def print_ratios(title: str, seconds: Mapping[str, float], baseline: str) -> None:
    """One row for each rival: its time, and how many times faster than `baseline` it is."""
    print(f"\n{title}")
    width = max(map(len, seconds))
    for name, median in seconds.items():
        ratio = seconds[baseline] / median
        print(f"  {name:{width}} {median * 1e3:11.3f} ms {ratio:8.2f}x", flush=True)
