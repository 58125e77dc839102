"""What the checks add to tracing a transformer's training step, and to calling it."""

import gc
import statistics
import time
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg
from benchmarks.timing import interleaved, print_ratios
from jaxguard._core.tracing import trace
from jaxguard._ir.control import walk
from jaxguard.checks._program import Program
from jaxguard.checks._registry import run_rules

WIDTH, HEADS, VOCABULARY = 64, 4, 256
TX = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(3e-4, 1000))
)


def dense(p, x):
    return x @ p["kernel"].astype(x.dtype) + p["bias"].astype(x.dtype)


def norm(p, x):
    wide = x.astype(jnp.float32)
    wide = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + 1e-6)
    return (wide * p["scale"] + p["bias"]).astype(x.dtype)


def dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)


def layer(p, x, key):
    first, second = jax.random.split(key)
    h = norm(p["norm1"], x)
    q, k, v = (dense(p[name], h).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / q.shape[-1] ** 0.5
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)
    h = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(x.dtype), v)
    x += dropout(first, dense(p["out"], h.reshape(x.shape)))
    return x + dropout(second, dense(p["down"], jax.nn.gelu(dense(p["up"], norm(p["norm2"], x)))))


def loss(params, tokens, key):
    x = params["embedding"][tokens[:, :-1]].astype(jnp.bfloat16)
    for index, p in enumerate(params["layers"]):
        x = layer(p, x, jax.random.fold_in(key, index))
    logits = x.astype(jnp.float32) @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        half, drop = {"dtype": jnp.bfloat16}, nn.Dropout(0.1, deterministic=False)
        x = nn.Embed(VOCABULARY, WIDTH)(tokens).astype(jnp.bfloat16)
        for _ in range(24):
            attention = nn.MultiHeadAttention(HEADS, **half)
            x += drop(attention(nn.LayerNorm(**half)(x), mask=nn.make_causal_mask(tokens)))
            hidden = nn.gelu(nn.Dense(WIDTH, **half)(nn.LayerNorm(**half)(x)))
            x += drop(nn.Dense(WIDTH, **half)(hidden))
        return nn.Dense(VOCABULARY)(x.astype(jnp.float32))


def linen_loss(params, tokens, key):
    logits = LinenModel().apply(params, tokens[:, :-1], rngs=key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def new_step(loss=loss):
    """A function that JAX has not traced yet."""

    def step(params, state, tokens, key):
        value, grads = jax.value_and_grad(loss)(params, tokens, key)
        updates, state = TX.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def initial(layers):
    weights, vector = jnp.full((WIDTH, WIDTH), 0.01, jnp.float32), jnp.ones(WIDTH)
    block = {name: {"kernel": weights, "bias": vector} for name in [*"qkv", "out", "up", "down"]}
    block |= {name: {"scale": vector, "bias": vector} for name in ("norm1", "norm2")}
    params = {
        "embedding": jnp.full((VOCABULARY, WIDTH), 0.01, jnp.float32),
        "layers": [block] * layers,
    }
    return params, TX.init(params), jnp.ones((4, 33), jnp.int32), jax.random.key(0)


def tracing(title, loss, args):
    checked = jg.jit(new_step(loss))
    equations = sum(1 for _ in walk(checked.trace(*args).jaxpr))
    assert not checked.report().findings, checked.report()
    rivals = {
        "jax.jit": lambda: jax.jit(new_step(loss)).trace(*args),
        "jg.jit": lambda: jg.jit(new_step(loss)).trace(*args),
    }
    # Tracing runs on one thread, so CPU time is its cost whatever else the machine does.
    seconds = {name: [] for name in rivals}
    for _ in range(9):
        for name, run in rivals.items():
            gc.collect()  # Or one pays for the other's garbage.
            start = time.process_time()
            run()
            seconds[name].append(time.process_time() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print_ratios(f"Tracing {title}: {equations:,} equations", medians, "jax.jit")
    print(f"  jg.jit adds {medians['jg.jit'] / medians['jax.jit'] - 1:.1%}")


def growth(*depths):
    print("\nAll rules on a traced step")
    for layers in depths:
        traced = trace(new_step(), jax.eval_shape(lambda layers=layers: initial(layers)))
        equations = sum(1 for _ in walk(traced.body.jaxpr))
        gc.collect()
        start = time.process_time()
        assert not list(run_rules(Program(traced), frozenset()))
        seconds = time.process_time() - start
        each = seconds / equations * 1e6
        print(f"  {equations:7,} equations {seconds * 1e3:8.0f} ms {each:6.1f} µs each")


def long_context(layers=32, positions=32_768):
    params, state, _, key = jax.eval_shape(lambda: initial(layers))
    tokens = jax.ShapeDtypeStruct((8, positions + 1), jnp.int32)
    start = time.process_time()
    report = jg.check(new_step(), params, state, tokens, key)
    seconds = time.process_time() - start
    assert not report.findings, report

    tracemalloc.start()
    jg.check(new_step(), params, state, tokens, key)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"\njg.check of {layers} layers at {positions:,} positions")
    print(f"  {seconds:.1f} s with tracing, and {peak / 2**20:.0f} MiB allocated at the peak")


def calling():
    args = initial(1)
    plain, checked = jax.jit(new_step()), jg.jit(new_step())
    assert plain.lower(*args).as_text() == checked.lower(*args).as_text()
    jax.tree.map(np.testing.assert_array_equal, plain(*args), checked(*args))
    x = jnp.ones(8)

    def calls(fn):
        return lambda: jax.block_until_ready([fn(x) for _ in range(2000)])

    rivals = {"jax.jit": calls(jax.jit(jnp.negative)), "jg.jit": calls(jg.jit(jnp.negative))}
    print_ratios("2,000 calls of a tiny function", interleaved(rivals, rounds=21), "jax.jit")


def main():
    calling()
    tracing("24 layers in plain JAX", loss, jax.eval_shape(lambda: initial(24)))
    tokens, key = initial(1)[2:]
    params = jax.eval_shape(LinenModel().init, key, tokens)
    tracing("24 layers in Flax", linen_loss, (params, jax.eval_shape(TX.init, params), tokens, key))
    growth(24, 240)
    long_context()


if __name__ == "__main__":
    main()
