"""A half-precision table's gradient joins its sum by rows, and is rounded as `jax.grad` does it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from benchmarks.compiled import Compiled
from tests.gradients.helpers import assert_equal

TX = jg.guard(optax.sgd(1.0), every=4, weighted=True)
# Some repeat, one counts from the end, and one lies outside the table.
TOKENS = np.int32([[3, 3, 0, -1], [7, 3, 9999, 0]])


def tied(lookup):
    def loss_fn(table, tokens):
        hidden = jnp.sin(lookup(table, tokens)).astype("f4")
        return jnp.sin(hidden @ table.astype("f4").T).mean()

    return loss_fn


def taken(table, tokens):
    return jnp.take(table, tokens, axis=0, fill_value=0)


LOSSES = {
    "alone": lambda table, tokens: jnp.sin(table[tokens].astype("f4")).mean(),
    "clipped": lambda table, tokens: (
        jnp.sin(table.take(tokens, 0, mode="clip")).astype("f4").mean()
    ),
    "tied": tied(lambda table, tokens: table.astype("f4")[tokens]),
    "tied, in nested calls": jax.jit(tied(taken)),
    "twice": tied(lambda table, tokens: taken(table, tokens) * table[tokens[::-1]]),
    "by columns": lambda table, tokens: jnp.sin(table[:, tokens]).astype("f4").mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_sums_are_those_of_whole_gradients(name):
    loss_fn = LOSSES[name]
    table = jnp.asarray(np.random.default_rng(0).normal(size=(64, 4)), jnp.bfloat16)

    def sums(step):
        # XLA is otherwise free to leave a rounding out.
        step = jax.jit(step, compiler_options={"xla_allow_excess_precision": False})
        state = TX.init(table)
        for shift, weight in enumerate([2.0, 0.0, 4.0]):
            state = step(state, TOKENS + shift, weight)
        return state.window.window_sums

    assert_equal(
        sums(lambda state, x, n: TX.step(loss_fn, table, state, x, weight=n)[1]),
        sums(lambda state, x, n: TX.apply(jax.grad(loss_fn)(table, x), state, table, weight=n)[1]),
    )


def test_a_lookup_stores_no_gradient_of_the_whole_table(h100s):
    """On a GPU, since the CPU's compiler widens the whole table for the lookup itself."""
    table, loss_fn = jax.ShapeDtypeStruct((8192, 256), jnp.bfloat16), LOSSES["alone"]

    def by_rows(table, state, tokens):
        return TX.step(loss_fn, table, state, tokens, weight=1)

    def whole(table, state, tokens):
        return TX.apply(jax.grad(loss_fn)(table, tokens), state, table, weight=1)

    def bytes_an_entry(step):
        return Compiled.of(h100s(1), TX.init, step, table, TOKENS).temporary_bytes / table.size

    assert bytes_an_entry(by_rows) < 0.1 and bytes_an_entry(whole) >= 2


def test_each_device_adds_its_own_rows():
    tx = jg.guard(optax.sgd(1.0), every=2, axis_name="data")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    table = jax.device_put(jnp.ones((64, 4), jnp.bfloat16), jax.NamedSharding(mesh, jax.P()))

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(jax.P(), tx.state_specs, jax.P("data")), out_specs=tx.state_specs
    )
    def step(table, state, tokens):
        return tx.step(lambda table: taken(table, tokens).mean(), table, state)[1]

    expected = [
        jax.grad(lambda x, row=row: taken(x, row).mean())(np.ones((64, 4), "f")) for row in TOKENS
    ]
    assert_equal(step(table, tx.init(table), TOKENS).window.window_sums, np.stack(expected))
