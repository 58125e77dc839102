"""NNX's models and optimizer, beside NNX's own transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal

X = jnp.arange(16.0).reshape(8, 2) / 8


def stateful(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )


def values(nnx, model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda m: m, lambda m: m),
        (lambda m: (m,), lambda c: c[0]),
        (lambda m: {"a": [m], "gain": jnp.ones(())}, lambda c: c["a"][0]),
    ],
    ids=["alone", "tuple", "dict"],
)
def test_value_and_grad_is_nnxs_own_for_models_in_containers(nnx, wrap, unwrap):
    def loss_fn(container, rngs, x):
        return jnp.sum(unwrap(container)(x + rngs.normal(x.shape)) * x)

    state, results = jg.guard(optax.sgd(1.0), loss_scale=8).init(1.0), []
    for differentiate in (nnx.value_and_grad(loss_fn), jg.value_and_grad(loss_fn, state)):
        container, rngs = wrap(stateful(nnx)), nnx.Rngs(1)
        calls = [differentiate(container, rngs, X) for _ in range(2)]
        results.append((calls, values(nnx, container), values(nnx, rngs)))
    assert_close(results[1], results[0], atol=1e-5)


@pytest.mark.parametrize("is_pair", [False, True])
def test_step_and_flush_change_the_objects_as_nnx_would(nnx, is_pair):
    def loss_fn(models, x):
        return jnp.sum((models[1](models[0](x)) if is_pair else models(x)) * x)

    ours, theirs = ((stateful(nnx), stateful(nnx)) if is_pair else stateful(nnx) for _ in range(2))
    tx = jg.guard(optax.sgd(0.1, 0.9), every=3, loss_scale=4)
    optimizer = nnx.Optimizer(ours, tx, wrt=nnx.Param)
    step = nnx.jit(lambda *args: tx.step(loss_fn, *args)[2])
    for x in (X, -X):
        step(ours, optimizer, x)
    tx.flush(optimizer, ours)

    first, second = (nnx.state(nnx.grad(loss_fn)(theirs, x)) for x in (X, -X))
    mean = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    nnx.Optimizer(theirs, optax.sgd(0.1, 0.9), wrt=nnx.Param).update(theirs, mean)
    assert_close(values(nnx, ours), values(nnx, theirs), atol=1e-5)
    assert (jg.status(optimizer).steps, jg.status(optimizer).microbatches) == (1, 0)


def test_flush_takes_the_optimizers_state_and_gives_it_back_in_its_form(nnx):
    model, tx = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jg.guard(optax.sgd(1.0), every=4)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    params, state = tx.flush(optimizer.opt_state, nnx.state(model))
    assert_equal(params, optax.tree.zeros_like(nnx.state(model)))
    assert jax.tree.structure(state) == jax.tree.structure(optimizer.opt_state)


@pytest.mark.parametrize("wrt", ["LoRAParam", "Param"])
@pytest.mark.parametrize("in_one_call", [False, True])
def test_wrt_says_what_is_trained_and_integers_never_are(nnx, wrt, in_one_call):
    class Adapted(nnx.Module):
        def __init__(self):
            self.base = nnx.Param(jnp.full(2, 3, jnp.int8))
            self.scale = nnx.Param(jnp.ones(()))
            self.adapter = nnx.LoRAParam(jnp.zeros(2))

    def loss_fn(model):
        return (model.scale[...] * model.base[...] + model.adapter[...]).sum()

    model, tx = Adapted(), jg.guard(optax.sgd(1.0))
    optimizer = nnx.Optimizer(model, tx, wrt=getattr(nnx, wrt))
    if in_one_call:
        tx.step(loss_fn, model, optimizer)
    else:
        optimizer.update(model, jg.value_and_grad(loss_fn, optimizer)(model)[1])
    assert (model.base[...].tolist(), model.adapter[...].tolist()) == ([3, 3], [-1, -1])
    assert model.scale[...] == (-5 if wrt == "Param" else 1)


@pytest.mark.parametrize("way", ["step", "value_and_grad", "microbatched"])
def test_a_bad_batch_stays_out_of_the_running_statistics(nnx, way):
    model, tx = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jg.guard(optax.sgd(0.1), every=2)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def loss_fn(model, x):  # The statistics are finite. Only the gradient is not.
        return jnp.sqrt(model(x) * 0).mean()

    if way == "step":
        tx.step(loss_fn, model, optimizer, X)
    elif way == "microbatched":
        jg.microbatched(loss_fn, size=4)(model, X)
    else:
        jg.value_and_grad(loss_fn, optimizer)(model, X)
    assert model.mean[...].tolist() == [0, 0]


@pytest.mark.parametrize("every", [1, 2])
def test_axis_name(nnx, every):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    tx = jg.guard(optax.sgd(1.0), every=every, axis_name="d")

    def loss_fn(model, x):
        return jnp.mean(model(x) ** 2)

    with jax.set_mesh(mesh):
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        nnx.update(model, jax.device_put(nnx.state(model), P()))
        expected = optax.tree.sub(nnx.state(model), nnx.grad(loss_fn)(model, X))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        specs = P(), tx.nnx_specs

        @nnx.jit
        @nnx.shard_map(mesh=mesh, in_specs=(*specs, P("d")), out_specs=P())
        def step(model, optimizer, x, in_one_call=every > 1):
            if in_one_call:
                return tx.step(loss_fn, model, optimizer, x)[2]
            loss, grads = jg.value_and_grad(loss_fn, optimizer, axis_name="d")(model, x)
            optimizer.update(model, grads)
            return jax.lax.pmean(loss, "d")

        step(model, optimizer, X)
        tx.flush(optimizer, model)
    assert_close(nnx.state(model), expected)
    assert np.all(jg.status(optimizer).steps == 1)


@pytest.mark.parametrize("in_one_call", [False, True])
def test_devices_agree_on_the_statistics_of_a_synchronized_batch_norm(nnx, in_one_call):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("d",))
    tx = jg.guard(optax.sgd(1.0), every=2, axis_name="d")

    def loss_fn(model, x):
        return jnp.mean(model(x) * x)

    with jax.set_mesh(mesh):
        model = nnx.BatchNorm(2, momentum=0.0, axis_name="d", rngs=nnx.Rngs(0))
        nnx.update(model, jax.device_put(nnx.state(model), P()))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        @nnx.shard_map(mesh=mesh, in_specs=(P(), tx.nnx_specs, P("d")), out_specs=None)
        def step(model, optimizer, x):
            if in_one_call:
                tx.step(loss_fn, model, optimizer, x)
            else:
                jg.value_and_grad(loss_fn, optimizer, axis_name="d")(model, x)

        step(model, optimizer, X)
    assert_close(model.mean[...], X.mean(0))


def test_an_optimizers_state_is_restored_from_pure_dicts(nnx):
    model, tx = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jg.guard(optax.adam(1.0), every=4)
    first, second = (nnx.Optimizer(model, tx, wrt=nnx.Param) for _ in range(2))
    first.update(model, nnx.state(model))
    saved = nnx.to_pure_dict(nnx.state(first.opt_state))
    nnx.update(second.opt_state, nnx.state(tx.restore(saved, nnx.state(model))))
    assert_equal(nnx.state(second.opt_state), nnx.state(first.opt_state))
