import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from tests.gradients.helpers import refused

DYNAMIC = jg.guard(optax.sgd(1e-3), loss_scale="dynamic", warn=False)


def scales(tx, gradients):
    state, seen = tx.init(0.0), []
    for grad in gradients:
        _, state = tx.update(grad, state, 0.0)
        seen.append(float(jg.status(state).loss_scale))
    return seen, jg.status(state)


def test_a_dynamic_scale_backs_off_grows_and_stays_in_bounds():
    assert scales(DYNAMIC, [1.0])[0] == [2**15]
    tx = jg.guard(optax.sgd(1.0), loss_scale=jg.DynamicLossScale(4, 2, minimum=2, maximum=8))
    seen, status = scales(tx, [1.0] * 4 + [np.inf] * 3 + [1.0, np.nan, 1.0, 1.0])
    assert seen == [4, 8, 8, 8, 4, 2, 2, 2, 2, 2, 4]
    assert status.window_loss_scale == 2
    assert scales(jg.guard(optax.sgd(1.0), loss_scale=8), [np.nan, 1.0])[0] == [8, 8]


def test_the_scale_holds_still_within_a_window():
    tx = jg.guard(optax.sgd(1.0), every=2, loss_scale="dynamic")
    assert scales(tx, [np.nan, np.nan])[0] == [2**15, 2**14]


def half_loss(w, x):
    return (w.astype("f2") * x.astype("f2")).astype("f4")


def in_two_halves(params, state, x):
    return DYNAMIC.apply(jg.value_and_grad(half_loss, state)(params, x)[1], state, params)


def in_one_call(params, state, x):
    return DYNAMIC.step(half_loss, params, state, x)[:2]


@jax.jit(static_argnums=0)
def history(train, inputs):
    def turn(carry, x):
        carry = train(*carry, x)
        return carry, jg.status(carry[1])

    return jax.lax.scan(turn, (jnp.ones(()), DYNAMIC.init(1.0)), inputs)[1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_leaves_the_scale_alone(bad):
    inputs = np.where(np.random.default_rng(0).random(200) < 0.3, bad, 1).astype("f")
    assert (history(in_one_call, inputs).loss_scale == 2**15).all()


def test_without_the_loss_the_scale_returns_after_a_run_of_any_length():
    for length in range(1, 50):
        inputs = np.where((np.arange(60) - 3) % 60 < length, np.nan, 1).astype("f")
        after = np.asarray(history(in_two_halves, inputs).window_loss_scale)[3 + length + 1 :]
        assert (after >= 2**12).all(), length


@pytest.mark.parametrize("share", [0.05, 0.3])
def test_scattered_bad_batches_do_not_wear_the_scale_down(share):
    inputs = np.where(np.random.default_rng(0).random(20_000) < share, np.nan, 1).astype("f")
    status = history(in_two_halves, inputs)
    assert np.median(status.window_loss_scale[-5000:]) >= 2**12
    assert status.steps[-1] == np.isfinite(inputs).sum()


def faintly(params, state, x):
    loss_fn = lambda w: half_loss(w, x) * 2.0**-26  # noqa: E731
    return DYNAMIC.apply(jg.value_and_grad(loss_fn, state)(params)[1], state, params)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_no_share_of_bad_batches_makes_gradients_underflow(share):
    inputs = np.where(np.random.default_rng(0).random(20_000) < share, np.nan, 1).astype("f")
    status = jax.device_get(history(faintly, inputs))
    assert (status.grad_norm[status.updated] == 2.0**-26).all()
    assert status.steps[-1] >= 0.6 * np.isfinite(inputs).sum()


def test_faint_gradients_are_applied_once_a_higher_scale_has_kept_overflowing():
    def train(params, state, x):
        grad = jnp.where(state.scaling.loss_scale > 64, jnp.inf, 2.0**-20)
        return DYNAMIC.apply(grad, state, params)

    assert history(train, np.ones(200, "f")).updated[70:].all()


def test_no_window_is_applied_with_gradients_that_bad_data_made_underflow():
    for length in range(1, 40):
        inputs = np.where((np.arange(60) - 3) % 60 < length, np.nan, 1).astype("f")
        inputs[length + 4] = np.nan  # The try at the trusted scale meets bad data too.
        status = jax.device_get(history(faintly, inputs))
        assert (status.grad_norm[status.updated] == 2.0**-26).all(), length
        assert status.steps[-1] >= np.isfinite(inputs).sum() - 2


@pytest.mark.parametrize("train", [in_two_halves, in_one_call])
def test_a_real_overflow_finds_its_level_at_the_cost_of_one_more_window(train):
    status = history(train, np.full(60, 1000, "f"))
    assert (status.loss_scale[-1], status.skipped_nonfinite[-1]) == (64, 9 + 1)


@pytest.mark.parametrize(
    "make", [jg.value_and_grad, lambda fn, state: jg.microbatched(fn, size=1, state=state)]
)
def test_a_scale_that_is_closed_over_is_refused(make):
    params, x, first = jnp.ones(()), jnp.full(1, 10.0), DYNAMIC.init(1.0)
    gradient = make(lambda w, x: half_loss(w, x).mean(), first)

    def step(params, state):
        return DYNAMIC.apply(gradient(params, x)[1], state, params)

    with pytest.warns(jg.GuardWarning, match="closed over"), refused("stale_loss_scale"):
        jax.jit(step)(params, first)
    carry = step(params, first)  # It overflows, and the scale halves.
    with refused("stale_loss_scale"):
        step(*carry)


def test_a_fixed_scale_may_be_closed_over():
    tx = jg.guard(optax.sgd(1.0), loss_scale=8)
    gradient = jg.value_and_grad(half_loss, tx.init(1.0))
    step = jax.jit(lambda w, state: tx.apply(gradient(w, w)[1], state, w))
    assert step(jnp.ones(()), tx.init(1.0))[0] == 0
