import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxguard as jg
from tests.gradients.helpers import assert_close, regression

PARAMS, BATCH = regression()


def tokens(batch):
    return batch["mask"].sum()


def test_scaling_saves_float16_gradients_and_shows_in_no_result():
    def loss_fn(w, gain):
        return w.astype("f4").sum() * gain, {"gain": gain}

    w = jnp.ones(2, "f2")
    state = {
        "anywhere": optax.chain(optax.identity(), jg.guard(optax.sgd(1.0), loss_scale=2**14)).init(
            w
        )
    }
    (loss, aux), grad = jg.value_and_grad(loss_fn, state, has_aux=True)(w, gain=2.0**-30)
    assert (loss, aux["gain"], grad.dtype, grad[0]) == (2.0**-29, 2.0**-30, "float32", 2.0**-30)


def test_a_model_with_functions_and_flags_is_differentiated_by_its_arrays():
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5)])
    tx = jg.guard(optax.sgd(1.0), loss_scale=4)
    state = tx.init(eqx.filter(model, eqx.is_array))

    def loss_fn(model):
        return model(jnp.ones(2), key=jax.random.key(1)).sum()

    _, grads = jg.value_and_grad(loss_fn, state)(model)
    assert_close(grads, eqx.filter_grad(loss_fn)(model))
    assert tx.apply(grads, state, model)[0].layers[1].p == 0.5


def test_fp8_statistics_are_not_unscaled_or_summed():
    @jax.custom_vjp
    def report(statistic, x):
        return x

    report.defvjp(lambda _, x: (x, x.max()), lambda peak, cotangent: (peak, cotangent))

    def loss_fn(params, x):
        return jnp.mean(report(params["_overwrite_with_gradient"], x) * params["w"])

    params, x = {"w": 1.0, "_overwrite_with_gradient": 0.0}, jnp.array([1.0, 5.0, 2.0, 4.0])
    state = jg.guard(optax.sgd(1.0), loss_scale=8).init(params)
    for fn in (jg.value_and_grad(loss_fn, state), jg.microbatched(loss_fn, size=2, state=state)):
        assert fn(params, x)[1] == {"w": 3, "_overwrite_with_gradient": 5}


@pytest.mark.parametrize("has_aux", [False, True])
def test_a_wrong_kind_of_loss_is_named(has_aux):
    state = jg.guard(optax.sgd(1.0)).init(1.0)
    with pytest.raises(TypeError, match=f"has_aux={has_aux}"):
        jg.value_and_grad(lambda w: w if has_aux else (w, w), state, has_aux)(1.0)
