import equinox as eqx
import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding

import jaxguard as jg
from tests.recording.helpers import (
    assert_describes,
    audit_of,
    both_axis_types,
    both_modes,
    cpu_mesh,
    on,
)

XS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
NAMED = jax.jit(lambda x: jg.observe(x, "x"))


def layer(x):
    return jnp.sum(jnp.sin(jg.observe(2 * x, "h")))


def while_loop(xs, turns=4):
    def turn(state):
        return state[0] + 1, state[1] + layer(xs[state[0]])

    return lax.while_loop(lambda state: state[0] < turns, turn, (0, 0.0))[1]


@jax.custom_vjp
def with_rule(x):
    return layer(x)


with_rule.defvjp(lambda x: jax.vjp(layer, x), lambda pullback, ct: pullback(ct))

DIFFERENTIABLE = {
    "plain": layer,
    "unrolled": lambda xs: sum(layer(x) for x in xs),
    "shared jit": lambda xs: sum(map(jax.jit(layer), xs)),
    "vmap": lambda xs: jax.vmap(layer)(xs).sum(),
    "scan": lambda xs: lax.map(layer, xs).sum(),
    "remat": jax.checkpoint(layer),
    "remat in scan": lambda xs: lax.map(jax.checkpoint(layer), xs).sum(),
    "nested remat": jax.checkpoint(lambda x: 1 * jax.checkpoint(layer)(x)),
    "cond": lambda xs: lax.cond(xs[0, 0] > 0, layer, lambda x: layer(x + 9), xs),
    "custom_vjp": with_rule,
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_entry_counts_once_and_so_does_its_gradient(name):
    audit = audit_of(jax.grad(DIFFERENTIABLE[name]), XS)
    assert_describes(audit.values["h"], 2 * XS)
    assert_describes(audit.gradients["h"], np.cos(2 * XS))


def test_while_loops_measure_the_turns_that_ran():
    assert_describes(audit_of(while_loop, XS, 3).values["h"], 2 * XS[:3])
    assert audit_of(while_loop, XS, 0).values["h"].size == 0
    batched = audit_of(jax.vmap(while_loop, (None, 0)), XS, np.array([1, 3]))
    assert batched.values["h"].max == 2 * XS[:3].max()


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: lax.map(f, x).sum()])
def test_a_bare_observe_is_measured_under_grad(wrap):
    def loss(x):
        jg.observe(3 * x, "bare")
        return jnp.sin(x).sum()

    audit = audit_of(jax.grad(wrap(loss)), XS)
    assert_describes(audit.values["bare"], 3 * XS)
    assert not audit.gradients


@hypothesis.settings(max_examples=15)
@hypothesis.given(arrays.arrays("float32", 5, elements=st.floats(width=32, allow_subnormal=False)))
def test_statistics_match_numpy_over_the_whole_range(x):
    hypothesis.assume(np.linalg.norm(x[np.isfinite(x)].astype(float)) < np.finfo("float32").max)
    assert_describes(audit_of(NAMED, x).values["x"], x)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_norms_of_large_tensors_and_of_loops_keep_their_digits(scale):
    x = np.full((512, 1024), 0.1 * scale, np.float32)
    assert_describes(audit_of(NAMED, x).values["x"], x)
    assert_describes(audit_of(lambda x: lax.map(NAMED, x), x[:3]).values["x"], x[:3])


@pytest.mark.parametrize("number", [0.0, 1e-30, 1e30])
def test_norms_of_values_that_the_compiler_can_simplify(number):
    def step(x):
        return jg.observe([x, jnp.full(5, x), jnp.full((80, 80), number), 2 * x], "x")

    recorder = jg.Recorder(values=True)
    results = recorder.watch(jax.jit(step))(np.float32(number))
    for index, x in enumerate(results):
        assert_describes(recorder.report().audit.values[f"x[{index}]"], x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "int8", "uint8"])
def test_entries_at_the_limit_of_their_dtype_are_saturated(dtype):
    limits = jnp.iinfo(dtype) if "int" in dtype else jnp.finfo(dtype)
    x = jnp.array([limits.max, limits.min, 0, 1], dtype)
    recorder = jg.Recorder(values=True)
    recorder.watch(NAMED)(x)
    report = recorder.report()
    summary = report.audit.values["x"]
    assert (summary.saturated, summary.max) == (1 if dtype == "uint8" else 2, float(limits.max))
    assert [finding.kind for finding in report.findings] == ["saturated", "no_gradients"]


def test_odd_leaves_are_measured_or_passed_over():
    tree = {"empty": jnp.ones((0, 2)), "flag": jnp.array([True, False]), "z": jnp.array([3 + 4j])}
    recorder = jg.Recorder(values=True)
    with jax.enable_x64():
        recorder.watch(NAMED)(tree | {"key": jax.random.key(0), "wide": np.array([1e300, -2.0])})
    values = recorder.report().audit.values
    assert (values["x['empty']"].size, values["x['flag']"].zero, values["x['z']"].max) == (0, 1, 5)
    assert (values["x['wide']"].min, values["x['wide']"].nonfinite) == (-2, 0)
    assert "x['key']" not in values


def test_scalar_results_are_measured_and_all_others_on_request():
    def step(x):
        return x + 1, x.sum()

    assert list(audit_of(step, XS).values) == ["result[1]"]
    audit = audit_of(step, XS, values="all")
    assert_describes(audit.values["x"], XS)
    assert_describes(audit.values["result[0]"], XS + 1)


