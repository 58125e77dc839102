import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax, random

import jaxguard as jg
from tests.checks.helpers import (
    alarms,
    clean,
    f32,
    pair,
    training,
)

KIND = "no_gradient"

PARAMS = {"w": f32(4, 4), "gate": f32(4, 4)}


@pair(KIND, path="params['gate']", cause="unused")
def test_unused_under_adamw_and_clipping(bug):
    def loss(p, x):
        return jnp.sum(x @ p["w"] @ p["w" if bug else "gate"])

    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    step, *args = training(loss, tx, PARAMS, f32(2, 4))
    return (lambda params, state, x: step(params, state, x)), *args


@pair(KIND, path="p['gate']", cause="argmax")
def test_hard_routing(bug):
    def loss(p, x):
        scores = x @ p["gate"]
        route = jax.nn.one_hot(scores.argmax(-1), 4) if bug else jax.nn.softmax(scores)  # here
        return jnp.sum(route * (x @ p["w"]))

    return jax.value_and_grad(loss), PARAMS, f32(2, 4)


@pair(KIND, cause="round")
def test_quantised_weights_in_a_scan(bug):
    def loss(p, x):
        def layer(h, w):
            rounded = jnp.round(w * 127) / 127  # here
            return jnp.tanh(h @ (rounded if bug else w + lax.stop_gradient(rounded - w))), None

        return lax.scan(layer, x * p["gain"], p["layers"])[0].sum()

    return jax.grad(loss), {"layers": f32(3, 4, 4), "gain": f32(4)}, f32(4)


@pair(KIND, path="params['threshold']", cause="gt")
def test_scalar_behind_a_comparison(bug):
    def loss(p, x):
        gate = x > p["threshold"] if bug else jax.nn.sigmoid(x - p["threshold"])  # here
        return jnp.sum(gate * p["w"])

    return training(loss, optax.adam(0.1), {"w": f32(4), "threshold": f32()}, f32(4))


@pair(KIND, path="params['t']")
def test_scalar_under_momentum(bug):
    def loss(p, x):
        return jnp.sum(x * p["w"]) * (jnp.floor(p["t"]) if bug else p["t"])  # here

    return training(
        loss, optax.sgd(optax.linear_schedule(0.1, 0, 9), 0.9), {"w": f32(4), "t": f32()}, f32(4)
    )


@pair(KIND, path="p['t']")
def test_returned_scalar(bug):
    return jax.grad(lambda p: p["w"].sum() * (2 if bug else p["t"])), {"w": f32(4), "t": f32()}


@pair(KIND, path="p['gate']", cause="bypassed")
def test_custom_jvp_drops_a_tangent(bug):
    @jax.custom_jvp
    def scale(x, gain):
        return x * gain

    @scale.defjvp
    def _(primals, tangents):
        return scale(*primals), tangents[0] * primals[1] + (0 if bug else primals[0] * tangents[1])

    return jax.grad(lambda p: scale(p["w"], p["gate"]).sum()), PARAMS


@pair(KIND, path="p['gate']")
def test_custom_vjp_returns_zeros(bug):
    @jax.custom_vjp
    def scale(x, gain):
        return x * gain

    def backward(saved, ct):
        return ct * saved[1], jnp.zeros_like(saved[1]) if bug else ct * saved[0]

    scale.defvjp(lambda x, gain: (x * gain, (x, gain)), backward)
    return jax.grad(lambda p: scale(p["w"], p["gate"]).sum()), PARAMS


@pair(KIND, path="params['gate']")
def test_accumulated_over_microbatches(bug):
    def loss(p, x):
        return jnp.sum(x @ p["w"] * (jnp.sign if bug else jnp.tanh)(x @ p["gate"]))  # here

    def step(params, xs):
        def body(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, x)), None

        grads = lax.scan(body, jax.tree.map(jnp.zeros_like, params), xs)[0]
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    return step, PARAMS, f32(3, 2, 4)


@pair(KIND, path="model[1].weight")
def test_equinox_layer_that_is_skipped(bug):
    @eqx.filter_jit
    def step(model, x):
        def loss(m):
            return jax.checkpoint(lambda m: m[0 if bug else 1](m[0](x)))(m).sum()

        return eqx.apply_updates(
            model, jax.tree.map(lambda g: -0.1 * g, eqx.filter_grad(loss)(model))
        )

    return step, [eqx.nn.Linear(4, 4, False, key=random.key(i)) for i in range(2)], f32(4)


