"""What importing jaxguard adds to importing JAX and Optax, in a new process each time."""

import functools
import subprocess
import sys

from benchmarks.timing import interleaved, print_ratios

BASE = "import jax, optax"
PROGRAMS = {
    BASE: BASE,
    "and jaxguard": f"{BASE}, jaxguard",
    "and jg.guard": f"{BASE}, jaxguard as jg; jg.guard",
    "and jg.guard, jg.jit": f"{BASE}, jaxguard as jg; jg.guard, jg.jit",
    "and every name": f"{BASE}; from jaxguard import *",
}


def main():
    # As after an install, the bytecode is cached: -E ignores a setting that would forbid it.
    runs = {
        name: functools.partial(subprocess.run, [sys.executable, "-E", "-c", code], check=True)
        for name, code in PROGRAMS.items()
    }
    print_ratios("a new process", interleaved(runs, 15), BASE)


if __name__ == "__main__":
    main()
