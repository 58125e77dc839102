"""What runs without a recorder runs with one, and gives the same."""

import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxguard as jg
from jaxguard._core import markers
from jaxguard._core.body import Body
from jaxguard.recording._capture.harvest import harvest
from jaxguard.recording._capture.observing import Site, ToMeasure
from jaxguard.recording._store.trace_files import TraceWriter
from tests.recording.helpers import assert_describes, audit_of, both_axis_types, cpu_mesh, on

X = np.ones(2, np.float32)


def total(x):
    return jnp.sum(jg.observe(x, "h") ** 2)


def fail(*_):
    raise ValueError("no dashboard")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("fault", ["disk", "callback"])
def test_a_warning_that_is_an_error_comes_before_the_arguments_are_donated(fault):
    recorder = jg.Recorder(values=True, callback=fail if fault == "callback" else None)
    if fault == "disk":
        recorder._journal._writer = TraceWriter(Path("/dev/full"), overwrite=False)
    step, params = recorder.watch(jax.jit(lambda p: p + 1, donate_argnums=0)), jnp.zeros(())
    with warnings.catch_warnings(), pytest.raises(jg.GuardWarning, match="the run goes on"):
        warnings.simplefilter("error", jg.GuardWarning)
        for _ in range(100):
            params = step(params).block_until_ready()
    assert float(params) + 1 == step(params) == recorder.report().totals.steps


def test_the_test_of_a_loop_runs_once_a_turn_and_is_measured():
    seen, recorder = [], jg.Recorder(values=True)

    def goes_on(v):
        jax.debug.callback(lambda v: seen.append(float(v)), v, ordered=True)
        return jg.observe(v, "tested") < 3

    recorder.watch(jax.jit(lambda v: lax.while_loop(goes_on, lambda v: v + 1, v)))(0.0)
    jax.effects_barrier()
    assert (seen, recorder.report().audit.values["tested"].size) == ([0, 1, 2, 3], 4)


def test_with_jit_disabled_python_may_branch_on_values():
    recorder = jg.Recorder(values=True)
    step = recorder.watch(jax.jit(lambda x: total(x) if x[0] > 0 else 0.0))
    with jax.disable_jit():
        assert step(jnp.ones(2)) == 2
    assert recorder.report().audit.values["h"].size == 2


@pytest.mark.parametrize(
    "other",
    [{"a": X, "b": X}, {"a": None, "b": None}, {"a": [X, X], "b": None}, {"a": X, "c": None}],
)
def test_arguments_may_change_their_structure(other):
    step = jax.jit(lambda tree: tree)
    watched = jg.Recorder(values=True).watch(step)
    for tree in ({"a": X, "b": None}, {"a": X, "b": None}, other):
        assert jax.tree.structure(watched(tree)) == jax.tree.structure(tree)


@both_axis_types
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
def test_a_value_may_be_observed_in_a_region_of_other_axis_types(axis_type, wrap):
    if axis_type == AxisType.Explicit:
        region = jax.sharding.auto_axes(wrap(total), out_sharding=jax.P())
    else:
        region = jax.sharding.explicit_axes(wrap(total), in_sharding=(jax.P("data"),))
    mesh, x = cpu_mesh(axis_type), np.arange(8, dtype=np.float32)
    with jax.set_mesh(mesh):
        audit = audit_of(jax.grad(region), on(mesh, x, "data"))
    assert_describes(audit.values["h"], x)
    assert_describes(audit.gradients["h"], 2 * x)


def test_an_argument_may_lie_in_the_hosts_memory():
    host = jax.device_put(X, jnp.ones(2).sharding.with_memory_kind("pinned_host"))
    step = jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) * 2)
    assert jg.Recorder(values="all").watch(step)(host).tolist() == [2, 2]


@pytest.mark.parametrize("transform", [jax.grad, jax.vmap])
def test_a_watched_step_may_be_transformed(transform):
    with pytest.warns(jg.GuardWarning, match="watch it after grad or vmap"):
        result = transform(jg.Recorder(values=True).watch(jax.jit(total)))(X)
    np.testing.assert_array_equal(result, transform(total)(X))


def test_a_step_that_was_compiled_ahead_of_time_shows_its_results():
    recorder = jg.Recorder(values=True)
    with pytest.warns(jg.GuardWarning, match="only its results"):
        assert recorder.watch(jax.jit(total).lower(X).compile())(X) == 2
    assert recorder.report().audit.values["result"].max == 2


def test_the_leak_checker_finds_the_users_leaks_and_no_others():
    watch, leaked = jg.Recorder(values=True).watch, []
    with jax.checking_leaks():
        assert watch(jax.jit(jax.grad(lambda x: lax.map(total, x).sum())))(X).tolist() == [2, 2]
        with pytest.raises(Exception, match="Leaked trace"):
            watch(jax.jit(lambda x: leaked.append(x)))(X)


def test_a_constant_gradient_is_hidden_from_the_compilers_folding():
    def step(x):
        return jg.observe([x, jnp.zeros(3)], "g", gradient=True)

    with markers.listening(Site, ToMeasure):
        body = Body.of(jax.make_jaxpr(step)(X))
    measured = jax.make_jaxpr(lambda x: harvest(body, [x])[2])(X)
    assert str(measured).count("optimization_barrier") == 1


def test_a_transposed_gradient_is_read_as_it_is_stored():
    def step(x):
        return jg.observe(2 * x.transpose(1, 2, 0), "g", gradient=True)

    x = np.ones((10, 20, 30), np.float32)
    with markers.listening(Site, ToMeasure):
        body = Body.of(jax.make_jaxpr(step)(x))
    measured = jax.make_jaxpr(lambda x: harvest(body, [x])[2])(x)
    [call] = [eqn for eqn in measured.eqns if eqn.params.get("name") == "measure"]
    assert call.invars[0].aval.shape == (1, *x.shape)


def test_a_float64_gradient_below_float32s_range_is_not_zero():
    recorder = jg.Recorder(values=True)
    with jax.enable_x64():
        recorder.watch(jax.jit(lambda x: jg.observe(x, "g", gradient=True)))(np.full(2, 1e-50))
    assert recorder.report().findings == ()


def test_an_nnx_step_stays_compiled_and_changes_its_arguments_as_before():
    nnx, traces = pytest.importorskip("flax.nnx", exc_type=ImportError), []

    def train(watch):
        @nnx.jit(static_argnums=3)
        def step(model, optimizer, x, rows):
            traces.append(rows)
            value, grads = nnx.value_and_grad(lambda model: total(model(x[:rows])))(model)
            optimizer.update(model, grads)
            return value

        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, jg.guard(optax.sgd(0.1), warn=False), wrt=nnx.Param)
        watched = nnx.cached_partial(watch(step), model, optimizer)
        return [watched(k * jnp.ones((3, 2)), 2) for k in (1, 1, np.nan, 1)]

    recorder = jg.Recorder(values=True)
    np.testing.assert_allclose(train(recorder.watch), train(lambda step: step), rtol=1e-5)
    audit = recorder.report().audit
    assert (len(traces), audit.skipped_updates, len(audit.gradients)) == (2, 1, 3)
