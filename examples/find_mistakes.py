"""A training step that runs, gives a finite loss, and has five mistakes.

    python examples/find_mistakes.py

prints jaxguard's report on it, and then on the mended step.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg

TX = optax.adam(1e-3)


def flawed_loss(params, batch, key):
    x = batch["x"].astype(jnp.bfloat16)
    hidden = jax.nn.relu(x @ params["hidden"].astype(x.dtype)) / np.sqrt(2)
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
    prediction = hidden @ params["out"].astype(x.dtype)
    return jnp.mean((prediction - batch["y"]) ** 2)


def flawed_step(state, batch):
    loss, grads = jax.value_and_grad(flawed_loss)(state["params"], batch, state["key"])
    updates, optimizer = TX.update(grads, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    best = jnp.minimum(state["best"], loss)
    return state | {"params": params, "optimizer": optimizer, "best": best}


def mended_loss(params, batch, key):
    x = batch["x"].astype(jnp.bfloat16)
    hidden = jax.nn.relu(x @ params["hidden"].astype(x.dtype)) / 2**0.5
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
    prediction = hidden @ params["out"].astype(x.dtype) + params["bias"]
    return jnp.mean((prediction[:, 0] - batch["y"]) ** 2)


def mended_step(state, batch):
    key, now = jax.random.split(state["key"])
    loss, grads = jax.value_and_grad(mended_loss)(state["params"], batch, now)
    updates, optimizer = TX.update(grads, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    best = jnp.minimum(state["best"], loss)
    return {"params": params, "optimizer": optimizer, "best": best, "key": key}


def reports():
    params = {"hidden": jnp.ones((16, 64)), "out": jnp.ones((64, 1)), "bias": jnp.zeros(1)}
    state = {"params": params, "optimizer": TX.init(params), "key": jax.random.key(0)}
    batch = {"x": jnp.ones((32, 16)), "y": jnp.ones(32)}
    flawed = jg.check(flawed_step, state | {"best": float("inf")}, batch)
    return flawed, jg.check(mended_step, state | {"best": jnp.float32("inf")}, batch)


if __name__ == "__main__":
    flawed, mended = reports()
    print(f"{flawed}\n\nThe mended step: {mended}")