@pair(KIND, path="params['gate']")
def test_inside_guard(bug):
    def loss(p, x):
        return jnp.sum(x @ p["w"] @ p["w" if bug else "gate"])

    step, *args = training(loss, jg.guard(optax.adamw(1e-3), every=2, clip=1.0), PARAMS, f32(2, 4))
    return (lambda params, state, x: step(params, state, x)), *args


def test_each_parameter_is_named():
    params = {"a": f32(4), "b": f32(4), "c": f32(4)}
    found = alarms(*training(lambda p: p["b"].sum(), optax.lion(0.1), params))
    assert [f.path for f in found] == ["params['a']", "params['c']"]


@clean
def test_frozen_by_stop_gradient():
    def loss(p, x):
        return jnp.sum(lax.stop_gradient(jax.nn.relu(x @ p["gate"])) @ p["w"])

    return training(loss, optax.adam(0.1), PARAMS, f32(2, 4))


@clean
def test_frozen_by_the_optimizer():
    tx = optax.multi_transform(
        {"w": optax.adam(0.1), "gate": optax.set_to_zero()}, {k: k for k in PARAMS}
    )
    return training(lambda p, x: jnp.sum(x @ p["w"]), tx, PARAMS, f32(2, 4))


@clean
def test_two_losses_that_share_one_tree():
    def step(params, x):
        a, b = (jax.grad(lambda p, name=name: jnp.sum(x @ p[name]))(params) for name in PARAMS)
        return jax.tree.map(lambda p, a, b: p - 0.1 * (a + b), params, a, b)

    return step, PARAMS, f32(2, 4)


@clean
def test_zeros_of_a_right_scan_and_of_a_reset():
    def step(state, xs):
        def loss(w):
            return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), xs[0], xs)[1].sum()

        return {
            "w": state["w"] - jax.grad(loss)(state["w"]),
            "total": jnp.float32(0),
            "seen": jnp.zeros(4),
        }

    return step, {"w": f32(4, 4), "total": f32(), "seen": f32(4)}, f32(5, 4)


@clean
def test_update_discarded_after_the_moments():
    tx = optax.chain(optax.adam(0.1), optax.transforms.freeze({"w": False, "gate": True}))
    return training(lambda p, x: jnp.sum(x @ p["w"]), tx, PARAMS, f32(2, 4))


@clean
def test_totals_of_the_gradients_of_a_frozen_parameter():
    def accumulate(totals, params, x):
        grads = jax.grad(lambda p: jnp.sum(x @ p["w"] @ lax.stop_gradient(p["gate"])))(params)
        return jax.tree.map(jnp.add, totals, grads)

    return accumulate, PARAMS, PARAMS, f32(2, 4)


@pair(KIND, path="params['t']")
def test_scalar_under_clipping(bug):
    def loss(p, x):
        return jnp.sum(x * p["w"]) * (10 if bug else jnp.exp(p["t"]))

    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    return training(loss, tx, {"w": f32(4), "t": f32()}, f32(4))


@pytest.mark.parametrize("settings", [{"every": 2}, {"loss_scale": "dynamic"}])
def test_scalar_inside_guard(settings):
    tx = jg.guard(optax.adam(0.1), **settings)

    def loss(p):
        return p["w"].sum() * p["used"]

    def step(params, state):
        return tx.apply(jg.value_and_grad(loss, state)(params)[1], state, params)

    params = {"w": f32(4), "used": f32(), "unused": f32()}
    found = alarms(step, params, jax.eval_shape(tx.init, params))
    assert [f.path for f in found] == ["params['unused']"]


@clean
def test_total_of_a_metric_that_is_switched_off():
    def step(w, totals, x):
        grads, penalty = jax.grad(lambda w: (x @ w, 0.0), has_aux=True)(w)
        return w - 0.1 * grads, {"penalty": totals["penalty"] + penalty / x.sum()}

    return step, f32(4), {"penalty": f32()}, f32(4)


@clean
def test_a_step_size_whose_default_is_zero():
    @jax.jit
    def search(start, slope):
        return jnp.where(slope < 0, jnp.minimum(-slope, 1.0), start * 2.0)

    def update(w, state):
        gradient = jax.grad(lambda w: jnp.sum(w**2))(w)
        return gradient, {"size": search(0.0, gradient.sum())}

    return update, f32(4), {"size": f32()}
