"""A leaf that the optimizer holds still has no state, and no say in what the others do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal, by_apply, by_update

PARAMS = {"base": jnp.ones((64, 64), jnp.bfloat16), "head": jnp.zeros(2)}
MASK = {"base": True, "head": False}
LABELS = {"base": "frozen", "head": "trained"}


def masking(optimizer, mask):
    return optax.chain(optimizer, optax.stateless(lambda x, _: jax.tree.map(mask, x, MASK)))


FREEZINGS = {
    "partition": lambda o: optax.partition({"trained": o, "frozen": optax.set_to_zero()}, LABELS),
    "selective": lambda o: optax.selective_transform(o, freeze_mask=MASK),
    "freeze first": lambda o: optax.chain(optax.freeze(MASK), o),
    "freeze last": lambda o: optax.chain(o, optax.freeze(MASK)),
    "a rate of 0": lambda o: optax.partition({"trained": o, "frozen": optax.scale(0.0)}, LABELS),
    "times a mask": lambda o: masking(
        o, lambda x, frozen: x * np.full(x.shape, not frozen, x.dtype)
    ),
    "where": lambda o: masking(o, lambda x, frozen: jnp.where(frozen, 0, x)),
    "scheduled": lambda o: optax.chain(
        optax.selective_transform(o, freeze_mask=MASK), optax.scale_by_schedule(lambda n: 1 + 0 * n)
    ),
    "behind a clip": lambda o: optax.chain(optax.clip_by_global_norm(9.0), optax.freeze(MASK), o),
    "in a branch": lambda o: optax.apply_if_finite(
        optax.selective_transform(o, freeze_mask=MASK), 9
    ),
}


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", FREEZINGS)
def test_it_costs_nothing_and_counts_for_nothing(name):
    inner = FREEZINGS[name](optax.sgd(1.0, momentum=0.5))
    tx = jg.guard(inner, every=2, clip=1.0, average=0.9 if name == "partition" else None)
    params, state = PARAMS, tx.init(PARAMS)
    assert nbytes(state) - nbytes(inner.init(PARAMS)) < 300
    step = jax.jit(by_update(tx))
    for base in (500.0, np.nan):
        grads = {"base": jnp.full_like(PARAMS["base"], base), "head": jnp.array([3.0, 4.0])}
        params, state = step(grads, state, params)
    assert_close((params["head"], jg.status(state).grad_norm), (np.array([-0.6, -0.8]), 5))
    assert_equal(params["base"], PARAMS["base"])


@pytest.mark.parametrize("way", [by_update, by_apply])
def test_with_a_window_of_one_also_eagerly_and_without_params(way):
    tx = jg.guard(FREEZINGS["partition"](optax.sgd(1.0)), clip=1.0)
    grads = {"base": PARAMS["base"] * jnp.nan, "head": jnp.array([0.3, 0.4])}
    for step in (way(tx), jax.jit(way(tx))):
        assert_close(step(grads, tx.init(PARAMS), PARAMS)[0], PARAMS | {"head": -grads["head"]})
    assert not tx.update(grads, tx.init(PARAMS))[0]["base"].any()


def test_a_decay_still_moves_a_leaf_whose_gradient_is_cut_off():
    tx = jg.guard(optax.chain(optax.freeze(MASK), optax.adamw(0.1, weight_decay=0.01)), every=2)
    step = jax.jit(lambda params, state: tx.step(lambda p: p["base"].sum() * 1.0, params, state))
    params, state = PARAMS, tx.init(PARAMS)
    for _ in range(40):
        params, state, _ = step(params, state)
    assert_close(state.master_params["base"][0, 0], 0.999**20)


@pytest.mark.parametrize(
    "inner",
    [
        optax.sgd(0.0),
        optax.sgd(lambda _: 0.0),
        optax.MultiSteps(optax.sgd(1.0), 2).gradient_transformation(),
    ],
)
def test_an_update_that_is_zero_for_now_is_not_frozen(inner):
    state = jg.guard(inner, every=2).init(PARAMS | {"scalar": jnp.ones(())})
    assert len(jax.tree.leaves(state.window.window_sums)) == 3


def test_a_leaf_that_python_thaws_is_trained_from_then_on():
    mask = dict(MASK)
    frozen = optax.masked(optax.set_to_zero(), lambda _: mask)
    tx, params = jg.guard(optax.chain(optax.sgd(1.0), frozen)), optax.tree.cast(PARAMS, "f4")
    state = tx.init(params)
    assert tx.apply(params, state, params)[0]["base"].all()
    mask["base"] = False
    assert not tx.apply(params, state, params)[0]["base"].any()


def test_a_leaf_is_thawed_by_restore_between_windows():
    first, second = (
        jg.guard(optax.chain(optax.sgd(1.0, 0.5), optax.freeze(mask)), every=2)
        for mask in (MASK, False)
    )
    params, state = first.apply(PARAMS, first.init(PARAMS), PARAMS)
    with pytest.raises(jg.WeightedAccumulationError, match=r"\['base'\]"):
        second.restore(state, params)
    params, state = first.flush(state, params)
    params, _ = second.apply(params, second.restore(state, params), params, flush=True)
    assert not params["base"].any()


def test_an_optimizer_with_keywords_of_its_own():
    def update(grads, state, params=None, *, gain, **_):
        return optax.tree.scale(-gain, grads), state

    own = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    tx = jg.guard(FREEZINGS["partition"](own), clip=1.0)
    grads = {"base": PARAMS["base"] * jnp.nan, "head": jnp.array([3.0, 4.0])}
    params, _ = tx.apply(grads, tx.init(PARAMS), PARAMS, gain=10.0)
    assert_close(params, PARAMS | {"head": np.array([-6, -8])})


@pytest.mark.parametrize("every", [1, 2])
def test_all_may_be_frozen(every):
    tx = jg.guard(optax.set_to_zero(), every=every, clip=1.0)
    step = jax.jit(lambda p, s: tx.step(lambda p: p["head"].sum(), p, s, flush=True))
    params, state, _ = step(PARAMS, tx.init(PARAMS))
    assert_equal(params, PARAMS)
    assert jg.status(state).updated


def test_step_does_not_differentiate_a_frozen_leaf():
    @jax.custom_vjp
    def underivable(x):
        return x

    underivable.defvjp(lambda x: pytest.fail("it was differentiated"), lambda *_: None)
    tx = jg.guard(FREEZINGS["selective"](optax.sgd(1.0)))
    params, _, _ = tx.step(
        lambda p: underivable(p["base"])[0, 0] * p["head"].sum(), PARAMS, tx.init(PARAMS)
    )
    assert params["head"].tolist() == [-1, -1]


@pytest.mark.parametrize("every", [1, 2])
def test_the_state_of_a_leaf_without_a_gradient_stands_still(every):
    tx = jg.guard(optax.contrib.schedule_free_adamw(0.1, weight_decay=0.1), every=every)
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    step, state = jax.jit(tx.apply), tx.init(params)
    for _ in range(6):
        params, state = step({"a": jnp.ones(2), "b": None}, state, params)
    evaluated = optax.contrib.schedule_free_eval_params(state.inner_state, params)
    assert_close(evaluated["b"], np.ones(2))
    assert (evaluated["a"] < 0.9).all()


@pytest.mark.parametrize("container", ["integers", "qwix"])
def test_a_quantized_base(container):
    base = jnp.full((2, 2), 3, jnp.int8)
    if container == "qwix":
        qwix = pytest.importorskip("qwix", exc_type=ImportError)
        base = qwix.QArray(base, jnp.ones((1, 1), jnp.bfloat16))

    def loss_fn(params):
        weights = params["base"] if container == "integers" else qwix.dequantize(params["base"])
        return (weights * params["head"]).sum()

    params, tx = {"base": base, "head": jnp.zeros(2)}, jg.guard(optax.adamw(1.0), every=2)
    state = tx.init(params)
    new, state, _ = jax.jit(lambda p, s: tx.step(loss_fn, p, s))(params, state)
    new, state = tx.apply(jg.value_and_grad(loss_fn, state)(new)[1], state, new)
    assert_close(new, params | {"head": -np.ones(2)}, rtol=1e-4)
    assert state.master_params is None and len(jax.tree.leaves(state.window.window_sums)) == 1
