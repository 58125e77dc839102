import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType

import jaxguard as jg
from tests.recording.helpers import both_modes, conflicts_of, cpu_mesh, line_of, on

X = np.ones((4, 2), np.float32)
wrappers = pytest.mark.parametrize(
    "wrap", [jax.jit, jg.jit, eqx.filter_jit, lambda fn: fn], ids=["jax", "jg", "equinox", "plain"]
)


def total(x):
    return jnp.sum(jg.observe(x * 2, "hidden")).astype(jnp.float32)


def test_observe_compiles_to_nothing_without_a_recorder():
    def plain(x):
        return jnp.sum(x * 2).astype(jnp.float32)

    jg.Recorder(values=True).watch(jax.jit(total))(X)
    assert str(jax.make_jaxpr(jax.grad(total))(X)) == str(jax.make_jaxpr(jax.grad(plain))(X))
    assert jg.observe(X, "x") is X


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match="name second"):
        jg.observe("hidden", X)
    with pytest.raises(TypeError, match="step function"):
        jg.Recorder().watch(X)
    with pytest.raises(TypeError, match="maps ids to axes"):
        jg.Recorder(may_vary={"x": "batch"})


@pytest.mark.parametrize(
    ("wrap", "values"),
    [(jax.jit, False), (jg.jit, True), (eqx.filter_jit, True), (lambda fn: fn, False)],
    ids=["jax", "jg", "equinox", "plain"],
)
def test_a_conflict_has_each_value_with_its_first_step_and_line(wrap, values):
    recorder = jg.Recorder(values=values)
    step = recorder.watch(wrap(total))
    for dtype in ("float32", "float32", "bfloat16", "float32", "float16", "bfloat16"):
        assert step(jnp.asarray(X, dtype)) == 16
    argument, hidden = recorder.conflicts()
    assert (argument.path, hidden.path) == ("x", "hidden")
    for conflict in (argument, hidden):
        assert conflict.kind is jg.TensorConflictKind.DTYPE
        assert conflict.values == ("float32", "bfloat16", "float16")
        assert [sighting.step for sighting in conflict.sightings] == [0, 2, 4]
    assert line_of(argument.source).startswith("assert step(")
    assert "jg.observe(x * 2" in line_of(hidden.source)


@pytest.mark.parametrize(
    ("transform", "x", "requires_grad"),
    [
        (jax.jit, X, False),
        (jax.grad, X, True),
        (lambda f: jax.jit(jax.grad(jax.checkpoint(f))), X, True),
        (lambda f: jax.jit(jax.vmap(jax.grad(f))), np.stack([X] * 3), True),
        (lambda f: jax.jit(jax.grad(lambda xs: jax.lax.map(f, xs).sum())), np.stack([X] * 3), True),
        (lambda f: jax.jit(lambda x: jax.jvp(f, (x,), (x,))), X, True),
        (lambda f: jax.jit(jax.value_and_grad(lambda x: jax.lax.stop_gradient(f(x)))), X, False),
    ],
    ids=["jit", "eager grad", "remat", "vmap", "scan", "jvp", "stopped"],
)
@both_modes
def test_metadata_under_transformations(transform, x, requires_grad, values):
    recorder, step = jg.Recorder(values=values), transform(total)
    recorder.watch(jax.jit(step) if values else step)(x)
    meta = recorder.metadata("hidden")
    assert (meta.dtype, meta.shape, meta.requires_grad) == (jnp.float32, (4, 2), requires_grad)


@both_modes
def test_freezing_a_jitted_part_conflicts_on_requires_grad(values):
    inner = jax.jit(total)

    def loss(x, frozen):
        return jax.lax.stop_gradient(inner(x)) if frozen else inner(x)

    recorder = jg.Recorder(values=values)
    step = recorder.watch(jax.jit(jax.value_and_grad(loss), static_argnums=1))
    step(X, False), step(X, True)
    assert conflicts_of(recorder) == {("hidden", "requires_grad"): (True, False)}


