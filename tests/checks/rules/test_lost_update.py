import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxguard as jg
from tests.checks.helpers import assert_clean, bf16, clean, f16, f32, i32, on_shards, pair, training

KIND = "lost_update"
ROUNDED = ("constant_out_of_range",)


def _loss(w, x):
    return jnp.mean((x @ w.astype(x.dtype)).astype(jnp.float32) ** 2)


@pair(KIND, path="params", rate=float(jnp.bfloat16(1e-4)))
def test_sgd_with_momentum(bug):
    return training(_loss, optax.sgd(1e-4 if bug else 0.05, 0.9), bf16(8, 8), bf16(4, 8))


@pair(KIND)
def test_schedule_inside_apply_if_finite(bug):
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-4, 100, 1000)
    tx = optax.apply_if_finite(optax.adamw(schedule, b2=0.95), 5)
    return training(_loss, tx, bf16(8, 8) if bug else f32(8, 8), bf16(4, 8))


@pair(KIND)
def test_step_computed_wide_and_stored_narrow(bug):
    def step(w, x):
        wide = w.astype(jnp.float32)
        new = wide - 1e-5 * jax.grad(_loss)(wide, x)  # here
        return jnp.where(jnp.isfinite(new).all(), new.astype(w.dtype), w)

    return step, f16(8, 8) if bug else f32(8, 8), f16(4, 8)


@pair(KIND, also=ROUNDED, path="ema['w']")
def test_moving_average_beside_its_parameters(bug):
    def step(params, ema, x):
        params = {"w": params["w"] - 0.1 * jax.grad(_loss)(params["w"], x)}
        cast = jax.tree.map(lambda p, e: p.astype(e.dtype), params, ema)
        return params, optax.incremental_update(cast, ema, 1e-3)  # here

    return step, {"w": f32(8, 8)}, {"w": bf16(8, 8) if bug else f32(8, 8)}, f32(4, 8)


@pair(KIND, also=ROUNDED)
def test_second_moment_of_adam(bug):
    return training(_loss, optax.adam(0.05, b2=0.999 if bug else 0.95), bf16(8, 8), bf16(4, 8))


@pair(KIND, also=ROUNDED)
def test_decay_by_a_factor(bug):
    def step(w, x):
        w = w * (1 - 1e-4 * 1e-4 if bug else 1 - 1e-4 * 0.1)  # here
        return w - 1e-4 * jax.grad(_loss)(w, x)

    return step, f32(8, 8), f32(4, 8)


@pair(KIND)
def test_float32_average_in_a_while_loop(bug):
    def average(mean, x, steps):
        def body(_, mean):
            return mean + (1e-8 if bug else 1e-3) * (x - mean)  # here

        return lax.fori_loop(0, steps, body, mean)

    return average, f32(4), f32(4), i32()


@pair(KIND, also=("low_precision_accumulation",))
def test_clock(bug):
    return (lambda state: {"t": state["t"] + 1e-3}), {"t": bf16() if bug else f32()}


@clean
def test_adamw_with_its_default_decay():
    return training(_loss, optax.adamw(1e-4), f32(8, 8), f32(4, 8))


@clean
def test_loss_scale_and_master_weights():
    def step(master, half, x):
        grads = jax.grad(lambda w: _loss(w, x) * 2.0**15)(half).astype(jnp.float32)
        master = master - 1e-5 * (grads * 2.0**-15)
        return master, master.astype(half.dtype)

    return step, f32(8, 8), f16(8, 8), f16(4, 8)


@clean
def test_compensated_update():
    def step(w, lost, x):
        change = -1e-4 * jax.grad(_loss)(w, x) + lost
        new = w + change
        return new, change - (new - w)

    return step, bf16(8, 8), bf16(8, 8), bf16(4, 8)


@clean
def test_velocity_that_holds_the_rate():
    return (lambda v, g: 0.9 * v + 1e-4 * g), bf16(8), bf16(8)


@clean
def test_guard_on_half_precision_parameters():
    return training(_loss, jg.guard(optax.adamw(1e-4), every=4, clip=1.0), bf16(8, 8), bf16(4, 8))


@pair(KIND)
def test_rate_that_is_an_argument(bug):
    def step(w, x, rate):
        return w - rate * jax.grad(_loss)(w, x)  # here

    return step, bf16(8, 8), bf16(4, 8), 1e-4 if bug else 0.05


@pair(KIND, path="params")
def test_new_parameters_that_are_not_returned(bug):
    tx = optax.adam(0.1)

    def step(params, state, x):
        updates, state = tx.update(jax.grad(_loss)(params, x), state)
        new = optax.apply_updates(params, updates)  # here
        return params if bug else new, state

    return step, f32(8, 8), jax.eval_shape(tx.init, f32(8, 8)), f32(4, 8)


@clean
def test_a_part_frozen_by_keeping_the_old_one():
    def step(params, x):
        grads = jax.grad(lambda p: _loss(p["a"] @ p["b"], x))(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads) | {"b": params["b"]}

    return step, {"a": f32(8, 8), "b": f32(8, 8)}, f32(4, 8)


@pair(KIND, also=ROUNDED, path="ema")
def test_moving_average_by_hand(bug):
    def average(ema, params):
        return 0.9999 * ema + 0.0001 * params.astype(ema.dtype)  # here

    return average, bf16(4) if bug else f32(4), f32(4)


@pair(KIND)
def test_annealing_down_to_a_floor_is_one_finding(bug):
    def anneal(state):
        return {"epsilon": jnp.maximum(state["epsilon"] - 1e-5, 0.05)}  # here

    return anneal, {"epsilon": bf16() if bug else f32()}


@pair(KIND, path="table")
def test_sparse_step_on_an_embedding(bug):
    def step(table, ids, x):
        return table.at[ids].add(-1e-4 * jax.grad(_loss)(table[ids], x))  # here

    return step, bf16(100, 4) if bug else f32(100, 4), i32(8), bf16(2, 8)


@pair(KIND)
def test_warm_up_written_by_hand(bug):
    def schedule(count):
        return (3e-4 if bug else 0.1) * jnp.minimum((count + 1) / 100, 1)

    return training(_loss, optax.sgd(schedule), bf16(8, 8), bf16(4, 8))


@pair(KIND)
def test_step_that_is_averaged_over_the_shards(bug):
    def step(w, grads):
        return w - lax.pmean((1e-4 if bug else 0.1) * grads[0], "data")  # here

    return on_shards(step, (P(), P("data")), P()), bf16(8), bf16(2, 8)


@clean
def test_an_unused_difference_beside_a_scalar_that_is_trained():
    def step(level, x):
        gradient = jax.grad(lambda level: jnp.sin(level * x))(level)
        _ = level - gradient
        return level - 0.1 * gradient

    return step, f32(), f32()


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("call", ["step", "apply"])
def test_the_guard_that_the_finding_advises_is_left_alone(call, every):
    tx = jg.guard(optax.adamw(5e-5), every=every)

    def loss(params, x):
        return jnp.square(x @ params["w"].astype(x.dtype)).mean()

    def step(params, state, x):
        if call == "step":
            return tx.step(loss, params, state, x)
        return tx.apply(jax.grad(loss)(params, x), state, params)

    params = {"w": jnp.ones((3, 3), jnp.bfloat16)}
    assert_clean(step, params, tx.init(params), f32(2, 3))
