import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st

import jaxguard as jg
from tests.gradients.helpers import assert_close, mean_loss, regression

PARAMS, BATCH = regression()


def tokens(batch):
    return batch["mask"].sum()


def scales(tx, gradients):
    state, seen = tx.init(0.0), []
    for grad in gradients:
        _, state = tx.update(grad, state, 0.0)
        seen.append(float(jg.status(state).loss_scale))
    return seen, jg.status(state)


def test_a_dynamic_scale_backs_off_grows_and_stays_in_bounds():
    assert scales(jg.guard(optax.sgd(1.0), loss_scale="dynamic"), [1.0])[0] == [2**15]
    tx = jg.guard(optax.sgd(1.0), loss_scale=jg.DynamicLossScale(4, 2, minimum=2, maximum=8))
    seen, status = scales(tx, [1.0] * 4 + [np.inf] * 3 + [1.0, np.nan, 1.0, 1.0])
    assert seen == [4, 8, 8, 8, 4, 2, 2, 2, 2, 2, 4]
    assert status.window_loss_scale == 2
    assert scales(jg.guard(optax.sgd(1.0), loss_scale=8), [np.nan, 1.0])[0] == [8, 8]


def test_the_scale_holds_still_within_a_window():
    tx = jg.guard(optax.sgd(1.0), every=2, loss_scale="dynamic")
    assert scales(tx, [np.nan, np.nan])[0] == [2**15, 2**14]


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


@settings(max_examples=8)
@given(st.integers(1, 14))
def test_microbatches_of_any_size_give_the_full_batch(size):
    state = jg.guard(optax.sgd(1.0), loss_scale="dynamic").init(PARAMS)
    fn = jg.microbatched(mean_loss, size=size, weight=tokens, state=state)
    assert_close(
        jax.jit(fn)(PARAMS, BATCH), jax.value_and_grad(mean_loss)(PARAMS, BATCH), atol=1e-5
    )


def test_microbatches_are_summed_in_float32():
    fn = jg.microbatched(lambda w, x: jnp.mean(w * x), size=1)
    loss, grad = fn(jnp.ones((), "bfloat16"), jnp.ones(1024, "bfloat16"))
    assert (loss, grad, grad.dtype) == (1, 1, "float32")


def test_aux_values_are_those_of_the_full_batch():
    def loss_fn(w, x, *, gain):
        aux = {"rows": x, "flipped": x.T, "mean": x.mean(0), "count": jnp.sum(x > 3), "n": len(x)}
        return w * gain * x.mean(), aux

    x = jnp.arange(21.0).reshape(7, 3)  # As wide as a microbatch is long.
    values, grad = jg.microbatched(loss_fn, size=3, has_aux=True)(1.0, x, gain=2.0)
    assert_close((values, grad), (loss_fn(1.0, x, gain=2.0), 20.0))
    how = dict.fromkeys(values[1], "concatenate") | {"mean": "sum", "count": "stack", "n": "mean"}
    (_, aux), _ = jg.microbatched(loss_fn, size=3, has_aux=True, aux=how)(1.0, x, gain=2.0)
    assert_close([aux["mean"][0], aux["count"], aux["n"]], [33, np.array([5, 9, 3]), 19 / 7])


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_each_microbatch_has_its_own_key(key):
    def loss_fn(w, x, key):
        return w * x.sum(), jax.random.uniform(key, x.shape)

    (_, noise), _ = jg.microbatched(loss_fn, size=2, has_aux=True)(1.0, jnp.ones(5), key=key(0))
    assert len(set(noise.tolist())) == 5


def test_an_invalid_weight_is_never_plausible():
    fn = jg.microbatched(lambda w, x: w * x.mean(), size=1, weight=jnp.sum)
    assert np.isnan(fn(1.0, jnp.array([1.0, -1.0, 3.0]))).all()


def test_uneven_rows_are_named():
    with pytest.raises(ValueError, match=r"batch\[0\] has 4, batch\[1\] has 3"):
        jg.microbatched(lambda w, x, y: w, size=2)(1.0, jnp.ones(4), jnp.ones(3))


def test_raw_keys_are_told_from_data_by_their_names():
    def loss_fn(w, x, rng, rngs, ids):
        return w * x.mean(), {"rng": rng, "dropout": rngs["dropout"], "ids": ids}

    raw, fn = jax.random.PRNGKey(0), jg.microbatched(loss_fn, size=2, has_aux=True, aux="stack")
    (_, seen), _ = fn(1.0, jnp.ones(4), rng=raw, rngs={"dropout": raw}, ids=raw)
    differs = {name: bool((x[0] != x[1]).any()) for name, x in seen.items()}
    assert differs == {"rng": True, "dropout": True, "ids": False}