@both_modes
@pytest.mark.parametrize(
    "jit",
    [
        lambda f: jax.jit(f, donate_argnums=1),
        lambda f: jg.jit(f, donate_argnames="state"),
        eqx.filter_jit(donate="all-except-first"),
    ],
    ids=["jax", "jg", "equinox"],
)
def test_donation_survives_watching(jit, values):
    def step(x, state):
        return {"w": jg.observe(state["w"], "w") + x}, x + 1

    x, state = jnp.ones(3), {"w": jnp.ones(3)}
    new, _ = jg.Recorder(values=values).watch(jit(step))(x, state)
    assert (new["w"].tolist(), state["w"].is_deleted(), x.is_deleted()) == ([2] * 3, True, False)


def test_the_step_keeps_its_own_shardings():
    split, whole = (NamedSharding(cpu_mesh(), spec) for spec in (jax.P("data"), jax.P()))
    step = jax.jit(lambda x: (NAMED(x), x + 1), in_shardings=split, out_shardings=(whole, split))
    results = jg.Recorder(values=True).watch(step)(XS)
    assert [x.sharding for x in results] == [whole, split]


@both_axis_types
@pytest.mark.parametrize("name", ["plain", "vmap", "remat"])
def test_a_mesh_gives_one_devices_statistics(name, axis_type):
    audit = audit_of(jax.grad(DIFFERENTIABLE[name]), on(cpu_mesh(axis_type), XS, "data"))
    assert_describes(audit.values["h"], 2 * XS)


@both_axis_types
def test_under_shard_map_shards_add_up_and_copies_do_not(axis_type):
    mesh = cpu_mesh(axis_type, (2, 2), ("data", "model"))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
    def step(xs):
        part = lax.cond(xs[0, 0] > -9, lambda: lax.map(layer, xs).sum(), lambda: xs.sum())
        return jg.observe(lax.psum(part, "data"), "total")

    with jax.set_mesh(mesh):
        audit = audit_of(step, on(mesh, XS, "data"))
    assert_describes(audit.values["h"], 2 * XS)
    assert_describes(audit.values["total"], np.sin(2 * XS).sum())


@pytest.mark.parametrize(
    "setting",
    [jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_infs(True)],
    ids=["dtypes", "ranks", "infinities"],
)
def test_strict_settings_do_not_trip_over_the_statistics(setting):
    with setting:
        audit = audit_of(lambda xs: DIFFERENTIABLE["scan"](xs) + while_loop(xs, 0), XS)
    assert_describes(audit.values["h"], 2 * XS)


def watch_eagerly(recorder, fn):
    with pytest.warns(jg.GuardWarning, match="jit the whole step"):
        return recorder.watch(fn)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_plain_function_has_the_values_of_a_jitted_one(name):
    fn, recorder = jax.value_and_grad(DIFFERENTIABLE[name]), jg.Recorder(values=True)
    watch_eagerly(recorder, fn)(jnp.asarray(XS))
    audit = recorder.report().audit
    assert_describes(audit.values["h"], 2 * XS)
    assert_describes(audit.gradients["h"], np.cos(2 * XS))


def test_a_plain_step_keeps_its_side_effects_and_is_audited():
    tx, losses = jg.guard(optax.sgd(0.1), every=2), []

    def step(params, state):
        loss, grads = jax.value_and_grad(lambda p: jnp.sum(p["w"] ** 2))(params)
        losses.append(float(loss))
        return tx.apply(grads, state, params)

    recorder, params = jg.Recorder(values=True), {"w": jnp.ones(3), "spare": jnp.ones(2)}
    watched, state = watch_eagerly(recorder, step), tx.init(params)
    for _ in range(3):
        params, state = watched(params, state)
    assert losses == pytest.approx([3, 3, 3 * 0.8**2])
    report = recorder.report()
    assert [(f.kind, f.path) for f in report.findings] == [
        ("zero_gradient", "params['spare']"),
        ("open_window", None),
    ]


def test_a_plain_function_does_not_lose_values_inside_shard_map():
    mesh, spec = cpu_mesh(), jax.P("data")
    mapped = jax.shard_map(lambda x: jg.observe(x, "x"), mesh=mesh, in_specs=spec, out_specs=spec)
    with pytest.raises(TypeError, match="inside shard_map"):
        watch_eagerly(jg.Recorder(values=True), mapped)(on(mesh, XS, "data"))


def test_measuring_leaves_each_result_on_its_auto_sharding():
    def step(w, x):
        return jg.observe(2 * w, "w"), jg.observe(2 * x, "x")

    mesh = cpu_mesh()
    w, x = jg.Recorder(values=True).watch(jax.jit(step))(on(mesh, XS), on(mesh, XS, "data"))
    assert (w.is_fully_replicated, x.is_fully_replicated) == (True, False)


def test_the_step_keeps_its_layouts():
    x = jnp.ones((2, 3))
    step = jax.jit(NAMED, out_shardings=Format(Layout((1, 0)), x.sharding))
    assert jg.Recorder(values=True).watch(step)(x).format.layout.major_to_minor == (1, 0)


def test_the_step_keeps_its_compiler_options():
    x, watch = jnp.ones((2, 3)), jg.Recorder(values=True).watch
    assert watch(jax.jit(NAMED, compiler_options={"xla_embed_ir_in_executable": True}))(x).ndim == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        watch(jax.jit(NAMED, compiler_options={"no_such_option": 1}))(x)
