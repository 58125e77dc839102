"""On four devices, every way of sharding gives one device's results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxguard as jg
from tests.gradients.helpers import (
    assert_close,
    by_apply,
    by_update,
    mean_loss,
    regression,
    rows_of,
)

PARAMS, BATCH = jax.device_get(regression(rows=32, width=2048))
BATCH["x"] = BATCH["x"] / 40
HALVES = [rows_of(BATCH, 0, 16), rows_of(BATCH, 16, 32)]
axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
both_paths = pytest.mark.parametrize("every", [1, 2])


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))


def put(tree, mesh, spec):
    return jax.device_put(tree, NamedSharding(mesh, spec))


def fully_sharded(params, mesh):
    return {"w": put(params["w"], mesh, P("data")), "b": put(params["b"], mesh, P())}


def make_guard(every, **settings):
    inner = optax.sgd(0.1, momentum=0.9)
    return jg.guard(inner, every=every, weighted=True, clip=1.0, loss_scale="dynamic", **settings)


def make_step(tx, way=by_update, axis_name=None):
    def step(params, state, batch):
        _, grads = jg.value_and_grad(mean_loss, state, axis_name=axis_name)(params, batch)
        return way(tx)(grads, state, params, weight=batch["mask"].sum())

    return step


def trained(step, params, state, batches):
    for batch in batches * 2:
        params, state = step(params, state, batch)
    return params, state


def one_device(every):
    tx = make_guard(every)
    return trained(jax.jit(make_step(tx)), PARAMS, tx.init(PARAMS), HALVES)[0]


@axis_types
@both_paths
@pytest.mark.parametrize("way", [by_update, by_apply])
def test_sharded_parameters_stay_sharded_and_skip_together(axis_type, every, way):
    mesh, tx = mesh_of(axis_type), make_guard(every)
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    params = fully_sharded(half, mesh)
    for state in (jax.jit(tx.init)(params), tx.init(params)):
        copies = [x for x in jax.tree.leaves(state) if x.shape == half["w"].shape]
        assert len(copies) == every + 1
        assert all(x.sharding.is_equivalent_to(params["w"].sharding, 2) for x in copies)

    step = jax.jit(lambda params, state, grads: way(tx)(grads, state, params, weight=3))
    grads = fully_sharded(PARAMS, mesh)
    assert "all-gather" not in step.lower(params, state, grads).compile().as_text()
    new, after = trained(step, params, state, [grads])
    assert_close(after.master_params, trained(step, half, tx.init(half), [PARAMS])[1].master_params)
    for old, leaf in zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True):
        assert old.committed and old.sharding.is_equivalent_to(leaf.sharding, leaf.ndim)

    poison = PARAMS | {"w": PARAMS["w"].copy()}
    poison["w"][-1, -1] = np.nan
    kept, after = trained(step, new, after, [fully_sharded(poison, mesh)])
    assert_close(kept, new, rtol=0, atol=0)
    assert jg.status(after).nonfinite_leaves == ("params['w']",)


@axis_types
def test_data_parallel(axis_type):
    mesh, tx = mesh_of(axis_type), make_guard(2)
    with jax.set_mesh(mesh):
        params, batches = put(PARAMS, mesh, P()), put(HALVES, mesh, P("data"))
        step = jax.jit(make_step(tx))
        params, _ = trained(step, params, tx.init(params), batches)
    assert_close(params, one_device(2))


@axis_types
@pytest.mark.parametrize("size", [8, 12, 5])
def test_microbatched(axis_type, size):
    def loss_fn(params, batch):
        return mean_loss(params, batch), batch["y"]

    mesh = mesh_of(axis_type)
    fn = jax.jit(
        jg.microbatched(loss_fn, size=size, weight=lambda b: b["mask"].sum(), has_aux=True)
    )
    with jax.set_mesh(mesh):
        arguments = put(PARAMS, mesh, P()), put(BATCH, mesh, P("data"))
        actual, text = fn(*arguments), fn.lower(*arguments).compile().as_text()
    assert_close(actual, jax.value_and_grad(loss_fn, has_aux=True)(PARAMS, BATCH), atol=1e-5)
    assert size % 4 or f"f32[{size // 4},2048]" in text  # Each device takes its share of rows.


@axis_types
@both_paths
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_weighs_by_the_global_total(axis_type, every, check_vma):
    mesh, tx = mesh_of(axis_type), make_guard(every, axis_name="data")
    specs = {"in_specs": (P(), tx.state_specs, P("data")), "out_specs": (P(), tx.state_specs)}
    step = jax.jit(
        jax.shard_map(make_step(tx, axis_name="data"), mesh=mesh, check_vma=check_vma, **specs)
    )
    params, batches = put(PARAMS, mesh, P()), put(HALVES, mesh, P("data"))
    assert_close(trained(step, params, tx.init(params), batches)[0], one_device(every))

    if every > 1:
        text = step.lower(params, tx.init(params), batches[0]).compile().as_text()
        branches, entry = text.split("\nENTRY")
        reduces = [
            any(" all-reduce" in line and "[2048,3]" in line for line in part.splitlines())
            for part in (branches, entry)
        ]
        assert reduces == [True, False]


def test_a_whole_window_inside_one_shard_map():
    mesh, tx = mesh_of(AxisType.Auto), make_guard(2, axis_name="data")
    step = make_step(tx, by_apply, "data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(None, "data")), out_specs=P())
    def train(params, batches):
        carry, _ = jax.lax.scan(
            lambda c, b: (step(*c, b), None), (params, tx.init(params)), batches
        )
        return carry[0]

    assert_close(train(PARAMS, jax.tree.map(lambda *x: np.stack(x), *HALVES * 2)), one_device(2))


def test_shard_map_refuses_gradients_that_jax_has_already_summed():
    mesh, tx = mesh_of(AxisType.Auto), make_guard(1, axis_name="data")
    step = jax.shard_map(make_step(tx), mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    with pytest.raises(jg.GradientTransformError, match="already summed"):
        jax.eval_shape(step, PARAMS, tx.init(PARAMS), BATCH)


@both_paths
def test_shard_map_over_sharded_parameters_clips_by_the_global_norm(every):
    mesh, tx = mesh_of(AxisType.Auto), make_guard(every)
    params = fully_sharded(PARAMS, mesh)
    state = tx.init(params)
    specs = jax.tree.map(lambda x: x.sharding.spec, (params, state))

    def step(params, state, _):
        return tx.apply(params, state, params, weight=1)

    sharded = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(*specs, P()), out_specs=specs))
    assert_close(
        trained(sharded, params, state, [0])[0], trained(step, PARAMS, tx.init(PARAMS), [0])[0]
    )


@both_paths
def test_pmap_logs_a_stall_once(every, caplog):
    tx = jg.guard(optax.sgd(0.1, 0.9), every=every, weighted=True, clip=1.0, axis_name="data")
    step = jax.pmap(make_step(tx), "data", devices=jax.devices("cpu"))
    params, state = jax.tree.map(lambda x: np.stack([x] * 4), (PARAMS, tx.init(PARAMS)))
    batches = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]).copy(), HALVES)
    params, state = trained(step, params, state, batches)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[3], params), one_device(every))

    batches[0]["x"][2, 0, 0] = np.nan
    _, state = jax.block_until_ready(trained(step, params, state, batches[:1] * every))
    assert np.all(jg.status(state).consecutive_skips == 2) and len(caplog.records) == 1
