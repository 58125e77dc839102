import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

import jaxguard as jg
from tests.checks.helpers import (
    clean,
    f32,
    i32,
    pair,
)

KIND = "wasted_donation"


def _step(w, x):
    return w - 0.1 * x.mean(0), x.sum()


@pair(KIND, path="w", nbytes=1024)
def test_evaluation_donates_the_parameters(bug):
    return (
        jax.jit(lambda w, x: (x @ w).sum(), donate_argnums=0 if bug else ()),
        f32(256),
        f32(2, 256),
    )


@pair(KIND, also=("state_drift",), path="w")
def test_result_has_another_dtype(bug):
    def step(w, x):
        return _step(w, x)[0].astype(jnp.bfloat16 if bug else w.dtype)

    return jax.jit(step, donate_argnames="w"), f32(256), f32(2, 256)


@pair(KIND, path="x")
def test_batch_that_a_result_could_take(bug):
    def step(w, x):
        return w - x.T @ x, x @ w

    return jax.jit(step, donate_argnums=int(bug)), f32(64, 64), f32(8, 64)


@pair(KIND, path="frozen", severity="note")
def test_large_argument_that_is_not_returned(bug):
    def step(w, frozen, x):
        return _step(w, x @ frozen)

    return jax.jit(step, donate_argnums=(0, 1) if bug else 0), f32(8), f32(256, 8), f32(2, 256)


@pair(KIND, path="w")
def test_nested_in_a_cond(bug):
    inner = jax.jit(_step, donate_argnums=0)

    def outer(w, x):
        return lax.cond(x.sum() > 0, lambda: inner(w, x)[0], lambda: w)  # here

    return jg.jit(outer, donate_argnums=0 if not bug else ()), f32(256), f32(2, 256)


@pair(KIND)
def test_nested_filter_jit(bug):
    inner = eqx.filter_jit(_step, donate="all")

    def twice(w, x):
        return inner(inner(w, x)[0], 2 * x)

    return eqx.filter_jit(twice, donate="none" if bug else "all"), f32(256), f32(2, 256)


@clean
def test_python_calls_the_jit_that_donates():
    inner = jax.jit(_step, donate_argnums=0)
    return (lambda w, x: inner(w, x)), f32(256), f32(2, 256)


@clean
def test_equinox_donates_a_large_batch_along():
    return eqx.filter_jit(_step, donate="all"), f32(4), f32(256, 4)


@clean
def test_a_buffer_is_reused_for_another_result():
    return jax.jit(lambda x: jnp.tanh(x).reshape(-1), donate_argnums=0), f32(16, 16)


@pair(KIND, path="teacher")
def test_second_model_that_is_only_read(bug):
    def step(w, grads, teacher, x):
        return w - 0.1 * (grads + x @ teacher)

    return jax.jit(step, donate_argnums=(0, 1, 2) if bug else (0, 1)), *[f32(16, 16)] * 4


@pair(KIND, severity="note", nbytes=16)
def test_a_few_bytes_are_a_note(bug):
    inner = jax.jit(_step, donate_argnums=0 if bug else ())
    return jax.jit(lambda w, x: inner(w, x)), f32(4), f32(2, 4)


@clean
def test_a_result_of_another_dtype_but_the_same_size():
    return jax.jit(lambda ids: ids.astype(jnp.float32) * 2, donate_argnums=0), i32(512)
