import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from jaxguard._core.versions import COMPILE_EVENT


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    def compare(a, b):
        np.testing.assert_allclose(np.asarray(a, complex), np.asarray(b, complex), rtol, atol)

    jax.tree.map(compare, actual, expected)


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def by_update(tx):
    """`tx.apply`, spelt the way of Optax."""

    def step(grads, state, params, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def by_apply(tx):
    return tx.apply


def regression(rows=12, width=4):
    """Parameters, and a batch with a mask that leaves microbatches uneven."""
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(width, 3)), "b": rng.normal(size=3)}
    batch = {"x": rng.normal(size=(rows, width)), "y": rng.normal(size=(rows, 3))}
    batch["mask"] = (np.arange(rows) % 5 != 1) & (np.arange(rows) != 2)
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (params, batch))


def mean_loss(params, batch):
    predicted = jnp.einsum("ni,io->no", batch["x"], params["w"], precision="highest") + params["b"]
    errors = jnp.sum((predicted - batch["y"]) ** 2, axis=1)
    return jnp.sum(errors * batch["mask"]) / jnp.sum(batch["mask"])


def rows_of(batch, start, stop):
    return jax.tree.map(lambda x: x[start:stop], batch)


@contextlib.contextmanager
def counting_compiles():
    """Gives a list, which gets an entry for each program that XLA compiles."""
    compiles = []

    def listener(event, *_, **__):
        if event == COMPILE_EVENT:
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def refused(kind):
    return pytest.raises(jg.GuardError, check=lambda error: error.kind == kind)
