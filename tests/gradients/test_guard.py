import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal, by_apply, by_update, refused, types

PARAMS = {"a": np.float32([1, 2]), "b": np.float32(3)}
ONES = jax.tree.map(np.ones_like, PARAMS)
POISON = ONES | {"b": np.float32(np.nan)}
both_ways = pytest.mark.parametrize("way", [by_update, by_apply])
both_paths = pytest.mark.parametrize("every", [1, 2])


def run(step, state, params, gradients, **extra):
    for grads in gradients:
        params, state = step(grads, state, params, **extra)
    return params, state


@functools.cache
def momentum_guard(every, way):
    tx = jg.guard(optax.sgd(0.5, momentum=0.5), every=every, weighted=True, clip=2.0, warn=False)
    return tx, jax.jit(way(tx))


@both_ways
@pytest.mark.parametrize("every", [1, 3])
@given(
    st.integers(0, 2**32),
    st.lists(
        st.tuples(
            st.sampled_from([0, 0.25, 1, 7, 4096, -1, np.nan]),
            st.sampled_from([1e-3, 1, 1, 30, 1e30, np.nan, np.inf]),
        ),
        min_size=6,
        max_size=12,
    ),
)
def test_agrees_with_float64(way, every, seed, microbatches):
    tx, step = momentum_guard(every, way)
    params = jnp.zeros(3)
    state, rng = tx.init(params), np.random.default_rng(seed)
    expected, momentum, window, counts = np.zeros(3), np.zeros(3), [], [0, 0, 0]
    for index, (weight, size) in enumerate(microbatches, 1):
        grad = (rng.normal(size=3) * size).astype(jnp.bfloat16)
        params, state = step(grad, state, params, weight=np.float32(weight))
        window += [(weight, np.float64(grad))] if weight > 0 else []
        if index % every == 0:
            with np.errstate(invalid="ignore"):
                mean = sum(w * g for w, g in window) / (sum(w for w, _ in window) or 1)
            outcome = 2 if not window else 0 if np.isfinite(mean).all() else 1
            if outcome == 0:
                norm = np.linalg.norm(mean)
                momentum = momentum / 2 + mean * min(1, 2 / norm)
                expected -= momentum / 2
                assert_close(jg.status(state).grad_norm, norm, rtol=1e-4)
            counts[outcome] += 1
            window = []
        assert_close(params, expected, atol=1e-5)
    status = jg.status(state)
    assert [status.steps, status.skipped_nonfinite, status.skipped_empty] == counts
    assert status.invalid_weights == sum(not weight >= 0 for weight, _ in microbatches)


@both_ways
@both_paths
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e20])
def test_a_bad_window_leaves_no_trace(way, every, bad):
    tx = jg.guard(optax.adamw(0.1, weight_decay=0.1), every=every, warn=False)
    step, good = jax.jit(way(tx)), [ONES] * every
    params, state = run(step, tx.init(PARAMS), PARAMS, good)
    spoilt = [ONES | {"b": np.float32(bad)}, *good[1:]]
    kept, after = run(step, state, params, spoilt * 50)
    assert_equal((kept, after.inner_state), (params, state.inner_state))
    status = jg.status(after)
    assert (status.updated, status.skipped, status.consecutive_skips) == (False, True, 50)
    assert status.nonfinite_leaves == ("params['b']",)
    assert_equal(run(step, after, kept, good)[0], run(step, state, params, good)[0])
    assert step._cache_size() <= 2  # NumPy's arrays, then JAX's.


def test_a_schedule_sets_each_windows_length():
    tx = jg.guard(optax.sgd(1.0), every=lambda steps: steps + 1)
    params, state, updated = PARAMS, tx.init(PARAMS), []
    for _ in range(6):
        params, state = tx.apply(ONES, state, params)
        updated.append(int(jg.status(state).updated))
    assert updated == [1, 0, 1, 0, 0, 1]
    assert_close(params["b"], 0)