@both_modes
def test_an_observation_whose_result_is_dropped_knows_nothing_of_gradients(values):
    def loss(x):
        jg.observe(x, "bare")
        return x.sum()

    recorder = jg.Recorder(values=values)
    recorder.watch(jax.jit(jax.grad(jax.jit(loss))))(X)
    assert recorder.metadata("bare") == jg.TensorMeta(X.dtype, X.shape, memory_space="device")


def test_a_loop_that_jax_traces_twice_does_not_conflict_with_itself():
    def loop(xs):
        return jax.lax.scan(lambda c, x: (jg.observe(c, "carry") + x, None), 0, xs)[0]

    recorder = jg.Recorder()
    recorder.watch(jax.jit(loop))(jnp.ones(3))
    assert recorder.metadata("carry").dtype == jnp.float32


def test_an_id_is_the_same_wherever_it_is_made():
    def evaluate(x):
        return jg.observe({"h": x[:1].astype("float16")}, "layer")["h"]

    def train(x):
        return jg.observe({"h": x}, "layer")["h"].sum()

    recorder = jg.Recorder()
    recorder.watch(jax.jit(train))(X), recorder.watch(jax.jit(evaluate))(X)
    assert conflicts_of(recorder) == {("layer['h']", "dtype"): ("float32", "float16")}
    assert recorder.metadata("evaluate.result").shape == (1, 2)


def test_each_recorder_sees_a_step_that_was_compiled_before():
    step = jax.jit(total)
    step(X)
    for recorder in (jg.Recorder(), jg.Recorder()):
        recorder.watch(step)(X)
        assert recorder.metadata("hidden").shape == (4, 2)
        assert recorder.report().findings == ()


@wrappers
def test_devices_conflict_and_what_is_unknown_does_not(wrap):
    recorder = jg.Recorder()
    step = recorder.watch(wrap(lambda x: None))
    for x in (X, *(jax.device_put(X, device) for device in jax.devices("cpu")[1:3])):
        step(x)
    [(key, placements)] = conflicts_of(recorder).items()
    assert key == ("x", "device")
    assert list(map(str, placements)) == ["whole on cpu:1", "whole on cpu:2"]


def test_equivalent_shardings_agree_and_others_do_not():
    line, square = cpu_mesh(), cpu_mesh(shape=(2, 2), names=("a", "b"))
    recorder = jg.Recorder()
    step = recorder.watch(jax.jit(total))
    for x in (on(line, X, "data"), on(line, X, "data", None), on(square, X, ("a", "b"))):
        step(x)
    step(on(cpu_mesh(AxisType.Explicit), X, "data"))
    assert recorder.conflicts() == []
    assert recorder.metadata("x").sharding.is_equivalent_to(on(line, X, "data").sharding, 2)
    step(on(square, X, ("b", "a"))), step(on(line, X))
    assert list(map(str, conflicts_of(recorder)["x", "device"])) == [
        "axis 0 in 4 parts on cpu:0-3",
        "axis 0 in 4 parts on cpu:0,2,1,3",
        "whole on cpu:0-3",
    ]


def test_a_tracer_on_explicit_axes_is_compared_by_its_parts():
    mesh, recorder = cpu_mesh(AxisType.Explicit), jg.Recorder()
    step = recorder.watch(jax.jit(lambda x: jg.observe(x, "x") * 2))
    step(on(mesh, X, "data"))
    assert recorder.conflicts() == []
    recorder.watch(jax.jit(lambda y: jg.observe(y, "x") * 2), "other")(on(mesh, X))
    assert list(conflicts_of(recorder)) == [("x", "device")]


@both_modes
def test_the_layout_of_a_donated_argument_conflicts(values):
    device = jax.device_put(X, jax.devices("cpu")[0]).sharding
    recorder = jg.Recorder(values=values)
    step = recorder.watch(jax.jit(lambda x: x + 1, donate_argnums=0))
    for order in ((0, 1), (1, 0)):
        step(jax.device_put(jnp.ones((4, 4)), Format(Layout(order), device)))
    assert conflicts_of(recorder)["x", "layout"] == ((0, 1), (1, 0))


