"""Will a 7B-parameter transformer train on eight H100s? Ask XLA's GPU compiler, with no GPU.

The model has the sizes of Llama 2 7B. It trains with AdamW on float32 parameters, computes in
bfloat16, and is fully sharded. The first step does not fit, and the report says which lines are
why. One `jax.checkpoint` mends it. This needs the `cost` extra.
"""

import functools

import jax
import jax.numpy as jnp
import optax
import rich
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec as P

import jaxguard as jg

LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY = 32, 4096, 32, 11008, 32000
BATCH, LENGTH = 16, 2048

mesh = AbstractMesh((8,), ("data",), (AxisType.Auto,))
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


def init():
    """Only its shapes are ever used."""
    square = (LAYERS, WIDTH, WIDTH)
    layers = {name: jnp.zeros(square) for name in ("query", "key", "value", "out")}
    layers |= {name: jnp.zeros((LAYERS, WIDTH, HIDDEN)) for name in ("gate", "up")}
    layers |= {name: jnp.ones((LAYERS, WIDTH)) for name in ("attention_norm", "mlp_norm")}
    layers["down"] = jnp.zeros((LAYERS, HIDDEN, WIDTH))
    return {
        "embedding": jnp.zeros((VOCABULARY, WIDTH)),
        "layers": layers,
        "final_norm": jnp.ones(WIDTH),
        "head": jnp.zeros((WIDTH, VOCABULARY)),
    }


def by_example(x):
    """Without this the compiler may shard activations as it does the weights."""
    return jax.lax.with_sharding_constraint(x, P("data"))


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return normed.astype(x.dtype) * gain


def attention(x, weights):
    query, key, value = (
        by_example(x @ weights[name]).reshape(*x.shape[:2], HEADS, -1)
        for name in ("query", "key", "value")
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / (WIDTH // HEADS) ** 0.5
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), scores.astype(jnp.float32), -1e30)
    probabilities = jax.nn.softmax(scores).astype(x.dtype)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", probabilities, value)
    return mixed.reshape(x.shape) @ weights["out"]


def layer(x, weights):
    weights = optax.tree.cast(weights, jnp.bfloat16)
    x = by_example(x + attention(rms_norm(x, weights["attention_norm"]), weights))
    normed = rms_norm(x, weights["mlp_norm"])
    gate = jax.nn.silu(by_example(normed @ weights["gate"]))
    hidden = gate * by_example(normed @ weights["up"])
    return by_example(x + hidden @ weights["down"]), None


def loss_fn(params, tokens, layer):
    x = by_example(params["embedding"].astype(jnp.bfloat16)[tokens[:, :-1]])
    x, _ = jax.lax.scan(layer, x, params["layers"])
    x = rms_norm(x, params["final_norm"].astype(x.dtype))
    logits = by_example(x @ params["head"].astype(x.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def make_step(layer):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, opt_state, tokens):
        loss, grads = jax.value_and_grad(loss_fn)(params, tokens, layer)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return train_step


def fully_sharded(tree):
    """Each array, cut along its last axis."""

    def shard(x):
        spec = P(*[None] * (x.ndim - 1), "data") if x.ndim else P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(shard, tree)


def arguments():
    params = jax.eval_shape(init)
    opt_state = jax.eval_shape(optimizer.init, params)
    by_rows = NamedSharding(mesh, P("data"))
    tokens = jax.ShapeDtypeStruct((BATCH, LENGTH + 1), jnp.int32, sharding=by_rows)
    return fully_sharded(params), fully_sharded(opt_state), tokens


def main():
    args = arguments()
    count = sum(leaf.size for leaf in jax.tree.leaves(args[0]))
    print(f"{count / 1e9:.2f}B parameters, {BATCH} sequences of {LENGTH}\n")
    before = jg.cost(make_step(layer), *args, on="h100")
    rich.print(before)
    print("\nThe same, with jax.checkpoint around the layer:\n")
    after = jg.cost(make_step(jax.checkpoint(layer)), *args, on="h100")
    rich.print(after)
    return before, after


if __name__ == "__main__":
    main()
