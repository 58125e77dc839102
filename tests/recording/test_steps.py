"""Which step a thing is said of, and the curves by step, layer and member."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter

import jaxguard as jg
from jaxguard.recording import compare_runs, read_run
from jaxguard.recording._store import history
from tests.recording.helpers import both_modes, cpu_mesh, of_kind, on

X = np.array([1.0, 2.0], np.float32)


def loss(w, x):
    return jg.observe(w * x, "hidden").sum()


def record(path, inputs, **options):
    with jg.Recorder(path, values=True, **options) as recorder:
        step = recorder.watch(jax.jit(jax.value_and_grad(loss)))
        for x in inputs:
            step(1.0, x * X)
    return recorder


@pytest.mark.parametrize("evaluation_first", [False, True])
def test_evaluation_neither_shifts_the_steps_nor_conflicts(evaluation_first):
    recorder, functions = jg.Recorder(values=True), {"train": jax.grad(loss), "evaluate": loss}
    order = sorted(functions, reverse=not evaluation_first)
    watched = {name: recorder.watch(jax.jit(functions[name]), name) for name in order}
    for number in range(5):
        for _ in range(3):
            watched["evaluate"](1.0, np.full(7, 9, np.float32))
        watched["train"](1.0, X * (np.nan if number == 4 else 1))
    report = recorder.report()
    assert [(f.kind, f.step) for f in report.findings] == [("nonfinite", 4)]
    assert (report.totals.steps, report.totals.other_steps[0][1]) == (5, 15)
    assert recorder.series("hidden").size.tolist() == [2] * 5


def test_a_back_off_is_not_where_a_run_failed():
    tx, w = jg.guard(optax.sgd(1e-3), loss_scale="dynamic"), jnp.ones(1)

    @jax.jit
    def step(w, state, x):
        scaled = jg.value_and_grad(lambda w: (w.astype("f2") * x).astype("f4").sum(), state)
        value, grads = scaled(w)
        return *tx.apply(grads, state, w), value, optax.tree.norm(grads)

    recorder, state = jg.Recorder(values=True), tx.init(w)
    for x in (0.5, 3, 0.5, np.nan):
        w, state, *_ = recorder.watch(step)(w, state, np.float16(x))
    assert [f.step for f in of_kind(recorder.report(), "nonfinite")] == [3]


@both_modes
def test_a_ragged_batch_is_one_finding(values):
    recorder = jg.Recorder(values=values)
    step = recorder.watch(jax.jit(jax.grad(loss)))
    step(X, X), step(X[:1], X[:1]), step(X, X)
    [finding] = recorder.report().findings
    assert (finding.kind, finding.severity, finding.step) == ("recompile", "error", 1)
    assert [c.path for c in finding.conflicts] == ["w", "x", "hidden", "result"]


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    first = record(tmp_path / "first", [1] * 8).path
    second = record(tmp_path / "second", [2] * 5, first_step=5).path
    for run in (read_run(first, second), read_run(second, first)):
        series = run.series("result[0]")
        assert (run.report().totals.steps, series.steps.tolist()) == (10, list(range(10)))
        assert series.value.tolist() == [3] * 5 + [6] * 5


def test_diff_sees_a_value_that_dies_and_a_run_without_steps(tmp_path):
    def kinds(name, inputs):
        run = read_run(record(tmp_path / name, inputs).path)
        return {(f.kind, f.path) for f in compare_runs(baseline, run).warnings}

    baseline = read_run(record(tmp_path / "baseline", [1] * 8).path)
    assert ("norm_changed", "hidden") in kinds("zero", [0] * 8) & kinds("dies", [1] + [0] * 7)
    assert (kinds("none", []), kinds("pause", [1, 0, 1])) == ({("no_steps", None)}, set())


def test_a_series_has_every_step_and_a_long_one_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "EXACT_BYTES", 1000)
    inputs = np.random.default_rng(0).normal(size=600).astype(np.float32)
    recorder = record(tmp_path / "run", inputs)
    run = read_run(recorder.path)
    np.testing.assert_allclose(run.series("result[0]").value, 3 * inputs, rtol=1e-6)
    np.testing.assert_allclose(run.series("hidden").norm, 5**0.5 * abs(inputs), rtol=1e-5)
    assert run.series("hidden", "gradient").max.tolist() == [1] * 600
    coarse = recorder.series("result[0]")
    np.testing.assert_allclose(coarse.min, 3 * inputs.reshape(-1, coarse.width).min(1), rtol=1e-6)
    with pytest.raises(KeyError, match="hidden was"):
        run.series("hiden")


def test_the_callback_feeds_tensorboard(tmp_path):
    def log(step, scalars):
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(str(tmp_path)) as writer:
        record(None, [1, 2, np.nan], callback=log, first_step=10)
    read = EventAccumulator(str(tmp_path)).Reload()
    np.testing.assert_equal(
        [(event.step, event.value) for event in read.Scalars("result_0_")],
        [(10, 3), (11, 6), (12, np.nan)],
    )
    assert read.Scalars("gradient_norm")[0].value == pytest.approx(2**0.5)


def stack_loss(weights, x, gains):
    def layer(x, inputs):
        w, gain = inputs
        return jg.observe(gain * w * x, "hidden"), None

    return lax.scan(layer, x, (weights, gains))[0].sum()


def stack_step(weights, x, gains):
    value, grads = jax.value_and_grad(stack_loss)(weights, x, gains)
    return jg.check_gradients().update(grads, jg.check_gradients().init(weights), weights)[0], value


def test_scanned_layers_are_told_apart():
    recorder, weights = jg.Recorder(values=True), np.array([1, 2, 3, 4], np.float32)[:, None] * X**0
    step = recorder.watch(jax.jit(stack_step))
    for number in range(30):
        grads, _ = step(weights, X, np.array([1, 1, 100 if number == 20 else 1, 1], np.float32))
    assert [recorder.series(f"hidden[{i}]").max[0] for i in range(4)] == [2, 4, 12, 48]
    norms = [recorder.series(f"params[{i}]").norm[-1] for i in range(4)]
    np.testing.assert_allclose(norms, np.linalg.norm(grads, axis=1), rtol=1e-5)
    [spike] = of_kind(recorder.report(), "spike")
    assert (spike.step, spike.path) == (20, "hidden[2]")


@pytest.mark.parametrize("axis_type", [None, AxisType.Explicit])
def test_vmapped_seeds_are_told_apart(axis_type):
    recorder, gains = jg.Recorder(values=True), np.ones((4, 3), np.float32)
    gains[2, 1] = np.nan
    inputs = np.ones((4, 3, 2), np.float32), np.ones((4, 2), np.float32), gains
    inputs = on(cpu_mesh(axis_type), inputs, "data") if axis_type else inputs
    recorder.watch(jax.jit(jax.vmap(stack_step)))(*inputs)
    assert [recorder.series(f"result[1][{i}]").nan[0] for i in range(4)] == [0, 0, 1, 0]
    assert [recorder.series(f"params[{i}]").nan[0] for i in range(4)] == [0, 0, 6, 0]
    assert "in hidden[2][1], hidden[2][2]" in recorder.report().errors[0].message


@pytest.mark.parametrize("learns", [True, False], ids=["training", "accumulating"])
def test_a_loop_that_is_jitted_whole_gives_a_series(learns):
    def turn(carry, x):
        w, total = carry
        value, gradient = jax.value_and_grad(lambda w: loss(w, x) ** 2)(w)
        return (w - 1e-3 * gradient, total) if learns else (w, total + gradient), value

    def train(w, xs):
        def accumulate(total, x):
            (_, total), value = turn((w, total), x)
            return total, value

        return lax.scan(turn, (w, 0.0), xs) if learns else lax.scan(accumulate, 0.0, xs)

    xs, recorder = np.tile(X, (40, 1)), jg.Recorder(values=True)
    xs[25] *= 5
    for _ in range(2):
        _, losses = recorder.watch(jax.jit(train))(1.0, xs)
    report = recorder.report()
    assert report.totals.steps == len(recorder.series("hidden").steps) == (80 if learns else 2)
    if learns:
        np.testing.assert_array_equal(recorder.series("result[1]").value, np.tile(losses, 2))
        assert of_kind(report, "spike")[0].step == 25
