"""Every transform follows Optax's conventions, and shares one validation."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal, types

TRANSFORMS = {
    "check_gradients": jg.check_gradients,
    "cast": lambda: jg.cast(jnp.float32),
    "scale": lambda: jg.scale(0.5),
    "unscale": lambda: jg.unscale(4),
    "clip": lambda: jg.clip_by_global_norm(1.0),
    "guard": functools.partial(jg.guard, optax.rmsprop(0.1), clip=1.0),
    "windows": functools.partial(jg.guard, optax.rmsprop(0.1), every=2, loss_scale="dynamic"),
}
PARAMS = {"dense": {"kernel": np.ones((3, 1), "f"), "bias": np.ones(3, "f")}}


@pytest.fixture(params=TRANSFORMS)
def tx(request):
    return TRANSFORMS[request.param]()


def two_steps(update, tx, grads, params, **extra):
    _, state = update(grads, tx.init(params), params=params, **extra)
    return update(grads, state, params=params, **extra)


def refusal(tx, grads, params):
    with pytest.raises(jg.GradientTransformError) as caught:
        tx.update(grads, tx.init(params), params)
    return caught.value


def test_eager_jit_and_chain_agree_and_types_hold(tx):
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        updates, state = two_steps(tx.update, tx, PARAMS, PARAMS)
    assert types(state) == types(tx.init(PARAMS))
    chain = optax.chain(tx, optax.identity())
    assert_close(two_steps(jax.jit(chain.update), chain, PARAMS, PARAMS, unused=1)[0], updates)


def test_vmap_gives_each_member_its_own_result(tx):
    members = [PARAMS, jax.tree.map(lambda x: -3 * x, PARAMS)]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *members)
    updates = jax.jit(jax.vmap(lambda p: two_steps(tx.update, tx, p, p)[0]))(stacked)
    expected = two_steps(tx.update, tx, members[1], members[1])[0]
    assert_close(jax.tree.map(lambda x: x[1], updates), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tree_map_params_finds_every_copy_of_the_parameters(tx, dtype):
    params = jax.tree.map(lambda x: jnp.asarray(x, dtype), PARAMS)
    state, shapes = tx.init(params), jax.tree.map(lambda x: str(x.shape), params)
    mapped = optax.tree_map_params(tx, lambda _, shape: shape, state, shapes)
    for before, after in zip(jax.tree.leaves(state), jax.tree.leaves(mapped), strict=True):
        assert (after == str(before.shape)) if before.shape in [(3, 1), (3,)] else after is before


def test_tree_map_params_does_not_depend_on_earlier_inits():
    tx, trees = TRANSFORMS["windows"](), [optax.tree.cast(PARAMS, d) for d in ("bfloat16", "f4")]
    states = [tx.init(params) for params in trees]
    for state, copies in zip(states * 2, [3, 2] * 2, strict=True):
        mapped = optax.tree_map_params(tx, lambda *_: "copy", state, PARAMS)
        assert sum(isinstance(x, str) for x in jax.tree.leaves(mapped)) == 2 * copies


def test_state_can_be_donated_and_checkpointed(tx):
    params = jax.tree.map(jnp.asarray, PARAMS)
    state = tx.init(params)
    assert all(isinstance(x, jax.Array) and x.size for x in jax.tree.leaves(state))
    jax.jit(tx.update, donate_argnums=1)(params, state, params)


def test_absent_gradients_stay_absent(tx):
    params = {"a": jnp.ones(2), "frozen": {"w": jnp.ones(2)}, "steps": jnp.arange(2), "none": None}
    params |= {"masked": optax.MaskedNode(), "box": nn.Partitioned(jnp.ones(2), ("x",))}
    grads = params | {"frozen": None, "steps": np.zeros(2, jax.dtypes.float0)}
    updates, state = two_steps(tx.update, tx, grads, params)
    assert jax.tree.structure(updates) == jax.tree.structure(grads)
    assert updates["steps"].dtype == jax.dtypes.float0
    assert updates["a"].any() and updates["box"].value.any()
    assert types(state) == types(tx.init(params))


def test_it_runs_under_masked(tx):
    masked = optax.masked(tx, {"dense": {"kernel": True, "bias": False}})
    updates, _ = two_steps(masked.update, masked, PARAMS, PARAMS)
    kernel = {"kernel": PARAMS["dense"]["kernel"]}
    assert_close(updates["dense"]["kernel"], two_steps(tx.update, tx, kernel, kernel)[0]["kernel"])


def test_fp8_statistics_are_not_scaled_summed_or_clipped(tx):
    params = {"params": jnp.ones(2), "_overwrite_with_gradient": {"scale": jnp.ones(1)}}
    grads = {"params": jnp.full(2, 0.1), "_overwrite_with_gradient": {"scale": jnp.full(1, 448.0)}}
    updates, _ = two_steps(tx.update, tx, grads, params)
    is_guard = hasattr(tx, "apply")
    result = optax.apply_updates(params, updates) if is_guard else updates
    assert result["_overwrite_with_gradient"]["scale"] == 448
    alone = two_steps(tx.update, tx, grads["params"], params["params"])[0]
    assert_close(updates["params"], alone)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_lowers_for_every_platform(name):
    tx = TRANSFORMS[name]()
    arguments = PARAMS, tx.init(PARAMS), PARAMS
    exported = jax.export.export(jax.jit(tx.update), platforms=["cpu", "cuda", "tpu"])(*arguments)
    assert_close(exported.call(*arguments), tx.update(*arguments))


def test_every_fault_is_reported_by_path(tx):
    params = {"a": jnp.ones((3, 1)), "b": jnp.ones(2), "c": jnp.ones(2), "d": jnp.ones(2)}
    grads = {"a": jnp.ones(3), "b": jnp.ones(2, "int8"), "d": jnp.ones(2, "f2"), "e": jnp.ones(1)}
    error = pickle.loads(pickle.dumps(refusal(tx, grads, params)))
    assert {(finding.path, finding.kind) for finding in error.findings} == {
        ("params['a']", "parameter_mismatch"),
        ("params['b']", "quantized_gradient"),
        ("params['c']", "parameter_mismatch"),
        ("params['e']", "unknown_parameters"),
    }
    assert error.source.function == "refusal"
    with pytest.raises(jg.GradientTransformError):
        jax.eval_shape(tx.update, grads, tx.init(params), params)


@pytest.mark.parametrize("dtype", ["bool", "int32", "uint8", "float8_e4m3fn", "float4_e2m1fn"])
def test_narrow_and_integer_gradients_are_refused(dtype):
    grads = jax.ShapeDtypeStruct((2,), jnp.dtype(dtype))
    assert refusal(jg.scale(2), grads, jnp.ones(2)).kind == "quantized_gradient"


def test_a_quantized_container_is_one_fault(tx):
    qwix = pytest.importorskip("qwix", exc_type=ImportError)  # It needs NNX, which lags JAX.
    quantized = qwix.QArray(jnp.ones((2, 2), "int4"), jnp.ones((1, 1)))
    error = refusal(tx, {"w": quantized}, {"w": jnp.ones((2, 2))})
    assert [(f.kind, f.path) for f in error.findings] == [("quantized_gradient", "params['w']")]


def test_placement_is_compared_where_jax_would_not_move_the_array(tx):
    first, second = jax.devices("cpu")[:2]
    x = np.ones(4, "f")
    assert refusal(tx, jax.device_put(x, first), jax.device_put(x, second)).attribute == "device"
    params = jax.device_put(x, second)
    tx.update(jnp.asarray(x), tx.init(params), params)

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    split, whole = (jax.device_put(x, NamedSharding(mesh, spec)) for spec in (jax.P("x"), jax.P()))
    assert refusal(tx, whole, split).attribute == "sharding"
    with pytest.raises(jg.GradientTransformError, match="sharding"):
        jax.jit(tx.update)(whole, tx.init(split), split)
    on_host = jax.device_put(x, split.sharding.with_memory_kind("pinned_host"))
    assert refusal(tx, on_host, split).attribute == "memory space"


def test_checking_leaves_nothing_in_the_program():
    tx = jg.check_gradients()
    assert not jax.make_jaxpr(tx.update)(PARAMS, tx.init(PARAMS), PARAMS).eqns
    with pytest.warns(jg.GuardWarning, match="only dtypes"):
        assert_equal(tx.update(PARAMS, tx.init(PARAMS))[0], PARAMS)


@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        (jg.scale, {"factor": 0.5}),
        (jg.unscale, {"divisor": 4.0}),
        (jg.clip_by_global_norm, {"max_norm": 1.0}),
        (jg.guard, {"inner": optax.sgd(1.0), "clip": 1.0, "loss_scale": 8.0}),
        (jg.guard, {"inner": optax.sgd(1.0), "every": 2}),
    ],
)
def test_inject_hyperparams(factory, settings):
    plain, injected = factory(**settings), optax.inject_hyperparams(factory)(**settings)
    updates, _ = two_steps(jax.jit(injected.update), injected, PARAMS, PARAMS)
    assert_close(updates, two_steps(plain.update, plain, PARAMS, PARAMS)[0])
