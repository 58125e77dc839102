"""Record a run that goes wrong: a NaN that explains itself, a ragged batch and a spike."""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformer

import jaxguard as jg

LENGTH, ROWS, EVERY = 32, 8, 2


def loss(params, batch, key):
    tokens = batch["tokens"]
    inputs = jnp.where(jax.random.bernoulli(key, 0.05, tokens.shape), 0, tokens)[:, :-1]
    logits = jg.observe(transformer.logits(params, inputs, jnp.float16), "logits")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    per_row = jnp.sum(losses * batch["mask"], 1) / batch["mask"].sum(1)  # An empty row: 0 / 0.
    return per_row.mean()


def make_batch(rng, rows=ROWS):
    """Rows that count upwards, which a model soon learns."""
    tokens = (rng.integers(64, size=(rows, 1)) + np.arange(LENGTH + 1)) % 64
    return {"tokens": tokens.astype(np.int32), "mask": np.ones((rows, LENGTH), np.float32)}


def train(recorder, windows, layers):
    tx = jg.guard(optax.adam(3e-3), every=EVERY, clip=1.0, loss_scale="dynamic")
    params = transformer.init(jax.random.key(0), width=32, layers=layers, length=LENGTH)
    params["spare_head"] = jnp.copy(params["head"])  # The model never uses it.
    state, rng = tx.init(params), np.random.default_rng(0)

    @recorder.watch
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch, key):
        value, grads = jg.value_and_grad(loss, state)(params, batch, key)
        return *tx.apply(grads, state, params), value

    for number, keys in enumerate(jax.random.split(jax.random.key(1), (windows, EVERY))):
        rows = ROWS // 2 if number == windows * 3 // 4 else ROWS  # The end of an epoch.
        window = [(make_batch(rng, rows), key) for key in keys]
        if number == windows // 2:
            window[1][0]["mask"][3] = 0
        if number == windows * 5 // 6:
            window[0][0]["tokens"][:] = rng.integers(64, size=(rows, LENGTH + 1))  # Noise.
        for batch, key in window:
            params, state, _ = step(params, state, batch, key)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="default: a new temporary file")
    parser.add_argument("--windows", type=int, default=60, help="optimizer steps (default: 60)")
    parser.add_argument("--layers", type=int, default=2, help="transformer blocks (default: 2)")
    arguments = parser.parse_args(argv)
    try:
        recorder = jg.Recorder(
            arguments.trace or Path(tempfile.mkdtemp(), "run.jsonl"), values=True, replay=True
        )
    except OSError as error:
        parser.error(str(error))
    with recorder:
        train(recorder, arguments.windows, arguments.layers)
    print(f"{recorder.report()}\n\nFor the charts: jaxguard report {recorder.path} --html")


if __name__ == "__main__":
    main()
