import warnings

import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from tests.checks.helpers import clean, f32, pair

KIND = "unused_loss_scale"
PARAMS = {"w": f32(4, 4)}


def _loss(params, x, dtype=jnp.float16):
    return jnp.mean(jnp.tanh(x.astype(dtype) @ params["w"].astype(dtype)).astype("f4"))


def _arguments(tx):
    return PARAMS, jax.eval_shape(tx.init, PARAMS), f32(2, 4)


@pair(KIND)
def test_plain_grad(bug):
    tx = jg.guard(optax.adam(1e-3), every=2, loss_scale="dynamic")

    def step(params, state, x):
        if bug:
            return tx.apply(jax.grad(_loss)(params, x), state, params)
        return tx.step(_loss, params, state, x)[:2]

    return step, *_arguments(tx)


@pair(KIND)
def test_a_scale_that_was_closed_over(bug):
    tx = jg.guard(optax.sgd(0.1), loss_scale="dynamic")
    first = tx.init({"w": jnp.ones((4, 4))})

    def step(params, state, x):
        with warnings.catch_warnings(action="ignore", category=jg.GuardWarning):
            _, grads = jg.value_and_grad(_loss, first if bug else state)(params, x)
        return tx.apply(optax.tree.scale(0.5, grads), state, params)

    return step, *_arguments(tx)


def test_it_is_a_note_where_nothing_underflows():
    tx = jg.guard(optax.sgd(0.1), loss_scale=8.0)

    def step(params, state, x):
        return tx.apply(jax.grad(_loss)(params, x, jnp.float32), state, params)

    assert [(f.kind, f.severity) for f in jg.check(step, *_arguments(tx)).findings] == [
        (KIND, "note")
    ]


@clean
def test_a_step_that_only_applies():
    tx = jg.guard(optax.sgd(0.1), loss_scale="dynamic")
    return lambda params, state, grads: tx.apply(grads, state, params), *_arguments(tx)[:2], PARAMS


@clean
def test_microbatches_and_several_steps_in_a_loop():
    tx = jg.guard(optax.sgd(0.1), loss_scale="dynamic")

    def turn(carry, x):
        params, state = carry
        _, grads = jg.microbatched(_loss, size=1, state=state)(params, x)
        return tx.apply(grads, state, params), None

    def steps(params, state, x):
        carry, _ = jax.lax.scan(turn, (params, state), jnp.stack([x, -x]))
        return turn(carry, x)[0]

    return steps, *_arguments(tx)
