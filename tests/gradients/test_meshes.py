"""On four devices, every way of sharding gives one device's results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxguard as jg
from tests.gradients.helpers import (
    assert_close,
    by_apply,
    by_update,
    mean_loss,
    refused,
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
    fn = jax.jit(jg.microbatched(loss_fn, size=size, has_aux=True))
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


@pytest.mark.parametrize("size", [2, 3])
def test_microbatched_gives_each_devices_own_gradient(size):
    mesh, tx = mesh_of(AxisType.Auto), make_guard(1, axis_name="data")

    def step(params, state, batch):
        _, grads = jg.microbatched(mean_loss, size=size, state=state, axis_name="data")(
            params, batch
        )
        return tx.apply(grads, state, params, weight=batch["mask"].sum())

    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P()))
    assert_close(trained(step, PARAMS, tx.init(PARAMS), HALVES)[0], one_device(1))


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
def test_pmap_logs_a_stall_once(every, log):
    tx = jg.guard(optax.sgd(0.1, 0.9), every=every, weighted=True, clip=1.0, axis_name="data")
    step = jax.pmap(make_step(tx), "data", devices=jax.devices("cpu"))
    params, state = jax.tree.map(lambda x: np.stack([x] * 4), (PARAMS, tx.init(PARAMS)))
    batches = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]).copy(), HALVES)
    params, state = trained(step, params, state, batches)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[3], params), one_device(every))

    batches[0]["x"][2, 0, 0] = np.nan
    _, state = jax.block_until_ready(trained(step, params, state, batches[:1] * every))
    assert np.all(jg.status(state).consecutive_skips == 2) and len(log()) == 1


@axis_types
@both_paths
@pytest.mark.parametrize("check_vma", [True, False])
def test_step_follows_the_axis_name(axis_type, every, check_vma):
    mesh, tx = mesh_of(axis_type), make_guard(every, axis_name="data")
    specs = P(), tx.state_specs

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(*specs, P("data")), out_specs=(*specs, P()), check_vma=check_vma
    )
    def step(params, state, batch):
        return tx.step(mean_loss, params, state, batch, weight=batch["mask"].sum())

    params, batches = put(PARAMS, mesh, P()), put(HALVES, mesh, P("data"))
    assert_close(step(params, tx.init(params), batches[0])[2], mean_loss(PARAMS, HALVES[0]))
    assert_close(
        trained(lambda *a: step(*a)[:2], params, tx.init(params), batches)[0], one_device(every)
    )
    _, entry = step.lower(params, tx.init(params), batches[0]).compile().as_text().split("\nENTRY")
    reduces = any(" all-reduce" in line and "[2048,3]" in line for line in entry.splitlines())
    assert reduces == (every == 1)


@axis_types
def test_the_last_window_is_flushed_after_the_loop(axis_type):
    mesh, tx = mesh_of(axis_type), make_guard(3, axis_name="data")
    specs = {"in_specs": (P(), tx.state_specs, P("data")), "out_specs": (P(), tx.state_specs)}
    step = jax.jit(jax.shard_map(make_step(tx, axis_name="data"), mesh=mesh, **specs))
    params = put(PARAMS, mesh, P())
    state = tx.init(params)
    for _ in range(2):
        for batch in put(HALVES, mesh, P("data")):
            params, state = step(params, state, batch)
        params, state = tx.flush(state, params)
    assert_close(params, one_device(2))
    with refused("ambiguous_sharding"):
        tx.apply(params, state, params, weight=1)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", ["link", "guard", "window"])
def test_the_norm_over_shards_is_global_or_refused(kind, check_vma):
    mesh, specs = mesh_of(AxisType.Auto), {"split": P("data"), "whole": P()}
    grads = {"split": np.float32([3, 0, 0, 4]), "whole": np.float32([12])}

    def clipped(grads, **declared):
        tx = jg.clip_by_global_norm(1.0, **declared)
        if kind != "link":
            tx = jg.guard(optax.sgd(-1.0), clip=1.0, every=1 + (kind == "window"), **declared)

        def update(grads):
            return tx.update(grads, tx.init(grads), grads, flush=True)[0]

        mapped = jax.shard_map(
            update, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=check_vma
        )
        return jax.jit(mapped)(grads)

    assert_close(clipped(grads, param_specs=specs), optax.tree.scale(1 / 13, grads))
    if kind != "link":
        poisoned = grads | {"split": np.float32([3, 0, 0, np.nan])}
        assert_close(clipped(poisoned, param_specs=specs), optax.tree.zeros_like(grads))
    if kind == "link" or not check_vma:
        with refused("ambiguous_sharding"):
            clipped(grads)


def test_parameters_that_are_split_along_the_axis_name_are_refused():
    mesh, tx = mesh_of(AxisType.Auto), jg.guard(optax.sgd(1.0), axis_name="data")
    with refused("ambiguous_sharding"):
        tx.init(put(np.ones(4, "f"), mesh, P("data")))
    step = jax.shard_map(
        lambda p, s: tx.apply(p, s, p), mesh=mesh, in_specs=(P("data"), P()), out_specs=P()
    )
    with refused("ambiguous_sharding"):
        jax.eval_shape(step, np.ones(4, "f"), tx.init(np.ones(4, "f")))


@pytest.mark.parametrize("mapping", ["shard_map", "unchecked", "pmap"])
def test_a_loss_that_is_already_reduced_is_refused(mapping):
    mesh, tx = mesh_of(AxisType.Auto), jg.guard(optax.sgd(1.0), weighted=True, axis_name="data")

    def train(reduce, x):
        def loss_fn(w):
            centred = w * x - lax.pmean(w * x, "data")  # As a synchronized batch norm has it.
            return reduce(centred.sum())

        return tx.step(loss_fn, 1.0, tx.init(1.0), weight=x.sum())[0][None]

    def trace(reduce):
        fn = functools.partial(train, reduce)
        options = {
            "in_specs": P("data"),
            "out_specs": P("data"),
            "check_vma": mapping == "shard_map",
        }
        mapped = (
            jax.pmap(fn, "data") if mapping == "pmap" else jax.shard_map(fn, mesh=mesh, **options)
        )
        return jax.eval_shape(mapped, np.ones((4, 2), "f"))

    trace(lambda loss: loss)
    with refused("parameter_mismatch"):
        trace(lambda loss: lax.psum(loss, "data") / 8)
    with refused("parameter_mismatch"):
        trace(lambda loss: loss / jnp.maximum(lax.psum(jnp.sign(loss), "data"), 1))


def test_step_is_refused_where_nothing_would_sum_its_gradients():
    mesh, tx = mesh_of(AxisType.Auto), jg.guard(optax.sgd(1.0), param_specs=P())

    def train(x, reduce=lambda loss: lax.pmean(loss, "data")):
        return tx.step(lambda w: reduce((w * x).mean()), 1.0, tx.init(1.0))[0]

    x = np.float32([1, 2, 3, 6])
    mapped = functools.partial(jax.shard_map, train, mesh=mesh, in_specs=P("data"), out_specs=P())
    assert jax.jit(mapped())(x) == -2
    for unchecked in mapped(check_vma=False), jax.pmap(train, "data"):
        with refused("ambiguous_sharding"):
            jax.eval_shape(unchecked, x)
    independent = jax.pmap(functools.partial(train, reduce=lambda loss: loss), "data")
    assert independent(x).tolist() == [0, -1, -2, -5]


def test_a_window_from_one_device_is_refused_or_dropped(log):
    tx = jg.guard(optax.sgd(1.0), every=2, weighted=True, axis_name="data")
    step = jax.pmap(lambda *args: tx.apply(*args, weight=1), "data", devices=jax.devices("cpu"))

    def replicated(tree):
        return jax.tree.map(lambda x: np.stack([x] * 4), tree)

    grads, params = np.float32([1, 2, 3, 10]), np.zeros(4, "f")
    _, state = step(grads, replicated(tx.init(0.0)), params)
    whole = tx.restore(jax.device_get(state), params)
    assert step(grads, whole, params)[0].tolist() == [-4] * 4

    first = jax.tree.map(lambda x: np.asarray(x)[0], state)
    with refused("invalid_state"):
        tx.restore(first, 0.0)
    kept, state = step(grads, replicated(first), params)
    assert kept.tolist() == [0] * 4 and "came from other devices" in log()[0]
    assert step(grads, step(grads, state, params)[1], params)[0].tolist() == [-4] * 4