def test_a_short_window_can_be_flushed_once():
    tx = jg.guard(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.25)), every=5)
    params, state = tx.apply(ONES, tx.init(PARAMS), PARAMS)
    assert jg.status(state).microbatches == 1
    flagged, _ = jax.jit(by_update(tx))(ONES, state, params, flush=True)
    params, state = tx.flush(state, params)
    assert params["b"] == flagged["b"] == 2
    assert_equal(tx.flush(state, params)[0], params)


def test_a_flushed_window_keeps_its_mean_value():
    tx = jg.guard(optax.polyak_sgd(max_learning_rate=10), every=5)
    params, state = tx.apply(1.0, tx.init(0.0), 0.0, value=1.0)
    params, state = tx.apply(1.0, state, params, value=3.0)
    assert_close(tx.flush(state, params, with_value=True)[0], -2)


def test_a_symbolic_size_serves_as_a_weight():
    tx = jg.guard(optax.sgd(1.0), every=2, weighted=True, warn=False)

    def step(state, x):
        window = jg.Accumulator(0.0).add(x.mean(), x.shape[0])
        return *tx.apply(x.mean(), state, 0.0, weight=x.shape[0]), window.total_weight

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows"), "f4")
    step = jax.export.export(jax.jit(step))(tx.init(0.0), rows).call
    params, _, weight = step(step(tx.init(0.0), jnp.full(1, 8.0))[1], jnp.full(3, 4.0))
    assert (params, weight) == (-5, 3)


def test_a_gradient_that_comes_and_goes_is_never_lost_unseen():
    tx = jg.guard(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.5)), every=2, warn=False)
    without = ONES | {"b": None}
    assert run(tx.apply, tx.init(PARAMS), PARAMS, [ONES, without])[0]["b"] == 1.25
    assert run(tx.apply, tx.init(PARAMS), PARAMS, [without, without])[0]["b"] == 3
    _, state = tx.update(without, tx.update(ONES, tx.init(PARAMS), PARAMS)[1], PARAMS)
    assert jg.status(state).skipped and jg.status(state).nonfinite_leaves == ("params['b']",)


@both_paths
def test_params_are_optional_where_the_optimizer_needs_none(every):
    tx = jg.guard(optax.adam(0.1), every=every)
    state = tx.init(PARAMS)
    for _ in range(every):
        updates, state = tx.update(ONES, state)
    assert_close(updates["b"], -0.1, rtol=1e-4)
    assert optax.tree.get(state, "count") == 1
    with pytest.raises(jg.GuardError, match=r"\['a'\]"):
        tx.update(ONES | {"a": np.ones(1, "f")}, state)


@pytest.mark.parametrize(
    ("weighted", "extra"),
    [(True, {}), (False, {"weight": 1}), (True, {"weight": -1}), (True, {"weight": np.ones(2)})],
)
def test_weight_is_required_or_refused(weighted, extra):
    tx = jg.guard(optax.sgd(1.0), weighted=weighted)
    with pytest.raises(jg.WeightedAccumulationError) as caught:
        tx.update(ONES, tx.init(PARAMS), PARAMS, **extra)
    assert caught.value.kind == "invalid_weight"


