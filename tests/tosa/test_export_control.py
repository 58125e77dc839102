"""cond, while and scan give JAX's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxguard import tosa
from jaxguard.tosa._format.reader import read_graph
from tests.tosa.comparing import assert_matches_jax, normal

X, WEIGHTS = normal(4, 3), normal(3, 3)


@pytest.mark.parametrize("flag", [False, True])
def test_cond(flag):
    def fn(flag, x):
        bias = jnp.broadcast_to(x[0], x.shape)
        given = lax.cond(flag, lambda: (x @ WEIGHTS, bias), lambda: (x, jnp.ones_like(x)))
        return given, lax.cond(flag, lambda: 1, lambda: 2)

    assert_matches_jax(fn, np.bool_(flag), X)


@pytest.mark.parametrize("index", [-1, 1, 2, 3, 9])
def test_switch(index):
    branches = [lambda x, n=n: x * n for n in range(5)]
    assert_matches_jax(lambda i, x: lax.switch(i, branches, x), np.int32(index), X)


def test_a_constant_condition_leaves_no_control_flow():
    def fn(x):
        return lax.cond(jnp.arange(3).sum() > 2, jnp.sin, jnp.sort, x)

    assert_matches_jax(fn, X)
    assert tosa.validate(tosa.export(fn, X), "PRO-FP").ok


def test_while_under_vmap_stops_each_row_in_its_own_time():
    def doublings(x):
        return lax.while_loop(lambda s: abs(s[1]).sum() < 3, lambda s: (s[0] + 1, s[1] * 2), (0, x))

    assert_matches_jax(jax.vmap(doublings), X)
    assert_matches_jax(jax.vmap(jax.vmap(doublings)), X)


@pytest.mark.parametrize("limit", [0.0, 50.0])
def test_while(limit):
    def fn(x, limit):
        return lax.while_loop(
            lambda state: abs(state[1]).sum() < limit,
            lambda state: (state[0] + 1, state[1] * 1.5 + x),
            (0, jnp.ones_like(x)),
        )

    assert_matches_jax(fn, X, np.float32(limit))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    def fn(xs, gain):
        def step(state, inputs):
            state = jnp.tanh(state @ WEIGHTS + inputs[0] * inputs[1]) * gain + inputs[2]
            return state, (state, state.sum() > 0, jnp.ones(2))

        return lax.scan(step, jnp.zeros(3), (xs, jnp.arange(4), jnp.ones((4, 3))), reverse=reverse)

    assert_matches_jax(fn, X, np.float32(0.9))


def test_nested_loops_and_branches():
    def fn(xs, count):
        def step(total, x):
            def body(i, y):
                return lax.cond(i % 2 == 0, lambda: y + x[i], lambda: y * 0.5)

            return lax.fori_loop(0, count, body, total), total

        return lax.scan(step, 0.0, xs), lax.scan(lambda c, _: (c + 1, None), count, length=0)

    assert_matches_jax(fn, X, np.int32(3))


def test_constants_do_not_count_against_the_limit_on_lists():
    weights = [normal(3, seed=seed) for seed in range(70)]

    def fn(x):
        return lax.fori_loop(0, 2, lambda _, y: jnp.tanh(sum(y * w for w in weights)), x)

    operators = read_graph(tosa.export(fn, X)).regions[0].blocks[0].operators
    assert [len(op.inputs) for op in operators if op.name == "WHILE_LOOP"] == [2]


def test_remat_and_custom_derivatives_are_transparent():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))
    assert_matches_jax(jax.jit(jax.checkpoint(lambda x: double(jax.nn.relu(x)))), X)
