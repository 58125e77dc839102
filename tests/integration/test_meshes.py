"""Staging, the checks, the guard and the recorder together give one device's results."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxguard as jg
from tests.gradients.helpers import assert_close, regression, rows_of

PARAMS, BATCH = jax.tree.map(np.array, regression(rows=48, width=8))
BATCH["x"][47, 0] = np.nan  # On the last device, in the last window.
MICROBATCHES = [rows_of(BATCH, start, start + 8) for start in range(0, 48, 8)]
TX = jg.guard(optax.adam(0.1), every=2, weighted=True, clip=1.0, loss_scale="dynamic")


def mean_loss(params, batch, mistaken):
    layout = jax.typeof(batch["x"]).sharding
    layout = layout if layout.mesh.explicit_axes else None
    hidden = jnp.dot(batch["x"], params["w"], precision="highest", out_sharding=layout)
    errors = (jg.observe(hidden, "hidden") + params["b"] - batch["y"]) ** 2
    if mistaken:
        errors = jnp.mean(errors.astype(jnp.float16), axis=1) + 1e-9
        return jnp.mean(errors.astype(jnp.float32))
    return jnp.mean(errors.sum(axis=1), where=batch["mask"] > 0)


def step(params, state, batch, mistaken=False):
    loss, grads = jg.value_and_grad(mean_loss, state)(params, batch, mistaken)
    params, state = TX.apply(grads, state, params, weight=batch["mask"].sum())
    return params, state, loss


def run(mesh=None, weight_spec=None):
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        params = jg.stage(PARAMS, mesh and {"w": weight_spec, "b": P()})
        batches = list(jg.prefetch(MICROBATCHES, sharding=mesh and P("data")))
        state = TX.init(params)
        mistakes = jg.check(functools.partial(step, mistaken=True), params, state, batches[0])
        checked = jg.jit(step, donate_argnums=(0, 1))
        with jg.Recorder(values=True) as recorder:
            watched = recorder.watch(checked)
            for batch in batches:
                params, state, _ = watched(params, state, batch)
    assert checked.report().findings == ()
    return params, jg.status(state), [(f.kind, f.source) for f in mistakes.findings], recorder


@pytest.fixture(scope="module")
def one_device():
    return run()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("weight_spec", [P(), P("data")], ids=["data_parallel", "fully_sharded"])
def test_every_area_gives_one_devices_results(one_device, axis_type, weight_spec):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    params, status, mistakes, recorder = run(mesh, weight_spec)
    expected_params, expected_status, expected_mistakes, expected_recorder = one_device

    assert params["w"].sharding.is_equivalent_to(jax.NamedSharding(mesh, weight_spec), 2)
    assert_close(params, expected_params)
    assert_close(status, expected_status)
    assert (status.steps, status.skipped_nonfinite) == (2, 1)
    assert mistakes == expected_mistakes != []

    report, expected = recorder.report(), expected_recorder.report()
    assert [f.kind for f in report.findings] == [f.kind for f in expected.findings]
    assert (report.totals.recompiles, report.audit.first_nonfinite_step) == (0, 5)
    assert report.audit.gradient_states == expected.audit.gradient_states
    ours, theirs = report.audit.values["hidden"], expected.audit.values["hidden"]
    assert_close((ours.min, ours.max), (theirs.min, theirs.max), rtol=1e-4)
