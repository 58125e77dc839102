import dataclasses
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jaxguard as jg
from tests.recording.helpers import both_modes, cpu_mesh, line_of, of_kind, on


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    mode: str = dataclasses.field(metadata={"static": True})


def ones(size=4, dtype="float32"):
    return jnp.ones(size, dtype)


def causes(recorder):
    return [
        [dataclasses.astuple(cause) for cause in finding.causes]
        for finding in of_kind(recorder.report(), "recompile")
    ]


CHANGES = {
    "shape": lambda: (ones(), ones(8), ("x", "shape", "(4,)", "(8,)")),
    "dtype": lambda: (ones(), ones(4, "int32"), ("x", "dtype", "float32", "int32")),
    "weak": lambda: ([1.0], [ones(())], ("x[0]", "weak type", "True", "False")),
    "leaf": lambda: ({"a": None}, {"a": ones()}, ("x['a']", "structure", "nothing", "f32[4]")),
    "container": lambda: ([ones()], (ones(),), ("x", "structure", "list", "tuple")),
    "field": lambda: (
        {"k": Layer(ones(), "train")},
        {"k": Layer(ones(), "eval")},
        ("x['k']", "structure", "Layer with ('train',)", "Layer with ('eval',)"),
    ),
    "device": lambda: (
        on(cpu_mesh(), ones()),
        on(cpu_mesh(), ones(), "data"),
        ("x", "device", "whole on cpu:0-3", "axis 0 in 4 parts on cpu:0-3"),
    ),
    "commitment": lambda: (
        ones(),
        jax.device_put(ones(), jax.devices()[0]),
        ("x", "commitment", "uncommitted", "committed"),
    ),
}


@both_modes
@pytest.mark.parametrize("change", CHANGES)
def test_each_recompile_names_its_leaf_and_attribute(change, values):
    first, second, expected = CHANGES[change]()
    recorder = jg.Recorder(values=values)
    step = recorder.watch(jax.jit(lambda x, count: jax.tree.map(lambda leaf: leaf * count, x)))
    for count, x in enumerate([first, first, second, first, second]):
        step(x, count)
    [finding] = of_kind(recorder.report(), "recompile")
    assert causes(recorder) == [[expected]]
    assert (finding.step, finding.path) == (2, expected[0])
    assert line_of(finding.source) == "step(x, count)"


@both_modes
@pytest.mark.parametrize("jit", [jax.jit, jg.jit])
def test_static_arguments_are_blamed_and_traced_numbers_are_not(jit, values):
    def scale(x, rate, power, *, mode):
        return x * rate**power if mode == "up" else x

    recorder = jg.Recorder(values=values)
    step = recorder.watch(jit(scale, static_argnums=2, static_argnames="mode"))
    results = [step(1, 2, 1, mode="up"), step(1, 3, 2, mode="up"), step(1, 4, 2, mode="off")]
    assert results == [2, 9, 1]
    assert causes(recorder) == [
        [("power", "static value", "1", "2")],
        [("mode", "static value", "'up'", "'off'")],
    ]


@both_modes
def test_equinox_holds_numbers_and_functions_static(values):
    recorder = jg.Recorder(values=values)
    step = recorder.watch(eqx.filter_jit(lambda x, n, act: (act(x[:n]), act)))
    step(ones(), 2, jnp.sin)
    y, act = step(ones(), 3, jnp.sin)
    assert (y.shape, act) == ((3,), jnp.sin)
    assert causes(recorder) == [[("n", "static value", "2", "3")]]


def test_a_number_is_blamed_through_a_plain_function():
    head = jax.jit(lambda x, n: x[:n].sum(), static_argnums=1)
    recorder = jg.Recorder()
    step = recorder.watch(lambda x, length: head(x, length))
    step(ones(), 2), step(ones(), 2), step(ones(), 3)
    assert causes(recorder) == [[("length", "static value", "2", "3")]]


def test_the_nearest_compilation_explains_and_the_seconds_are_its_own():
    def slow(x):
        time.sleep(0.05)
        return x + 1

    recorder = jg.Recorder()
    step = recorder.watch(jax.jit(lambda x: jax.jit(slow)(x)))
    x, _, _ = ones(4, "int32"), step(ones()), step(ones(8))
    start = time.time()
    step(x)
    elapsed = time.time() - start
    assert causes(recorder)[1] == [("x", "dtype", "float32", "int32")]
    assert 0.05 <= of_kind(recorder.report(), "recompile")[1].seconds <= elapsed


def test_a_recompile_that_no_argument_caused_says_so():
    recorder = jg.Recorder()
    step = recorder.watch(jax.jit(lambda x: x @ x))
    step(ones())
    with jax.default_matmul_precision("highest"):
        step(ones())
    [finding] = recorder.report().findings
    assert finding.message.endswith("no argument changed")


@both_modes
@pytest.mark.parametrize("jit", [jax.jit, jg.jit, eqx.filter_jit])
def test_watching_traces_the_step_once(jit, values):
    traces = []

    def step(x):
        traces.append(x)
        return jg.observe(x, "x") + 1

    watched = jg.Recorder(values=values).watch(jit(step))
    assert watched(watched(watched(ones()))).tolist() == [4] * 4
    assert len(traces) == 1
