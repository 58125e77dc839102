"""What `skip_spikes` recovers on the demo, when some windows hold corrupted batches."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxguard as jg

sys.path.append(str(Path(__file__).parents[1] / "examples"))  # They import each other by name.
import train_transformer as demo
import transformer

WINDOWS, PERIOD, SEEDS = 300, 20, 2


def corrupted(batch):
    """As a loader that has lost its place in a file might give it: every target is one byte."""
    return batch | {"targets": np.full_like(batch["targets"], 255)}


def trained(tx, step, lines, seed, corrupts):
    params = transformer.init(jax.random.key(seed), width=96, layers=2, length=demo.LENGTH)
    state, rng = tx.init(params), np.random.default_rng(seed)
    for window in range(WINDOWS):
        for _ in range(demo.EVERY):
            batch = demo.shifted(demo.sample(lines, rng))
            is_bad = corrupts and window % PERIOD == PERIOD - 1
            params, state, _ = step(params, state, corrupted(batch) if is_bad else batch)
    return params, int(jg.status(state).skipped_spikes)


def main():
    lines = demo.read_lines(None, None)
    training, held_out = [line for i, line in enumerate(lines) if i % 10], lines[::10]
    rng, loss = np.random.default_rng(0), jax.jit(transformer.mean_loss)
    batches = [demo.shifted(demo.sample(held_out, rng)) for _ in range(40)]
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, WINDOWS // 10, WINDOWS)
    print(f"held-out loss after {WINDOWS} windows, and the spikes skipped, for each seed")
    for skips in (False, True):
        settings = {"weighted": True, "clip": 1.0, "loss_scale": "dynamic", "warn": False}
        tx = jg.guard(optax.adamw(rate), every=demo.EVERY, skip_spikes=skips, **settings)
        step = demo.make_step(tx, transformer.mean_loss)
        for corrupts in (False, True):
            runs = [trained(tx, step, training, seed, corrupts) for seed in range(SEEDS)]
            results = [f"{np.mean([loss(p, b) for b in batches]):.3f} ({n})" for p, n in runs]
            data = f"one window in {PERIOD} corrupted" if corrupts else "clean"
            print(f"  skip_spikes={skips!s:5} {data:28}", *results, flush=True)


if __name__ == "__main__":
    main()
