"""What the optimizer itself makes non-finite reaches no parameter, and is not called healthy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal, by_apply, by_update

both_ways = pytest.mark.parametrize("way", [by_update, by_apply])
both_paths = pytest.mark.parametrize("every", [1, 2])


def inverse_root(count):
    return 0.1 / jnp.sqrt(count)


@both_ways
@both_paths
@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "float16"])
def test_a_schedule_that_divides_by_zero_costs_one_step(way, every, dtype, log):
    # RMSProp's momentum comes after the rate, so it is spoilt too.
    tx = jg.guard(optax.rmsprop(inverse_root, momentum=0.5), every=every, average=0.5)
    start = {"w": jnp.ones(2, dtype)}
    step = jax.jit(
        lambda params, state: way(tx)({"w": jnp.array([0.0, 1])}, state, params, flush=True)
    )
    params, state = step(start, tx.init(start))
    assert_close((params, state.master_params or params, state.average_params), (start,) * 3)
    status = jg.status(state)
    assert (status.updated, status.skipped, status.steps, status.skipped_nonfinite) == (0, 1, 0, 1)
    assert status.nonfinite_leaves == ("params['w']",) and "the optimizer made" in log()[0]

    params, state = step(params, state)
    assert jg.status(state).updated and params["w"][0] == 1 and 0 < params["w"][1] < 1
    assert np.isfinite(optax.tree.sum(state.inner_state))


@both_paths
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_one_entry_is_found_in_a_leaf_of_any_shape(every, wrap):
    params = [jnp.zeros(shape) for shape in [(), (3,), (0, 2), (70, 300), (20001,)]]
    tx = jg.guard(optax.adam(1.0, eps=0.0), every=every, warn=False)
    step, state = wrap(tx.apply), tx.init(params)
    for index in (0, 1, 3, 4):
        grads = [jnp.ones_like(x) for x in params]
        grads[index] = grads[index].at[(-1,) * grads[index].ndim].set(0)
        new, after = step(grads, state, params, flush=True)
        assert_close(new, [-x for x in grads], rtol=1e-4)
        assert jg.status(after).nonfinite_leaves == (f"params[{index}]",)


@both_ways
def test_a_parameter_does_not_overflow_but_may_be_infinite_already(way):
    tx, params = (
        jg.guard(optax.sgd(1e20), warn=False),
        {"big": jnp.float32(3e38), "mask": -jnp.float32(jnp.inf)},
    )
    step = jax.jit(way(tx))
    new, state = step({"big": -1e18, "mask": 1.0}, tx.init(params), params)
    assert_equal(new, params)
    assert jg.status(state).nonfinite_leaves == ("params['big']",)
    assert jg.status(step({"big": 1.0, "mask": 1.0}, state, params)[1]).updated


@both_paths
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_one_entry_of_one_shard_is_found(every, axis_type):
    mesh = jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))
    grads = np.ones((8, 8), "f")
    grads[-1, -1] = 0
    specs = {"rows": jax.P("d"), "columns": jax.P(None, "d")}
    params = {name: jax.device_put(grads, jax.NamedSharding(mesh, x)) for name, x in specs.items()}
    tx = jg.guard(optax.adam(1.0, eps=0.0), every=every, clip=1.0, warn=False)
    step = jax.jit(lambda params, state: tx.apply(params, state, params, flush=True))
    new, state = step(params, tx.init(params))
    assert_close(new, optax.tree.zeros_like(params), atol=1e-4)
    assert len(jg.status(state).nonfinite_leaves) == 2
    branches, _ = step.lower(params, state).compile().as_text().split("\nENTRY")
    assert " all-reduce(" not in branches and " all-gather(" not in branches