@pytest.mark.parametrize(
    "settings",
    [{"every": 0}, {"every": 1.5}, {"clip": 0}, {"loss_scale": "dinamic"}, {"loss_scale": -1}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(jg.GradientTransformError, match=next(iter(settings))):
        jg.guard(optax.sgd(1.0), **settings)


def test_a_bad_traced_limit_is_never_applied():
    def update(clip):
        tx = jg.guard(optax.sgd(1.0), clip=clip)
        return tx.apply(ONES, tx.init(PARAMS), PARAMS)

    params, state = jax.jit(update)(-1.0)
    assert jg.status(state).skipped and params["b"] == 3


def test_usual_slips_get_a_message():
    tx = jg.guard(optax.sgd(1.0))
    with pytest.raises(TypeError, match="wraps an optimizer"):
        jg.guard(optax.sgd)
    with pytest.raises(jg.WeightedAccumulationError, match="the order is"):
        tx.apply(ONES, PARAMS, tx.init(PARAMS))
    with pytest.raises(TypeError, match="init takes the parameters"):
        tx.init(np.sum)
    with pytest.raises(TypeError, match="found no state"):
        jg.status(PARAMS)


@both_ways
@both_paths
@pytest.mark.parametrize(
    ("dtype", "start"), [("bfloat16", 1.0), ("float16", 1.0), ("float16", 2e-5)]
)
def test_small_updates_add_up_in_half_precision(way, every, dtype, start):
    tx = jg.guard(optax.adam(start * 1e-4), every=every)
    params = jnp.full(2, start, dtype)

    def turn(_, carry):
        return way(tx)(jnp.ones(2, dtype), carry[1], carry[0])

    params, state = jax.lax.fori_loop(0, 1000 * every, turn, (params, tx.init(params)))
    assert params.dtype == dtype and optax.tree.get(state, "nu").dtype == "float32"
    assert_close(params, np.full(2, 0.9 * start), rtol=4e-3, atol=0)


def test_parameters_that_the_user_changes_are_respected():
    tx = jg.guard(optax.sgd(1.0))
    params, grads = jnp.full(2, 64, "bfloat16"), jnp.full(2, 0.0625, "bfloat16")
    params, state = tx.apply(grads, tx.init(params), params)
    params, state = run(tx.apply, state, params.at[0].set(0), [grads] * 3)
    assert params.tolist() == [-0.1875, 63.75]
    assert tx.update(grads, state, params)[0].dtype == "bfloat16"


@both_paths
def test_x64_and_complex_parameters(every):
    with jax.enable_x64():
        params = {"c": jnp.ones(2, "c8"), "f": jnp.ones(2, "f4"), "d": jnp.ones(2, "f8")}
        for dtype in (None, jnp.float64):
            tx = jg.guard(
                optax.sgd(0.5), every=every, clip=100.0, dtype=dtype, loss_scale="dynamic"
            )
            grads = params | {"c": 1j * params["c"]}
            new, state = run(tx.apply, tx.init(params), params, [grads] * every)
            assert types((new, state)) == types((params, tx.init(params)))
            assert [new["c"][0], new["f"][0], new["d"][0]] == [1 - 0.5j, 0.5, 0.5]


@both_paths
@pytest.mark.parametrize("warn", [True, False])
def test_it_can_be_differentiated(every, warn):
    def final(rate, size, wrap):
        tx = wrap(optax.sgd(rate))
        grads = jax.tree.map(lambda x: size * x * x, PARAMS) | {"b": 1.0}
        return run(by_update(tx), tx.init(PARAMS), PARAMS, [grads] * every)[0]["a"].sum()

    def ours(inner):
        return jg.guard(inner, every=every, clip=1.0, warn=warn)

    def optaxs(inner):
        return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), inner), every)

    derivative = jax.jit(jax.grad(final, (0, 1)), static_argnums=2)
    assert_close(derivative(0.5, 2.0, ours), derivative(0.5, 2.0, optaxs))


def test_it_survives_being_passed_as_a_pytree():
    tx = jax.tree.map(lambda x: x, jg.guard(optax.sgd(1.0)))
    assert tx.apply(ONES, tx.init(PARAMS), PARAMS)[0]["b"] == 2


@pytest.mark.parametrize("way", [by_update, by_apply])
@pytest.mark.parametrize("every", [1, 2])
def test_float16_parameters_stop_short_of_infinity(way, every):
    tx, params = jg.guard(optax.sgd(1.0), every=every), jnp.arange(256, dtype=jnp.float16)
    state, step = tx.init(params), jax.jit(way(tx))
    for gradient in (-1e5, 1e6):
        before = params
        params, state = step(jnp.full(256, gradient), state, params, flush=True)
        assert np.isfinite(params).all() and (np.sign(before - params) == np.sign(gradient)).all()


