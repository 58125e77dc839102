"""What `jaxguard run` adds to a training loop whose steps take about 5 ms.

The loops take turns in one process. The ratio of their times needs a quiet machine. The processor
time that the calling thread spends in each call does not.
"""

import itertools
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.timing import shuffled_rounds
from jaxguard.cli._interception import Interception

STEP_SECONDS, CALLS, ROUNDS = 5e-3, 32, 15
TX = optax.adam(1e-3)


def loss(layers, x, key):
    x = x * jax.random.bernoulli(key, 0.9, x.shape)
    for layer in layers.values():
        x = x + jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.mean(x**2)


def train_step(state, x, key):
    params, opt = state
    value, grads = jax.value_and_grad(loss)(params, x, key)
    updates, opt = TX.update(grads, opt)
    return (optax.apply_updates(params, updates), opt), value


def initial_state(depth):
    layers = {f"{i}": {"w": jnp.eye(64) / depth, "b": jnp.zeros(64)} for i in range(depth)}
    return layers, TX.init(layers)


def rows_for(step, depth):
    """The size of batch at which a step takes about `STEP_SECONDS`."""
    rows, key = 4096 // depth, jax.random.key(0)
    for _ in range(3):
        state, x, seconds = initial_state(depth), jnp.ones((rows, 64)), []
        for _ in range(12):
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, x, key))
            seconds.append(time.perf_counter() - start)
        rows = max(1, round(rows * STEP_SECONDS / statistics.median(seconds)))
    return rows


def training(step, depth, rows, *, reads_loss):
    """A loop of `CALLS` steps that goes on where it stopped, and the host's seconds in each."""
    batches = itertools.cycle(jnp.asarray(np.random.default_rng(0).random((7, rows, 64), "f")))
    state, key, in_calls = initial_state(depth), jax.random.key(0), []

    def loop():
        nonlocal state, key
        for _ in range(CALLS):
            key, now = jax.random.split(key)
            x, start = next(batches), time.thread_time()
            state, value = step(state, x, now)
            in_calls.append(time.thread_time() - start)
            if reads_loss:
                float(value)
        jax.block_until_ready(state)

    return loop, in_calls


def typical(in_calls):
    """The mean of a round, which has calls of every kind, in the median round."""
    return np.median(np.reshape(in_calls, (-1, CALLS)).mean(axis=1))


def compare(depth, plain, watched):
    rows, leaves = rows_for(plain, depth), len(jax.tree.leaves(initial_state(depth)))
    for reads_loss in (True, False):
        alone, in_plain = training(plain, depth, rows, reads_loss=reads_loss)
        under, in_watched = training(watched, depth, rows, reads_loss=reads_loss)
        for _ in range(3):  # The first 64 calls are looked at more closely.
            alone(), under()
        in_plain.clear(), in_watched.clear()
        seconds = shuffled_rounds({"alone": alone, "under": under}, ROUNDS, lambda _: None)
        ratios = [b / a for a, b in zip(seconds["alone"], seconds["under"], strict=True)]
        step = statistics.median(seconds["alone"]) / CALLS
        row = (
            f"  {leaves:3} leaves, {'loss read each step' if reads_loss else 'host runs ahead':19}"
        )
        row += f" {step * 1e3:5.2f} ms a step, {statistics.median(ratios) - 1:+6.1%}"
        added = typical(in_watched) - typical(in_plain)
        print(
            f"{row}; {added * 1e6:+4.0f} µs a call, {added / STEP_SECONDS:.1%} of 5 ms", flush=True
        )


def main():
    print("A loop under `jaxguard run`, against the same loop alone")
    plain = jax.jit(train_step, donate_argnums=0)
    with (interception := Interception(Path.cwd())).active():
        for depth in (4, 48):
            # Another function, or the two would share their programs.
            watched = jax.jit(lambda *args: train_step(*args), donate_argnums=0)
            compare(depth, plain, watched)
            interception.end_loops()
    print(interception.report())


if __name__ == "__main__":
    main()
