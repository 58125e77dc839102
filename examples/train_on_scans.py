"""Train on 12-bit JPEG 2000 scans, through `decode_batch`, `prefetch` and `guard`.

    python examples/train_on_scans.py

The scans are made up. Half of them have a faint spot, a few counts of 4,095 high, which would be
gone after a conversion to 8 bits. One file is cut short: it is warned of and left out, and the
others keep their labels.
"""

import argparse
import tempfile
from pathlib import Path

import imagecodecs
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg

SIZE, BATCH = 32, 16


def write_scans(folder, count, rng):
    y, x = np.mgrid[:SIZE, :SIZE] - SIZE // 2
    spot = 6 * (x**2 + y**2 < 36)
    labels = rng.integers(0, 2, count)
    paths = [folder / f"scan{index}.jp2" for index in range(count)]
    for path, label in zip(paths, labels, strict=True):
        scan = 16 * rng.integers(50, 250) + rng.integers(0, 8, (SIZE, SIZE)) + label * spot
        path.write_bytes(imagecodecs.jpeg2k_encode(scan.astype(np.uint16), bitspersample=12))
    paths[3].write_bytes(paths[3].read_bytes()[:-100])
    return paths, labels


def batches(paths, labels, epochs, rng):
    """This runs on the prefetching thread, so decoding overlaps with the step."""
    for _ in range(epochs):
        for chosen in rng.permutation(len(paths)).reshape(-1, BATCH):
            for group in jg.decode_batch([paths[index] for index in chosen]).groups:
                yield {"scans": group.array, "labels": labels[chosen][group.source_indices]}


def mean_loss(params, batch):
    counts = batch["scans"].astype(jnp.float32)
    contrast = (counts - counts.mean(axis=(1, 2, 3), keepdims=True)) / 8
    logits = contrast.reshape(len(contrast), -1) @ params["kernel"] + params["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def train(folder, scans=128, epochs=4):
    """The loss of each microbatch."""
    rng = np.random.default_rng(0)
    paths, labels = write_scans(folder, scans, rng)
    # Weighted by its images, a microbatch that lost one counts for that much less.
    tx = jg.guard(optax.adam(1e-2), every=2, weighted=True, clip=1.0)
    params = {"kernel": jnp.zeros((SIZE * SIZE, 2)), "bias": jnp.zeros(2)}
    state = tx.init(params)

    @jg.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        loss, grads = jg.value_and_grad(mean_loss, state)(params, batch)
        updates, state = tx.update(grads, state, params, weight=len(batch["labels"]))
        return optax.apply_updates(params, updates), state, loss

    spec = {"scans": jg.spec(f"n {SIZE} {SIZE} 1", jnp.uint16), "labels": jg.spec("n", jnp.int32)}
    losses = []
    for batch in jg.prefetch(batches(paths, labels, epochs, rng), spec=spec):
        params, state, loss = step(params, state, batch)
        losses.append(loss)
    return jax.device_get(losses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    with tempfile.TemporaryDirectory() as folder:
        losses = train(Path(folder), epochs=parser.parse_args().epochs)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} microbatches")
