"""The compiled runner that all experiments share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

from jaxguard._core.tracing import trace
from jaxguard._ir.graph import Graph
from jaxguard.probes._lockstep import Lockstep, movements

X = np.arange(4, dtype="float32")


def tapped(fn, x, op="sin", wide=False):
    body = trace(fn, (x,)).body
    (value,) = Graph(body).values(op)

    @jax.jit
    def run(x):
        lockstep = Lockstep(wide)
        lockstep.tap(value)
        ((result,),) = lockstep.start(body, [x])
        return result, lockstep.kept[value]

    return run(x)


def on_shards(fn):
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("i"), out_specs=P("i"))


def counted(x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1]


def branch(x):
    return lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (jax.jit(jnp.sin, donate_argnums=0), np.sin(X)),
        (lambda x: lax.map(jnp.sin, x), np.sin(X)),
        (counted, np.sin(np.sin(X))),
        (branch, np.zeros(4)),
        (on_shards(branch), np.sin(X)[:, None]),
        (on_shards(counted), np.sin(np.sin(X))[:, None]),
    ],
)
def test_a_tap_leaves_any_control_flow(fn, expected):
    result, kept = tapped(fn, X)
    np.testing.assert_allclose(result, fn(X), rtol=1e-6)
    np.testing.assert_allclose(kept, expected, rtol=1e-6)


def test_no_callback_runs():
    calls = []

    def step(x):
        jax.debug.callback(calls.append, x)
        io_callback(calls.append, None, x, ordered=True)
        return jnp.sin(x)

    jax.block_until_ready(tapped(step, X))
    assert not calls


def test_a_wide_run_is_the_same_program_in_float32():
    def step(x, dtype):
        x = x.astype(dtype)
        return jnp.sin(x.at[jnp.array([0, 0])].add(301 * x[1:3]) @ x[:, None])

    x = X + np.float32(0.001)
    result, _ = tapped(lambda x: step(x, jnp.bfloat16), x, wide=True)
    # The literal was rounded to 300 before the jaxpr had it.
    x0 = x[0] + 300 * (x[1] + x[2])
    np.testing.assert_allclose(result, [np.sin(x0 * x[0] + x[1:] @ x[1:])], rtol=1e-4)


def test_movements_come_in_program_order_with_their_size():
    body = trace(lambda x, y: lax.map(jnp.exp, jnp.sin(x) + 0 * y) + jnp.cos(y), (X, X)).body
    values = Graph(body).values("sin", "mul", "exp", "cos")
    (moved,) = movements(body, [X, X], [X, X + (X > 2)], values)
    assert (moved.value.op, moved.share) == ("cos", 0.25)
    assert moved.size == pytest.approx(abs(np.cos(4) - np.cos(3)) / np.linalg.norm(np.cos(X)))
