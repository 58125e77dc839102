"""LoRA: train low-rank adapters on a frozen int8 base, which costs the guard nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg

WIDTH, RANK, ROWS, MICROBATCHES = 256, 4, 32, 400


def quantized(weights):
    scale = jnp.abs(weights).max(axis=0) / 127
    return {"values": jnp.round(weights / scale).astype(jnp.int8), "scale": scale}


def predict(params, x):
    base, adapter = params["base"], params["adapter"]
    return (x @ base["values"]) * base["scale"] + x @ adapter["down"] @ adapter["up"]


def mean_loss(params, x, y):
    return jnp.mean((predict(params, x) - y) ** 2)


def main():
    rng = np.random.default_rng(0)

    def normal(rows, columns):
        return rng.standard_normal((rows, columns), np.float32) * rows**-0.5

    # The new task differs from the one that the base has learnt by a matrix of low rank.
    pretrained = normal(WIDTH, WIDTH)
    wanted = pretrained + normal(WIDTH, RANK) @ normal(RANK, WIDTH)
    adapter = {"down": normal(WIDTH, RANK), "up": np.zeros((RANK, WIDTH), np.float32)}
    start = {"base": quantized(pretrained), "adapter": adapter}

    # The optimizer is the only place that says what is frozen. The guard reads it from there.
    frozen = {"base": True, "adapter": False}
    tx = jg.guard(
        optax.selective_transform(optax.adam(0.02), freeze_mask=frozen), every=2, clip=1.0
    )
    params, state = start, tx.init(start)
    for name, tree in ("the base", params["base"]), ("the guard's state", state):
        print(f"{name}: {sum(x.nbytes for x in jax.tree.leaves(tree)):,} bytes")

    @jg.jit
    def step(params, state, x, y):
        return tx.step(mean_loss, params, state, x, y)

    losses = []
    for _ in range(MICROBATCHES):
        x = rng.standard_normal((ROWS, WIDTH), np.float32)
        params, state, loss = step(params, state, x, x @ wanted)
        losses.append(loss)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}: {jg.status(state).steps} windows applied")
    print("checks:", step.report())
    return start, params


if __name__ == "__main__":
    main()
