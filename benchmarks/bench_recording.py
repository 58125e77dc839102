"""What watching a step costs, beside JAX's own ways to look inside it, and reading a long trace."""

import contextlib
import functools
import io
import resource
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
from benchmarks.timing import shuffled_rounds
from examples import transformer
from jaxguard.cli.main import main as command
from jaxguard.recording._capture.statistics import measure

EVERY = 4


def ignore(grads):
    pass


def demo():
    """The model, batch and optimizer of examples/train_transformer.py."""
    tx = jg.guard(optax.adamw(1e-3), every=EVERY, weighted=True, clip=1.0, loss_scale="dynamic")
    params = transformer.init(jax.random.key(0), width=96, layers=2, length=64)
    tokens = jax.random.randint(jax.random.key(1), (8, 65), 0, transformer.VOCABULARY)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": jnp.ones((8, 64))}

    def step(look, params, state, batch):
        tokens = jnp.count_nonzero(batch["mask"])
        if look is ignore:
            return tx.step(transformer.mean_loss, params, state, batch, weight=tokens)
        # A callback has to be given whole gradients.
        loss, grads = jg.value_and_grad(transformer.mean_loss, state)(params, batch)
        look(grads)
        return *tx.apply(grads, state, params, weight=tokens), loss

    return step, params, tx.init(params), batch


def many_leaves(rows, layers=500, width=32):
    """Residual layers under plain SGD, with a kernel and a bias each."""
    rng, tx = np.random.default_rng(0), optax.chain(jg.check_gradients(), optax.sgd(1e-3))

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape).astype(np.float32) / width)

    def loss_fn(params, x):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)
        y, _ = jax.lax.scan(lambda x, p: (x + jnp.tanh(x @ p[0] + p[1]) / 10, None), x, stacked)
        return jnp.mean(y**2)

    def step(look, params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        look(grads)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = [(normal(width, width), normal(width)) for _ in range(layers)]
    return step, params, tx.init(params), normal(rows, width)


def bare_update(leaves=1000, size=256):
    """The worst case: no model, so a step does little more than hand its leaves to Adam."""
    tx = optax.chain(jg.check_gradients(), optax.adam(1e-3))

    def step(look, params, state, batch):
        grads = jax.tree.map(lambda p: p * batch, params)
        look(grads)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, grads[0][0]

    params = list(map(jnp.asarray, np.random.default_rng(0).random((leaves, size), np.float32)))
    return step, params, tx.init(params), jnp.float32(0.5)


def through_callback(grads):
    """The same statistics, sent to the host by one callback."""
    rows = jnp.concatenate([measure(x[None]) for x in jax.tree.leaves(grads)])
    jax.debug.callback(lambda rows: None, rows)


def runner(step, params, state, batch):
    carry = jax.tree.map(jnp.copy, (params, state))

    def window():
        nonlocal carry
        for _ in range(EVERY):
            *carry, loss = step(*carry, batch)
        return jax.block_until_ready((loss, carry))[0]

    return window


def overheads(title, folder, step, *arguments, rounds, rivals=False):
    def jitted(look=ignore):
        return jax.jit(functools.partial(step, look), donate_argnums=(0, 1))

    def watched(values, path, **options):
        return jg.Recorder(path, values=values, overwrite=True, **options).watch(jitted())

    steps = {"plain": jitted()}
    steps["metadata, to a file"] = watched(False, folder / "metadata.jsonl")
    steps["values, to a file"] = watched(True, folder / "values.jsonl")
    steps["plain again"] = steps["plain"]  # On buffers of its own: this row shows the noise.
    if rivals:
        steps["values and replay"] = watched(True, folder / "replay.jsonl", replay=True)
        checked = checkify.checkify(jitted(), checkify.nan_checks)
        checked = jax.jit(checked, donate_argnums=(0, 1))
        steps["jax.debug.callback"] = jitted(through_callback)
        steps["checkify's NaN checks"] = lambda *args: checked(*args)[1]
    runs, first_call = {name: runner(fn, *arguments) for name, fn in steps.items()}, {}
    losses = []
    for name, run in runs.items():
        start = time.perf_counter()
        losses.append(run())
        first_call[name] = time.perf_counter() - start
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    # In a real run, no other program has just filled the caches.
    seconds = shuffled_rounds(runs, rounds, before=lambda run: run())
    print(f"\n{title}")
    for name, times in seconds.items():
        added = np.median(np.divide(times, seconds["plain"])) - 1  # It shows only within a round.
        each = np.median(times) / EVERY * 1e3
        print(f"  {name:22} {each:8.2f} ms {added:+7.1%}   first call {first_call[name]:5.1f} s")


def long_trace(folder, steps=500_000):
    """A real trace of 16 gradients, whose last step is repeated."""
    path = folder / "long.jsonl"
    with jg.Recorder(path, values=True) as recorder:
        recorder.watch(jax.jit(lambda x: jg.observe([x] * 16, "g", gradient=True)))(jnp.ones(3))
    lines = path.read_text().splitlines(keepends=True)
    pair = "".join(line for line in lines if line.startswith(('{"type":"step', '{"type":"values')))
    with path.open("a") as file:
        file.writelines(pair.replace('"step":0', f'"step":{step}') for step in range(1, steps))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["report", str(path)])
    seconds = time.perf_counter() - start
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    unit = 1e6 if sys.platform == "darwin" else 1e3
    assert f"steps: {steps:,}" in printed.getvalue()
    print(f"\njaxguard report on {2 * steps:,} records ({path.stat().st_size / 1e6:.0f} MB)")
    print(f"  {seconds:.1f} s; peak memory grew by {grown / unit:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        long_trace(Path(name))
        overheads("the demo's step", Path(name), *demo(), rounds=61, rivals=True)
        overheads("1,000 leaves, 256 rows", Path(name), *many_leaves(256), rounds=13)
        overheads("1,000 leaves, only Adam", Path(name), *bare_update(), rounds=25)
