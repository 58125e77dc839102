"""A stalled run is logged, and the step has no callback."""

import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from jaxguard.gradients._guard import alarms
from tests.gradients.helpers import counting_compiles
from tests.integration.helpers import python

ONES = {"a": np.float32([1, 1]), "b": np.float32(1)}
POISON = ONES | {"b": np.float32(np.nan)}


def run(tx, gradients, jit=jax.jit, **extra):
    step = jit(lambda params, state, grads: tx.apply(grads, state, params, **extra))
    carry = jax.tree.map(jnp.array, ONES), tx.init(ONES)
    for grads in gradients:
        carry = step(*carry, grads)
    return carry


def donating(fn):
    return jax.jit(fn, donate_argnums=(0, 1))


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("jit", [jax.jit, donating, lambda fn: fn], ids=["jit", "donated", "eager"])
def test_a_stalled_run_names_its_leaves_ever_less_often(every, jit, log):
    tx = jg.guard(optax.sgd(1.0), every=every)
    run(tx, [ONES, POISON] + [ONES] * 11, jit)
    assert not log()
    run(tx, [POISON] * 40 * every, jit)
    assert 1 <= len(log()) <= 5 and any("skipped 32 window(s) in a row" in text for text in log())
    assert all(text.endswith("not finite at params['b']") for text in log())


def test_a_stall_that_is_over_before_anyone_looks_is_logged_once(log):
    run(jg.guard(optax.sgd(1.0)), [ONES] * 300 + [POISON] * 2 + [ONES] * 300, donating)
    (message,) = log()
    assert "skipped 2 window(s)" in message and "against 300 applied" in message


def test_it_is_logged_while_a_fast_donating_loop_still_runs(caplog, log):
    def until_logged():
        yield from [ONES] * 100
        deadline = time.monotonic() + 20
        while not caplog.records and time.monotonic() < deadline:
            yield POISON

    run(jg.guard(optax.sgd(1.0)), until_logged(), donating)
    assert caplog.records


@pytest.fixture
def one_slow_search(monkeypatch):
    """The first search finds nothing, and takes as long as a collection of a large heap."""
    live_arrays = jax.live_arrays

    def slow():
        monkeypatch.setattr(jax, "live_arrays", live_arrays)
        end = time.thread_time() + 0.2
        while time.thread_time() < end:
            pass
        return []

    return lambda: monkeypatch.setattr(jax, "live_arrays", slow)


@pytest.mark.parametrize(("donated", "is_slow"), [((), False), ((0,), False), ((), True)])
def test_a_loop_over_flat_leaves_is_logged_while_it_runs(
    donated, is_slow, one_slow_search, caplog, log
):
    tx = jg.guard(optax.sgd(1.0))
    leaves, treedef = jax.tree.flatten((jax.tree.map(jnp.array, ONES), tx.init(ONES)))
    lookalike = jnp.full(9, 4, jnp.int32)  # It has the alarm's type, and no stamp.

    @jax.jit(donate_argnums=donated)
    def step(leaves):
        params, state = treedef.unflatten(leaves)
        return jax.tree.leaves(tx.apply(POISON, state, params))

    if is_slow:
        one_slow_search()
    deadline = time.monotonic() + 20
    while not caplog.records and time.monotonic() < deadline:
        leaves = step(leaves)
    assert caplog.records and lookalike.shape == treedef.unflatten(leaves)[1].history.alarm.shape
    assert all(text.endswith("not finite at params['b']") for text in log())


def test_nothing_is_searched_for_where_jit_builds_the_state(log):
    run(jg.guard(optax.sgd(1.0)), [ONES])
    assert not alarms._watcher._search.wanted


def test_the_same_run_again_is_logged_again_and_warn_false_is_silent(log):
    for warn, count in (True, 1), (True, 2), (False, 2):
        run(jg.guard(optax.sgd(1.0), warn=warn), [POISON] * 3)
        assert len(log()) == count


@pytest.mark.parametrize(("period", "is_logged"), [(12, True), (100, False)])
def test_a_steady_loss_is_logged_however_long_the_run_was_healthy(period, is_logged, log):
    tx = jg.guard(optax.sgd(1.0))
    gradients = np.ones(20_000 + 20 * period, "f")
    gradients[20_000::period] = np.nan

    def train(state):
        return jax.lax.scan(lambda state, x: (tx.update(x, state)[1], None), state, gradients)[0]

    jax.jit(train)(tx.init(0.0))
    assert ["16 not finite" in text for text in log()] == [True] * is_logged


def test_bad_weights_are_logged_also_under_vmap(log):
    tx = jg.guard(optax.sgd(1.0), weighted=True)
    state = tx.init(ONES)
    step = jax.jit(jax.vmap(lambda weight: tx.apply(ONES, state, ONES, weight=weight)))
    step(jnp.array([1.0, 2.0]))
    assert not log()
    step(jnp.array([1.0, -2.0]))
    assert len(log()) == 1 and "invalid_weight" in log()[0]


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_an_nnx_optimizers_stall_is_logged(nnx, donate, caplog, log):
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    tx = jg.guard(optax.sgd(1.0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=donate)
    def step(model, optimizer, x):
        return tx.step(lambda model: model(x).sum(), model, optimizer)[2]

    deadline = time.monotonic() + 20
    while not caplog.records and time.monotonic() < deadline:
        step(model, optimizer, jnp.full(1, jnp.nan))
    assert "params['kernel']" in caplog.text


def test_watching_compiles_nothing_and_lets_buffers_be_donated(log):
    tx = jg.guard(optax.sgd(1.0))
    step = donating(lambda params, state: tx.apply(params, state, params))
    carry = step(jnp.ones(2), tx.init(jnp.ones(2)))
    with counting_compiles() as compiles, jax.transfer_guard("disallow_explicit"):
        for _ in range(4):
            alarm, carry = carry[1].history.alarm, step(*carry)
            assert not log() and alarm.is_deleted()
    assert not compiles


def test_a_script_that_ends_at_once_still_logs():
    script = """
import jax, jax.numpy as jnp, optax, jaxguard as jg
tx = jg.guard(optax.sgd(1.0))
step = jax.jit(lambda state, x: tx.update(x, state)[1], donate_argnums=0)
state = tx.init(0.0)
for x in [1.0] * 50 + [jnp.nan] * 2:
    state = step(state, x)
"""
    done = subprocess.run(**python("-c", script), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "skipped 2 window(s) in a row" in done.stderr


@pytest.mark.parametrize("every", [1, 2])
def test_the_default_step_compiles_in_a_partly_manual_shard_map(every):
    mesh = jax.make_mesh(
        (2, 2), ("d", "t"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    params = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("t")))
    tx = jg.guard(optax.sgd(1.0), every=every, clip=1.0, axis_name="d")
    specs = jax.P(), tx.state_specs

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(*specs, jax.P("d")), out_specs=specs, axis_names={"d"})
    def step(params, state, x):
        return tx.step(lambda w: (w * x).sum(), params, state, flush=True)[:2]

    arguments = params, tx.init(params), jnp.array([1.0, 3.0])
    assert "callback" not in step.lower(*arguments).as_text()
    assert step(*arguments)[0].tolist() == [0.5] * 4
