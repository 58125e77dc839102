import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from tests.checks.helpers import (
    KEY,
    clean,
    f32,
    flags,
    i32,
    pair,
)

KIND = "captured_constant"
IGNORED_ARGUMENT = ("unused_input",)


@pair(KIND, arrays=1, nbytes=256 * 64 * 4, also=IGNORED_ARGUMENT)
def test_numpy_table_in_a_nested_jit_in_a_cond(bug):
    table = np.ones((256, 64), "float32")

    @jax.jit
    def lookup(ids, given):
        return jnp.take(table if bug else given, ids, 0).sum()  # here

    return (lambda on, *args: lax.cond(on, lookup, lambda *_: 0.0, *args)), flags(), i32(4), table


@pair(KIND, arrays=6, also=IGNORED_ARGUMENT)
def test_many_small_arrays_together(bug):
    teacher = [jnp.full((64, 64), float(i)) for i in range(6)]

    def predict(x, given):
        for w in teacher if bug else given:
            x = jnp.tanh(x @ w)  # here
        return x

    return predict, f32(2, 64), teacher


@pair(KIND, also=IGNORED_ARGUMENT)
def test_equinox_model_in_a_closure(bug):
    frozen = eqx.nn.Linear(256, 256, key=random.key(0))
    return eqx.filter_jit(lambda model, x: (frozen if bug else model)(x)), frozen, f32(256)


@clean
def test_one_small_array_used_in_many_places():
    small = jnp.ones((64, 64))
    inner = [jax.jit(lambda x: x @ small) for _ in range(8)]
    return (lambda x: sum(f(x) for f in inner)), f32(64)


@clean
def test_masks_computed_in_the_step_and_traced_values_in_a_loop():
    def fn(w, xs):
        mask = jnp.tril(jnp.ones((256, 256)))
        return lax.map(lambda x: x @ (w * mask), xs)

    return fn, f32(256, 256), f32(3, 256)


@clean
def test_tables_that_follow_from_the_shapes():
    def fn(x):
        rotated = eqx.nn.RotaryPositionalEmbedding(128)(x)
        return jnp.where(np.tril(np.ones((512, 512), bool)), rotated @ rotated.T, -1e9)

    return fn, f32(512, 128)


@pair(KIND, arrays=1)
def test_learned_positions_but_not_sinusoidal_or_rotary_ones(bug):
    angles = np.arange(1024)[:, None] * 1e4 ** -np.linspace(0, 1, 32)
    waves = np.concatenate([np.sin(angles), np.cos(angles)], 1)[None]
    table = np.random.default_rng(0).permuted(waves[:, 1:], axis=1) if bug else waves[:, 1:]
    table = jnp.asarray(np.concatenate([waves[:, :1], table], 1), jnp.bfloat16)
    rotations = np.exp(1j * angles).astype("complex64")
    return (lambda x: ((x + table[:, :8])[..., :32] * jnp.asarray(rotations)[:8]).real), f32(8, 64)


@pair(KIND)
def test_tokens_but_not_a_lookup_table(bug):
    table = jnp.arange(2**15) % 7

    def fn(w, rows):
        return jax.grad(lambda w: w[table[rows]].sum())(w) if bug else table[rows]  # here

    return fn, f32(7), i32(4)


@pair(KIND)
def test_a_data_set_in_batches_but_not_the_one_that_is_fitted_whole(bug):
    data = jnp.ones((4096, 8))

    def step(w, key):
        batch = data[random.randint(key, (4,), 0, 4096)] if bug else data  # here
        return w - jax.grad(lambda w: jnp.tanh(batch @ w).sum())(w)

    return step, f32(8), KEY
