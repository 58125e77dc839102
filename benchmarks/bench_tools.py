"""The smaller functions and the commands, each beside what one would do without it."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import checkify

import jaxguard as jg
from benchmarks.timing import interleaved, print_ratios
from benchmarks.updates import token_batch
from examples import transformer

SCRIPT = """
import jax, jax.numpy as jnp
from examples import transformer

def test_step():
    params = transformer.init(jax.random.key(0), width=96, layers=2, length=64)
    tokens = jnp.zeros((8, 64), int)
    batch = {"inputs": tokens, "targets": tokens, "mask": jnp.ones((8, 64))}
    jax.block_until_ready(jax.jit(jax.grad(transformer.mean_loss))(params, batch))

if __name__ == "__main__":
    test_step()
"""


def markers():
    x = jnp.ones((8, 64))
    marked = {
        "unmarked": lambda x: x,
        "expect": lambda x: jg.expect(x, "batch time"),
        "bounded": lambda x: jg.bounded(x, 5),
        "require_exact": jg.require_exact,
        "observe": lambda x: jg.observe(x, "x"),
    }
    for how, wrap in [("jitted", jax.jit), ("eager", lambda fn: fn)]:
        steps = {name: wrap(lambda x, mark=mark: mark(x) + 1) for name, mark in marked.items()}
        assert all((step(x) == 2).all() for step in steps.values())
        runs = {
            name: lambda step=step: jax.block_until_ready([step(x) for _ in range(1000)])
            for name, step in steps.items()
        }
        print_ratios(f"1,000 marked additions, {how}", interleaved(runs), "unmarked")


def status():
    params = transformer.init(jax.random.key(0), width=96, layers=2, length=64)
    ours = jg.guard(optax.adam(1e-3)).init(params)
    peer = optax.apply_if_finite(optax.adam(1e-3), 5).init(params)
    runs = {
        "optax.tree.get": lambda: int(optax.tree.get(peer, "total_notfinite")),
        "jg.status": lambda: int(jg.status(ours).skipped_nonfinite),
    }
    print_ratios("reading the count of skips", interleaved(runs, 101), "optax.tree.get")


def first_nan(layers):
    params = transformer.init(jax.random.key(0), width=96, layers=layers, length=64)
    batch = token_batch(8, 64)

    gradient = jax.grad(lambda p: jnp.sqrt(-transformer.mean_loss(p, batch, jnp.float32)))

    def by_checkify():
        assert "nan" in jax.jit(checkify.checkify(gradient, checkify.nan_checks))(params)[0].get()

    def by_replay():
        assert jg.find_nonfinite(gradient, params).findings[0].operation == "sqrt"

    # A hunt is run once, so tracing and compiling count.
    rivals = {"checkify": by_checkify, "find_nonfinite": by_replay}
    seconds = interleaved(rivals, 3, before=jax.clear_caches)
    print_ratios(f"the first NaN in {layers} layers", seconds, "checkify")


def prefetching(rows, wait):
    step = jax.jit(lambda x: jnp.tanh(x @ x.T).sum())

    def loader():
        for index in range(50):
            time.sleep(wait)
            yield np.full((rows, 512), index / 1e3, np.float32)

    runs = {
        "jnp.array in the loop": lambda: [float(step(jnp.array(x))) for x in loader()],
        "prefetch": lambda: [float(step(x)) for x in jg.prefetch(loader())],
    }
    assert runs["prefetch"]() == runs["jnp.array in the loop"]()
    title = f"50 batches of {rows} x 512, from a loader that waits {wait * 1e3:g} ms"
    print_ratios(title, interleaved(runs, 5), "jnp.array in the loop")


def commands(folder):
    script, trace = folder / "test_step.py", folder / "run.jsonl"
    script.write_text(SCRIPT)
    with jg.Recorder(trace, values=True) as recorder:
        step = recorder.watch(jax.jit(lambda x: jg.observe([x] * 16, "g", gradient=True)))
        for _ in range(10_000):
            step(jnp.ones(3))
    # With its bytecode cached, as it is once installed.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    env["PYTHONPATH"] = str(Path(__file__).parents[1])
    python = functools.partial(subprocess.run, env=env, cwd=folder, check=True, capture_output=True)
    groups = {
        "a script that jits one step": {
            "python": [script],
            "jaxguard run": ["-m", "jaxguard", "run", script],
        },
        "the same as a test": {
            "pytest": ["-m", "pytest", script],
            "pytest --jaxguard": ["-m", "pytest", "--jaxguard", script],
        },
        "a trace of 10,000 steps": {
            "jaxguard report": ["-m", "jaxguard", "report", trace],
            "jaxguard report --html": ["-m", "jaxguard", "report", trace, "--html"],
            "jaxguard diff": ["-m", "jaxguard", "diff", trace, trace],
        },
    }
    for title, group in groups.items():
        runs = {name: functools.partial(python, [sys.executable, *a]) for name, a in group.items()}
        print_ratios(title, interleaved(runs, 3), next(iter(runs)))


def main():
    markers()
    status()
    first_nan(1)
    first_nan(6)
    prefetching(8, 0)
    prefetching(1024, 0.004)
    with tempfile.TemporaryDirectory() as name:
        commands(Path(name))


if __name__ == "__main__":
    main()