def test_apply_lands_on_the_rounded_master_after_a_long_step():
    tx, params = jg.guard(optax.sgd(1.0)), jnp.ones((), jnp.bfloat16)
    params, _ = tx.apply(jnp.float32(0.999), tx.init(params), params)
    assert params == jnp.bfloat16(0.001)


@pytest.mark.parametrize("setting", ["every", "clip", "loss_scale"])
def test_true_is_no_number(setting):
    with pytest.raises(jg.GradientTransformError, match="is True"):
        jg.guard(optax.sgd(1.0), **{setting: True})


@pytest.mark.parametrize(
    "weights", [[1e-30, 3e-30, 0], [0, 1e-37, 1e-37], [0.25, 0.5, 2], [1e-30, 1e-3, 1], [5, 0.1, 0]]
)
def test_small_weights_flush_no_gradient(weights):
    grads, weights = np.float32([1e-10, 5e-10, 2e-10]), np.float32(weights)
    mean = np.average(np.float64(grads), weights=np.float64(weights))
    tx, window = jg.guard(optax.sgd(1.0), every=3, weighted=True), jg.Accumulator(0.0)
    params, state = 0.0, tx.init(0.0)
    for grad, weight in zip(grads, weights, strict=True):
        params, state = tx.apply(grad, state, params, weight=weight)
        window = window.add(grad, weight)
    fn = jg.microbatched(lambda w, x, _: w * x[0], size=1, weight=lambda _, weight: weight[0])
    results = [-params, window.finish().grads, jax.jit(fn)(0.0, grads, weights)[1]]
    assert_close(results, [mean] * 3, atol=0)
    assert_close(window.finish("sum").grads, mean * weights.sum(), atol=1e-37)


@both_paths
def test_the_leaf_at_fault_is_named_among_many_of_mixed_sizes(every):
    params = [np.ones(size, "f") for size in (9, 2, 9000, 9, 2, 5, 2)]
    tx = jg.guard(optax.sgd(1.0), every=every, warn=False)
    step, state = jax.jit(tx.update), tx.init(params)
    assert_close(jg.status(step(params, state, flush=True)[1]).grad_norm, 9029**0.5)
    for index in range(len(params)):
        grads = [x * np.nan if i == index else x for i, x in enumerate(params)]
        status = jg.status(step(grads, state, flush=True)[1])
        assert status.nonfinite_leaves == (f"params[{index}]",)


def test_a_keyword_that_nothing_reads_is_refused():
    def update(grads, state, params=None, *, values=1.0, **_):
        return optax.tree.scale(-values, grads), state

    tx = jg.guard(optax.GradientTransformationExtraArgs(optax.init_empty_state, update))
    state = tx.init(PARAMS)
    assert tx.update(ONES, state, PARAMS, values=2.0, for_another_link=1.0)[0]["b"] == -2
    for method, name in (tx.update, "weights"), (tx.update, "flsh"), (tx.apply, "tokens"):
        with refused("unknown_keyword") as caught:
            method(ONES, state, PARAMS, **{name: 3})
        assert name in caught.value.message


def test_a_traced_weight_lowers_for_a_tpu_with_x64():
    with jax.enable_x64():
        tx = jg.guard(optax.sgd(1.0), weighted=True)
        step = jax.jit(lambda state, weight: tx.apply(ONES, state, PARAMS, weight=weight))
        text = jax.export.export(step, platforms=["tpu"])(tx.init(PARAMS), 3.0).mlir_module()
    assert not [line for line in text.splitlines() if "bitcast_convert" in line and "f64" in line]


@pytest.mark.parametrize("size", [1e-25, 1e-13, 1.0, 1e10, 1e30])
def test_a_windows_norm_is_right_at_every_size(size):
    tx, grads = (
        jg.guard(optax.sgd(1.0), every=2, clip=size),
        [np.float32([3 * size]), np.full(4096, size / 16, "f")],
    )
    _, state = tx.update(grads, tx.init(grads), flush=True)
    assert_close(jg.status(state).grad_norm, 5 * size, rtol=1e-4, atol=0)
