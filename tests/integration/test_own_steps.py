"""The checker finds nothing in a step that uses the guard rightly, however that is set up."""

import random

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec as P

import jaxguard as jg
from tests.checks.helpers import KEY, assert_clean, flags, i32

OPTIMIZERS = [
    optax.adamw(5e-5),
    optax.sgd(optax.warmup_cosine_decay_schedule(0, 1e-4, 10, 100), 0.9),
    optax.lion(1e-5),
    optax.selective_transform(optax.adam(1e-4), freeze_mask={"table": True, "w": False}),
]


def loss(params, batch, key):
    h = params["table"][batch["tokens"][:, :-1]].astype(jnp.float32)
    h = jnp.where(jax.random.bernoulli(key, 0.9, h.shape), h.cumsum(1) / 0.9, 0)
    logits, labels = h @ params["w"].astype(h.dtype), batch["tokens"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.sum(losses * batch["mask"]) / jnp.maximum(batch["mask"].sum(), 1)


@pytest.mark.parametrize("seed", range(16))
def test_a_right_step_is_quiet(seed):
    pick = random.Random(seed).choice
    call = pick(["step", "apply", "update", "microbatched"])
    dtype, axis_name = pick(["float32", "bfloat16", "float16"]), pick([None, None, "data"])
    tx = jg.guard(
        pick(OPTIMIZERS),
        every=pick([1, 4]),
        weighted=True,
        clip=pick([None, 1.0]),
        loss_scale="dynamic" if dtype == "float16" else None,
        skip_spikes=pick([False, True]),
        axis_name=axis_name,
    )

    def step(params, state, batch, key):
        weight = batch["mask"].sum()
        if axis_name:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        if call == "step":
            return tx.step(loss, params, state, batch, key, weight=weight)[:2]
        if call == "microbatched":
            differentiated = jg.microbatched(loss, size=2, state=state, axis_name=axis_name)
        else:
            differentiated = jg.value_and_grad(loss, state, axis_name=axis_name)
        _, grads = differentiated(params, batch, key)
        if call == "update":
            updates, state = tx.update(grads, state, params, weight=weight)
            return optax.apply_updates(params, updates), state
        return tx.apply(grads, state, params, weight=weight)

    params = {"table": jnp.ones((11, 4), dtype), "w": jnp.ones((4, 11), dtype)}
    batch = {"tokens": i32(8, 7), "mask": flags(8, 6)}
    if axis_name:
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices()[:2])
        specs = P(), tx.state_specs
        step = jax.shard_map(step, mesh=mesh, in_specs=(*specs, P("data"), P()), out_specs=specs)
        params = jax.device_put(params, jax.NamedSharding(mesh, P()))
    assert_clean(step, params, tx.init(params), batch, KEY)