@wrappers
def test_layouts_are_compared_only_at_one_shape(wrap):
    def laid_out(rows, order):
        return jax.device_put(jnp.ones((rows, 3)), Format(Layout(order), jnp.ones(1).sharding))

    recorder = jg.Recorder(may_vary={"x": 0})
    step = recorder.watch(wrap(lambda x: None))
    step(laid_out(4, (0, 1))), step(laid_out(5, (1, 0)))
    assert not recorder.report().errors and not recorder.report().warnings
    step(laid_out(5, (0, 1)))
    assert conflicts_of(recorder) == {("x", "layout"): ((1, 0), (0, 1))}


def test_a_named_axis_may_vary_and_no_other():
    recorder = jg.Recorder(may_vary={"batch": 0, "hidden": [-2]})
    step = recorder.watch(jax.jit(lambda batch: total(batch["x"])))
    step({"x": X}), step({"x": X[:3]})
    assert recorder.metadata("batch['x']").shape == recorder.metadata("hidden").shape == (None, 2)
    assert [(f.kind, f.severity) for f in recorder.report().findings] == [("recompile", "note")]
    step({"x": X[:, :1]})
    assert set(conflicts_of(recorder)) == {("batch['x']", "shape"), ("hidden", "shape")}
    with pytest.raises(jg.TensorConflictError, match="shape of hidden"):
        recorder.metadata("hidden")
    with pytest.raises(KeyError, match="hidden was"):
        recorder.metadata("hiden")


def test_a_change_of_rank_is_one_conflict_and_a_kind_can_be_ignored():
    for ignore, expected in [((), [("x", "shape")]), ("shape", [])]:
        recorder = jg.Recorder(ignore=ignore)
        step = recorder.watch(jax.jit(lambda x: x.sum()))
        step(jnp.ones(2)), step(jnp.ones((2, 2)))
        assert list(conflicts_of(recorder)) == expected


@both_modes
def test_a_raised_conflict_loses_no_donated_data(values):
    def step(x, narrow):
        jg.observe(x.astype("bfloat16") if narrow else x, "cast")
        return x + 1

    recorder = jg.Recorder(values=values, raise_conflicts=True)
    watched = recorder.watch(jax.jit(step, donate_argnums=0, static_argnums=1))
    x, longer = watched(jnp.zeros(2), False), jnp.zeros(3)
    with pytest.raises(jg.TensorConflictError) as before_running:
        watched(longer, False)
    assert (before_running.value.kind, longer.is_deleted()) == ("shape", False)
    assert pickle.loads(pickle.dumps(before_running.value)).findings[0].values == ((2,), (3,))
    with pytest.raises(jg.TensorConflictError) as after_running:
        watched(x, True)
    assert after_running.value.path == "cast"
    assert after_running.value.result.tolist() == [2, 2]


def test_a_plain_function_keeps_its_side_effects_and_host_values():
    log = []

    def step(x):
        log.append(float(jg.observe(x, "host").sum()) + jg.observe(1, "number"))

    recorder = jg.Recorder()
    watched = recorder.watch(step)
    watched(X), watched(X[:1])
    recorder.close()
    watched(X[:2])
    assert log == [9, 3, 5]
    assert conflicts_of(recorder)["host", "shape"] == ((4, 2), (1, 2))


@both_modes
def test_a_donated_array_after_a_numpy_one_is_seen_though_nothing_compiles(values):
    recorder = jg.Recorder(values=values)
    step = recorder.watch(jax.jit(lambda x: x + 1, donate_argnums=0))
    result = step(step(X))
    assert recorder.metadata("x").sharding == result.sharding
    assert recorder.report().totals.recompiles == 0
