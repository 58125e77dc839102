import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal

PARAMS = {"w": np.zeros(2, jnp.bfloat16)}
ONES = {"w": np.ones(2, "f")}
jit_add = jax.jit(jg.Accumulator.add)


def kind_of(call, *args):
    with pytest.raises(jg.WeightedAccumulationError) as caught:
        call(*args)
    return caught.value.kind


def altered(window, name, value):
    def swap(keys, leaf):
        return jnp.asarray(value, leaf.dtype) if keys[0].name == name else leaf

    return jax.tree.map_with_path(swap, window)


@given(
    st.integers(0, 2**32), st.lists(st.integers(0, 10**9), min_size=1).filter(any), st.booleans()
)
def test_agrees_with_float64(seed, weights, traced):
    grads = np.random.default_rng(seed).normal(size=(len(weights), 2)).astype(jnp.bfloat16)
    window = jg.Accumulator(PARAMS, loss_scale=8)
    for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
        if index % 2:
            window = window.add_sum({"w": np.float32(grad) * np.float32(weight)}, weight)
        else:
            window = (jit_add if traced else jg.Accumulator.add)(window, {"w": grad}, weight)
    sums = np.float64(weights) @ np.float64(grads) / 8
    assert (window.microbatches, window.total_weight) == (len(weights), sum(weights))
    assert_close(window.finish().grads["w"], sums / sum(weights))
    assert_close(window.finish("sum").grads["w"], sums, atol=1e-6 * sum(weights))


def test_counts_stay_exact_past_float32_in_a_compiled_loop():
    window = jg.Accumulator(PARAMS).add(ONES, 2**40 + 1)
    window = jax.lax.fori_loop(0, 1001, lambda _, window: window.add(ONES, 1), window)
    assert window.total_weight == 2**40 + 1002


def test_weight_zero_is_counted_and_adds_nothing():
    poison = {"w": np.float32([np.nan, np.inf])}
    window = jit_add(jg.Accumulator(PARAMS).add(ONES, 2).add_sum(poison, 0), poison, 0)
    assert window.microbatches == 3
    assert_equal(tuple(window.finish()), (ONES, jg.AccumulatorStatus.OK))


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, 1e-40])
def test_an_invalid_weight_leaves_the_window_intact(weight):
    window = jg.Accumulator(PARAMS).add(ONES, 2)
    assert kind_of(window.add, ONES, weight) == "invalid_weight"
    flagged = jit_add(window, ONES, np.float32(weight))
    assert jit_add(flagged, ONES, 1.0).finish().status == jg.AccumulatorStatus.INVALID_WEIGHT
    assert_equal(altered(flagged, "status", 0), window)


@pytest.mark.parametrize(
    ("field", "value", "weight"),
    [("microbatches", 2**31 - 1, 1.0), ("weight_parts", [8e37, 0], 8e37)],
)
def test_overflow_leaves_the_window_intact(field, value, weight):
    window = altered(jg.Accumulator(PARAMS).add(ONES), field, value)
    assert kind_of(window.add, ONES, weight) == "counter_overflow"
    flagged = jit_add(window, ONES, weight)
    assert flagged.status == jg.AccumulatorStatus.COUNTER_OVERFLOW
    assert_equal(altered(flagged, "status", 0), window)


def test_no_weight_has_sums_but_no_mean():
    window = jg.Accumulator(PARAMS).add(ONES, 0)
    assert kind_of(window.finish) == "empty_weight"
    assert not window.finish("sum").grads["w"].any()
    grads, status = jax.jit(jg.Accumulator.finish)(window)
    assert status == jg.AccumulatorStatus.EMPTY_WEIGHT and not grads["w"].any()


def test_a_bad_gradient_keeps_its_cause():
    with pytest.raises(jg.WeightedAccumulationError) as caught:
        jg.Accumulator(PARAMS).add({"w": np.ones(1, "f")})
    assert (caught.value.kind, caught.value.path) == ("gradient", "params['w']")
    assert caught.value.__cause__.kind == "parameter_mismatch"


def test_a_gradient_that_never_came_stays_absent():
    params = {"a": jnp.ones(1), "b": jnp.ones(1), "c": jnp.ones(1), "n": jnp.arange(2)}
    none = dict.fromkeys(params)
    window = jg.Accumulator(params).add(none | {"a": jnp.ones(1)}).add(none | {"b": jnp.ones(1)})
    assert window.finish().grads == {"a": 0.5, "b": 0.5, "c": None, "n": None}


def test_it_is_immutable_and_resets_to_its_settings():
    empty = jg.Accumulator(PARAMS, loss_scale=4)
    assert_equal(empty.add(ONES).reset(), empty)
    with pytest.raises(dataclasses.FrozenInstanceError):
        empty.microbatches = 1


def test_a_restored_window_is_validated():
    fresh = jg.Accumulator(PARAMS)
    saved = jax.device_get(fresh.add(ONES, 3))
    assert_equal(fresh.restore(saved).finish().grads, ONES)
    for bad in [
        jg.Accumulator({"w": np.zeros(3)}),
        jg.Accumulator(PARAMS, loss_scale=2),
        altered(saved, "microbatches", -1),
        altered(saved, "microbatches", 0),
        altered(saved, "weight_parts", [np.nan, 0]),
        altered(saved, "weight_parts", [0, 0]),
        altered(saved, "status", 9),
        {"sums": ONES},
    ]:
        assert kind_of(fresh.restore, bad) == "invalid_state"
